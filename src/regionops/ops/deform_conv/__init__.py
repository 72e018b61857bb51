"""Deformable convolution: DCNv1 (Dai et al., 2017) and, with a mask, DCNv2 (Zhu et al., 2019).

A *position* `p` is a row and column of the output, a *pixel* `q` one of the input, and a *tap* `t` one of the filter.
Adjacent input channels `c` form an *offset group* `d`, which shares offsets and masks. *Weight groups* are those of any
convolution: a sum over `c` or over output channels `o` stays within one. In each image, pixels off the map being zero:

    (y, x)[d, t, p] = p * stride - padding + t * dilation + offset[d, t, p]
    bilinear[d, t, p, q] = max(1 - |y - row of q|, 0) * max(1 - |x - column of q|, 0)
    value[c, t, p] = sum over q of bilinear[d, t, p, q] * input[c, q]
    samples[c, t, p] = mask[d, t, p] * value[c, t, p]
    output[o, p] = bias[o] + sum over c, t of weight[o, c, t] * samples[c, t, p]

`samples` is the im2col matrix. Only the four pixels around a sample, its *corners*, have a weight. The gradients are

    grad_samples[c, t, p] = sum over o of weight[o, c, t] * grad_output[o, p]
    grad_input[c, q] = sum over t, p of bilinear[d, t, p, q] * mask[d, t, p] * grad_samples[c, t, p]
    grad_offset[d, t, p] = mask[d, t, p] * sum over c in d of grad_samples[c, t, p] * (dvalue/dy, dvalue/dx)
    grad_mask[d, t, p] = sum over c in d of grad_samples[c, t, p] * value[c, t, p]
    grad_weight[o, c, t] = sum over images, p of grad_output[o, p] * samples[c, t, p]
    grad_bias[o] = sum over images, p of grad_output[o, p]

At a whole coordinate, the derivative is the one towards the next pixel; see `ConvOptions.slope_at_border` for -1.
Shapes are written with `N` images, `C` channels of `H × W` pixels, `O` output channels of `H' × W'` positions, `g`
weight groups and `D` offset groups.
"""
