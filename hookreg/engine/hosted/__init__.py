"""The guarded update inside a loop that someone else runs."""
