"""Region proposals: from an RPN's scores and deltas to its best boxes, on the sort and the NMS of `ops.nms`.

A level's anchor `(y * W + x) * A + a` is anchor `a` of pixel `(y, x)`. On each axis, with `e` the pixel offset:

    extent = end - start + e
    centre = shift * extent + (start + 0.5 * (extent - e))
    half   = 0.5 * (exp(min(log_scale, max_log_scale)) * extent - e)

and the ends `centre ∓ half` are clipped to `[0, image size - e]`. These decoded boxes are the *candidates* for NMS. The
kernels round the steps as written and share an exponential, so they agree to the last bit.
"""
