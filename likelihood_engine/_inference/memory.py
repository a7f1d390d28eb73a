"""Bounds on the arrays that the samplers make, as counts of numbers."""

MOST_NUMBERS = 2**23
"""Of one array. That is 64 MB in float64, which any machine can spare several times over."""
IN_THE_CACHE = 2**16
"""Of a part of the work that should stay in a core's own cache, which has about a megabyte."""
