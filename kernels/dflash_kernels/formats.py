"""The 4-bit weight format, which the quantiser and the kernels of both devices share.

A weight is a sign and one of eight levels. Its magnitude is the e4m3 number whose bits are the level's entry here
plus its group's shift, times its row's scale. Adding to a float's bits multiplies it, so the shift is a scale that
costs one integer addition, and the result feeds fp8 tensor cores as it is.
"""

INT4_GROUP = 128
INT4_LEVELS = (8, 20, 26, 31, 34, 37, 40, 43)
"""Spaced for the least squared error on normally distributed weights."""

LONGEST_MATCH = 16
"""Lookup compares so many tokens at most."""
LOOKUP_REACH = 2**15
"""It searches so many tokens back."""
