"""The stand-ins for MXNet's pooling operators, against its recorded results."""

import inspect
import json

import numpy as np
import pytest

from regionops.compat import mxnet
from tests.support.engines import ENGINES, name_of
from tests.support.paths import DATA
from tests.support.tolerances import assert_close

pytestmark = pytest.mark.usefixtures("both_ways")

RECORDS = sorted(path.stem.removeprefix("mxnet_") for path in DATA.glob("mxnet_*roi_*.npz"))
# One for each stand-in, for the engines that are slow to trace or to interpret.
SHORT_LIST = "roi_pooling_edges", "psroi_pooling_groups_edges", "deform_psroi_no_trans"


def is_quick(engine):
    return engine.name.startswith(("numpy", "torch")) or engine.name in ("triton", "jax", "jax-gpu", "tensorflow")


def test_all_records_are_there():
    assert len(RECORDS) == 11 and set(SHORT_LIST) < set(RECORDS)


@pytest.mark.parametrize(
    ("engine", "name"),
    [
        pytest.param(engine, name, id=f"{name_of(engine)}-{name}")
        for engine in ENGINES
        for name in (RECORDS if is_quick(engine) else SHORT_LIST)
    ],
)
def test_recorded_results(engine, name, monkeypatch):
    record = np.load(DATA / f"mxnet_{name}.npz")
    operator, options = getattr(mxnet, str(record["op"])), json.loads(str(record["params"]))
    monkeypatch.setenv("REGIONOPS_BACKEND", engine.backend or "")
    trans = [record["trans"]] if "trans" in record else []
    results = engine.run(
        lambda *arrays: (operator(*arrays, **options),), record["data"], record["rois"], record["grad_output"], *trans
    )
    assert_close(results, (record["output"], record["grad_data"], 0 * record["rois"], record.get("grad_trans")))
    if operator is mxnet.ROIPooling:
        np.testing.assert_array_equal(results[0], record["output"])


@pytest.mark.parametrize("engine", [engine for engine in ENGINES if is_quick(engine)], ids=name_of)
@pytest.mark.parametrize("name", ["psroi_pooling_groups_edges", "deform_psroi_groups_classes"])
def test_spare_channels_and_offsets_are_not_read(engine, name, monkeypatch):
    record = np.load(DATA / f"mxnet_{name}.npz")
    operator, options = getattr(mxnet, str(record["op"])), json.loads(str(record["params"]))
    monkeypatch.setenv("REGIONOPS_BACKEND", engine.backend or "")

    def padded(key, axis, value):
        widths = [(0, 3 * (index == axis)) for index in range(4)]
        return np.pad(record[key], widths, constant_values=value) if key in record else None

    trans = [padded("trans", 0, np.nan)] if "trans" in record else []
    arrays = padded("data", 1, np.nan), record["rois"], record["grad_output"], *trans
    results = engine.run(lambda *arrays: (operator(*arrays, **options),), *arrays)
    assert_close(results, (record["output"], padded("grad_data", 1, 0), 0 * record["rois"], padded("grad_trans", 0, 0)))


def test_keywords_and_defaults():
    def describe(operator):
        parameters = inspect.signature(operator).parameters.values()
        return " ".join(p.name if p.default in (p.empty, None) else f"{p.name}={p.default}" for p in parameters)

    assert describe(mxnet.ROIPooling) == "data rois pooled_size spatial_scale"
    assert describe(mxnet.PSROIPooling) == "data rois spatial_scale output_dim pooled_size group_size=0"
    assert describe(mxnet.DeformablePSROIPooling) == (
        "data rois trans spatial_scale output_dim group_size pooled_size "
        "part_size=0 sample_per_part=1 trans_std=0.0 no_trans=False"
    )


def test_image_indices_are_truncated():
    data = np.ones((2, 4, 4, 4), np.float32) * np.float32([1, 2])[:, None, None, None]
    rois = np.array([[index, 0, 0, 3, 3] for index in (-0.5, 0.9, 1.5, -1.5, 2, -7, 1e30)])
    assert mxnet.ROIPooling(data, rois, (1, 1), 1)[:, 0].ravel().tolist() == [1, 1, 2, 0, 0, 0, 0]
    assert mxnet.PSROIPooling(data, rois[:4], 1, 4, 1)[:, 0].ravel().tolist() == [1, 1, 2, 0]
    with pytest.raises(ValueError, match=r"PSROIPooling: boxes\[4, 0\] must be the index of one of the 2 images"):
        mxnet.PSROIPooling(data, rois, 1, 4, 1)


DATA_12, ROIS = np.zeros((1, 12, 4, 4), np.float32), np.zeros((2, 5), np.float32)
DEFORM = {"spatial_scale": 1, "output_dim": 3, "group_size": 2, "pooled_size": 2}


def test_no_trans_ignores_an_empty_array():
    assert mxnet.DeformablePSROIPooling(DATA_12, ROIS, np.empty(0), **DEFORM, no_trans=True).shape == (2, 3, 2, 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mxnet.ROIPooling(DATA_12[0], ROIS, (2, 2), 1), ValueError, r"data must have shape \(N, C, H, W\)"),
        (lambda: mxnet.ROIPooling(DATA_12, ROIS[:, 1:], (2, 2), 1), ValueError, r"rois must have shape \(K, 5\)"),
        (lambda: mxnet.ROIPooling(DATA_12, [ROIS], (2, 2), 1), TypeError, "rois must be a NumPy array like data"),
        (lambda: mxnet.PSROIPooling(DATA_12, ROIS, 1, 4, 2), ValueError, r"data must have shape \(N, 16, H, W\)"),
        (lambda: mxnet.PSROIPooling(DATA_12, ROIS, 1, 3, 2, -2), ValueError, "group_size must be between 1 and"),
        (lambda: mxnet.DeformablePSROIPooling(DATA_12, ROIS, **DEFORM), TypeError, "trans must be an array unless"),
        (
            lambda: mxnet.DeformablePSROIPooling(DATA_12, ROIS, no_trans=True),
            TypeError,
            "group_size must be an integer",
        ),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=f"ROIPooling: {message}"):
        call()
