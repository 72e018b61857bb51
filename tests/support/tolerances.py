"""The one way results are compared."""

import numpy as np

# The largest error, over the largest expected magnitude. For the half types it is half a unit in the last place.
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2**-11 + 1e-5, "bfloat16": 2**-8 + 1e-5}


def assert_close(results, expected):
    """`results` may stop short, for engines that have no gradients."""
    parts = "output", "map gradient", "box gradient", "offset gradient"
    for part, got, wanted in zip(parts, results, expected, strict=False):
        assert got.shape == wanted.shape, part
        wanted = np.asarray(wanted, np.float64)
        tolerance = TOLERANCES[got.dtype.name] * abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(got.astype(np.float64), wanted, rtol=0, atol=tolerance, err_msg=part)
