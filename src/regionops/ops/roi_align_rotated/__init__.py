"""RoI align of rotated boxes: the mean of bilinear samples on a grid that turns with the box.

The box's centre is `(cx * scale - o, cy * scale - o)`, where `o` is a half if `aligned`. Along each of its own axes it
has the extent `n`, its scaled side, and `P` bins of size `d = n / P`. A bin has `m` samples, `sampling_ratio` or else
`ceil(d)`, and sample `k` of bin `p` lies at `(-n/2 + p * d) + (k + 0.5) * d / m`. With those for `u` and `v`:

    x, y         = centre + (u cos - v sin, u sin + v cos)
    output       = Σ bilinear(input, y, x) / (m_u * m_v), over the bin's samples
    grad_input  += grad_output * the same weights

A sample with `-1 ≤ x ≤ W` and `-1 ≤ y ≤ H` is moved onto the map, and any other counts as zero. The weights are not
separable by axis, so unlike `roi_align` this visits every sample.

mmcv's max RoI align needs that too, and so is served here, at angle 0. It takes a bin's largest sample, the first of
equal ones, and keeps its position as the argmax. That is -1 if the sample is off the map, or if there is none.

A huge box has far more samples than the map has pixels. So a pass visits only a *window* of each bin's samples, which
holds those that can fall in some upright *region*: the map, or one tile of it. The window has the rows that cross the
region, and in each row the samples that lie between two opposite sides of it, whichever two leave fewer. It thus covers
at most twice the region's area. It reaches one sample beyond the map, so a maximum sees the zeros there.
"""
