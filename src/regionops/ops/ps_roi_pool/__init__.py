"""Position-sensitive pooling: whole-cell, aligned and deformable.

The maps hold one channel for each output channel and *position*, and a bin reads only the channels of its own
position. Output channels fall into *classes* that have offsets of their own; without offsets there is one class.
So the unit of work is an *item*: one bin of one box for one class. All its channels compute `wy · X · wx` with the
same two vectors of weights, and the operators differ only in the rule that makes those.
"""
