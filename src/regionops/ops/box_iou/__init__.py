"""The overlap of pairs of boxes, upright or rotated. `common/rotated.py` has the intersection of rotated ones.

With `I` the intersection, `U = A₁ + A₂ - I` the union, and the *hull* the smallest upright box around both:

    iou  = I / U
    iof  = I / A₁
    giou = iou - (hull's area - U) / hull's area
    diou = iou - (distance between the centres)² / ((hull's diagonal)² + 1e-7)
    ciou = diou - alpha * v,    v = 4/π² * (atan(w₁/h₁) - atan(w₂/h₂))²,    alpha = v / (1 - iou + v + 1e-7)

The gradient of upright boxes is the chain rule on these steps, as PyTorch applies it to torchvision's: `alpha` is a
constant, where two sides coincide each gets half, and boxes that only touch have no intersection to differentiate.

A rotated box's intersection changes only where its edges lie inside the other box. Let `l` be the length of that part
of an edge, and `m` its moment about the edge's middle, clockwise. An edge on the other's outline counts half. Then:

    dI/d(cx, cy) = (l_right - l_left, l_bottom - l_top), turned by the box's angle
    dI/dw = (l_left + l_right) / 2,    dI/dh = (l_top + l_bottom) / 2,    dI/dangle = -Σ m

A backward pass serves one of the two arguments, the *own* boxes, and sums over the *other* ones in a fixed order.
"""
