"""Position-sensitive pooling (R-FCN): over whole pixels, aligned, and deformable.

The maps have a channel for each output channel and *position* in a grid, and a bin reads only its own position's.
Output channels fall into *classes* that have offsets of their own; without offsets there is one class. So the unit of
work is an *item*: one bin of one box for one class, whose channels all have the same two vectors of weights. With
`X = input[n, c * positions + position]` for output channel `c`, and `g` for that channel's `grad_output`:

    output       = wyᵀ · X · wx
    grad_input  += g * wy · wxᵀ
    grad_offset += trans_std * Σ g * (wyᵀ · X · dwx) for x, and the same with dwy for y, over the item's channels

`dw` is the derivative by the item's shift, as a fraction of its box. Items in the same *part* of a box share an offset.
The operators differ only in the rule that makes the weights (`shapes.Rule`). mmcv's `deform_roi_pool` is one
more such rule, with a single position and class.
"""
