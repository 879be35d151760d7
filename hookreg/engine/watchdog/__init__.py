"""Ending a job that has stalled or lost a rank, and saying why."""
