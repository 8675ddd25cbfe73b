"""The operations that the schedules are written in, once in torch and once in Triton.

Activations here have their channels last, `[batch, *positions, channels]`. They may be slices of
a wider buffer, so long as they can be viewed as a `[rows, channels]` matrix.
"""
