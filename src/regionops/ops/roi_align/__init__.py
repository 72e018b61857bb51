"""RoI align and precise RoI pooling.

Both compute `pooled = Wy · X · Wxᵀ` for each box and channel. Row `p` of a weight matrix belongs to bin `p`
and is zero outside one *band* of neighbouring cells. The two operators differ only in the rule that gives a
cell its weight, so they share every kernel: the map's gradient is the transposed product, and the boxes'
gradient is the same product with the weights' slopes in place of the weights.

The kernels for the result and the maps' gradient take a pyramid, of which a single map is the simplest case.
"""
