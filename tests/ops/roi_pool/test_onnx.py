"""What ONNX cannot express of `roi_pool`. What it can is in `ops/common`."""

import pytest

from tests.ops.roi_pool.cases import WITH_INDICES
from tests.support.exporting import assert_refused

pytestmark = pytest.mark.onnx


def test_what_onnx_cannot_express_is_refused():
    assert_refused(WITH_INDICES, "return_indices must be False")
