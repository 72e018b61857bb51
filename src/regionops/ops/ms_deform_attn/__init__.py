"""Multi-scale deformable attention (Zhu et al., 2020): each query takes a weighted sum of a few bilinear samples.

`value` has a row for each *pixel* `s` of a pyramid: level after level, each in row-major order. Each *head* `m` of each
query `q` has its own *points* `p`, each on a fixed level of `H × W` pixels. In one image, with zeros around each level:

    (x, y)[q, m, p] = locations[q, m, p] * (W, H) - 0.5
    bilinear[q, m, p, s] = max(1 - |y - row of s|, 0) * max(1 - |x - column of s|, 0), for s on the level of p
    sample[q, m, p, d] = sum over s of bilinear[q, m, p, s] * value[s, m, d]
    output[q, m, d] = sum over p of weights[q, m, p] * sample[q, m, p, d]

Only the four pixels around a sample, its *corners*, have a weight. The gradients are

    grad_value[s, m, d] = sum over q, p of bilinear[q, m, p, s] * weights[q, m, p] * grad_output[q, m, d]
    grad_weights[q, m, p] = sum over d of grad_output[q, m, d] * sample[q, m, p, d]
    grad_locations[q, m, p] = weights[q, m, p] * (W, H) * sum over d of grad_output[q, m, d] * (dsample/dx, dsample/dy)

At a whole coordinate, the derivative is the one towards the next pixel. Unless `-1 < x < W` and `-1 < y < H`, a sample
is zero and has no gradient. In the discrete mode `x = clip(floor(location * W + 0.5), 0, W - 1)`, and `y` likewise.

If a head of a query has a NaN location, its output is NaN, and it adds nothing to any gradient. If the levels' shapes
do not add up to `value`, that holds for every query.

Shapes are written with `N` images, `S` pixels, `M` heads of `D` channels, `Q` queries, and `L` levels of `P` points.
"""
