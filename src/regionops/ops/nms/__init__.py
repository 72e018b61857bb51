"""Non-maximum suppression, hard and soft.

Boxes are visited by falling score, equal scores by rising index, and NaN scores last. With `e` the pixel offset:

    area    = (x2 - x1 + e) * (y2 - y1 + e)
    shared  = max(min(x2) - max(x1) + e, 0) * max(min(y2) - max(y1) + e, 0)
    IoU     = shared / (area_a + area_b - shared)

Every implementation rounds these steps as written, in the boxes' type, so that all select the same boxes. An area
that is not finite counts as NaN, and a NaN IoU has no effect.
"""
