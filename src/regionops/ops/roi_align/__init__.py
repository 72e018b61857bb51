"""RoI align (Mask R-CNN) and precise RoI pooling (IoU-Net): the mean of the bilinear interpolant over each bin.

Bilinear interpolation is separable. So with `X` for one channel of a box's map, and `G` for its `grad_output`:

    output      = Wy · X · Wxᵀ
    grad_input += Wyᵀ · G · Wx
    grad_boxes  = Σ G * (dWy · X · Wxᵀ) for y1 and y2, and Σ G * (Wy · X · dWxᵀ) for x1 and x2, over bins and channels

`Wy` is `(pooled_height, H)`, `Wx` is `(pooled_width, W)`, and `dW` is a derivative by that coordinate. Row `p` holds
the weights of bin `p`, which are zero outside one range of pixels, the bin's *support*. Pixel `k` has as its weight the
mean of `max(1 - |t - k|, 0)`: in RoI align over evenly spaced samples `t`, and in precise pooling over the whole bin.
RoI align moves a sample in `[-1, length]` onto the map, and counts any other as zero. Only the weights differ, so the
two share every kernel. Those for `output` and `grad_input` take a pyramid, of which one map is the simplest case.
"""
