"""The modules that each give some operators' `rows`, and the arguments of their `FIRST_CALLS`."""

from benchmarks import attention, convolution, overlap, pooling, position_sensitive, selection

SUITES = (pooling, position_sensitive, convolution, attention, selection, overlap)
