"""RoI pooling (Fast R-CNN): the maximum over each bin's whole pixels.

Along each axis, a box's scaled ends are rounded to `start` and `end`, with halves away from zero. With
`size = max(end - start + 1, 1) / bins`, bin `p` covers the pixels from `start + floor(p * size)` up to, but without,
`start + ceil((p + 1) * size)`, clipped to the map. For box `k` of image `n`:

    output[k, c, i, j]     = max of input[n, c, y, x] over the pixels of bin (i, j), or 0 if it has none
    argmax[k, i, j, c]     = y * W + x of the first such maximum in row-major order, or -1
    grad_input[n, c, y, x] = sum of grad_output[k, c, i, j] over the bins whose argmax is y * W + x
"""
