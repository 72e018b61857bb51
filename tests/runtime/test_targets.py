"""The Triton kernels compile for each supported GPU, and fit its memories. No GPU is needed."""

import pytest

from regionops.cli.precompile import OPERATORS
from regionops.runtime.spec import FLOAT_TYPES

pytestmark = pytest.mark.triton

SHARED_KILOBYTES = {75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}
"""What a program may have, by compute capability."""

# The convolution chooses its blocks by the number of channels.
WIDTHS = [(name, 256) for name in OPERATORS] + [("deform_conv2d", channels) for channels in (16, 64, 128)]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "channels"), WIDTHS)
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("capability", SHARED_KILOBYTES, ids="sm_{}".format)
def test_every_kernel_compiles_and_fits(fresh_process, capability, dtype, name, channels):
    """The compiler itself refuses a kernel that needs too much tensor memory."""
    printed = fresh_process(f"""
        from regionops.cli.precompile import warm_up
        from regionops.ops.common.warmup import Setting
        from regionops.runtime.cuda import compiler

        warm_up({name!r}, Setting({dtype!r}, "NCHW", {channels}, 7), {capability})
        print(*max((each.binary.shared_bytes, each.name) for each in compiler._compilations.values()))
    """)
    shared_bytes, kernel = printed.split()
    assert int(shared_bytes) <= 1024 * SHARED_KILOBYTES[capability], kernel
