"""Detectors of faults in the data."""
