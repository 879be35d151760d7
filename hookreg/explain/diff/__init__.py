"""Comparing the recordings of two runs, for `hookreg diff`.

The first run that the user names is A, and the second is B, here as in the verdict. A recording
holds no tensors, but a `Sketch` of each: its shape, checksum and norm, and a few sums and values.
"""
