"""What the pooling families' reference loops share."""

import numpy as np


def live_boxes(boxes, maps, output):
    """Skips padding, and marks broken boxes' rows in `output`."""
    for box, (image, *corners) in enumerate(boxes):
        if image in range(len(maps)) and np.isfinite(corners).all():
            yield box, int(image), corners
        elif image != -1:
            output[box] = np.nan
