"""What ONNX cannot express of position-sensitive pooling. What it can is in `ops/common`."""

import pytest

from tests.ops.ps_roi_pool.cases import DEFORM_PS_ROI_POOL, PS_ROI_POOL
from tests.support.exporting import assert_refused
from tests.support.marks import only

pytestmark = pytest.mark.onnx


@pytest.mark.parametrize("case", [PS_ROI_POOL, DEFORM_PS_ROI_POOL], ids=lambda case: case.name)
@only(case=["ps_roi_pool"])
def test_what_onnx_cannot_express_is_refused(case):
    assert_refused(case, "it has no standard operator")
