"""hookreg inside a loop of your own, or of another library."""
