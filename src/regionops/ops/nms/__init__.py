"""Non-maximum suppression, hard and soft.

Boxes are visited by falling score, equal scores by rising index, and NaN scores last. An *order* lists boxes' indices
in that way, and a box's *rank* is its position in the order. With `e` the pixel offset:

    area         = (x2 - x1 + e) * (y2 - y1 + e)
    intersection = max(min(x2) - max(x1) + e, 0) * max(min(y2) - max(y1) + e, 0)
    IoU          = intersection / (area_a + area_b - intersection)

Every implementation rounds these steps as written, in the boxes' type, so that all select the same boxes. An area
that is not finite counts as NaN, and a NaN IoU has no effect.

Rotated boxes share the sort and the sweep, which see their upright bounds. Only the exact test of a pair differs: it is
the IoU of `common/rotated.py`.
"""
