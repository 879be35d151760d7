"""Hooks that change or add to what a phase measures."""
