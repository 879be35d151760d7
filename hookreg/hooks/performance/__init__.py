"""Hooks that notice a run that is slower than it need be."""
