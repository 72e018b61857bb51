"""The stand-ins for MXNet's two proposal operators, against its recorded results."""

import json

import numpy as np
import pytest

from regionops.compat import mxnet
from tests.ops.nms.running import IMPLEMENTATIONS, run
from tests.support.engines import ENGINES
from tests.support.marks import only
from tests.support.paths import DATA

RECORDED = sorted(DATA.glob("mxnet_*proposal_*.npz"))


def run_mxnet(engine, operator, monkeypatch, *arrays, **keywords):
    if engine.backend:
        monkeypatch.setenv("REGIONOPS_BACKEND", engine.backend)
    return run(engine, lambda *arrays, backend: operator(*arrays, **keywords), *arrays)


def recorded_cases():
    for path in RECORDED:
        for engine in ENGINES:
            # The interpreter takes minutes over this file's 3,024 boxes.
            if engine.name == "triton-interpreter" and path.stem == "mxnet_proposal_defaults":
                continue
            if engine in IMPLEMENTATIONS or engine.backend == "kernel" or path.stem == "mxnet_multi_proposal_basic":
                yield pytest.param(engine, path, id=f"{engine.name}-{path.stem}")


@pytest.mark.parametrize(("engine", "path"), list(recorded_cases()))
@only("triton-interpreter", path=["mxnet_proposal_few_survivors.npz", "mxnet_proposal_tied_scores.npz"])
def test_recorded_results_of_mxnet(engine, path, monkeypatch):
    file = np.load(path)
    operator, keywords = getattr(mxnet, str(file["op"]).split(".")[-1]), json.loads(str(file["params"]))
    results = run_mxnet(engine, operator, monkeypatch, file["cls_prob"], file["bbox_pred"], file["im_info"], **keywords)
    assert len(results) == 1 + ("score" in file)
    np.testing.assert_allclose(results[0], file["output"], rtol=1e-4, atol=1e-3)
    if "score" in file:
        np.testing.assert_array_equal(results[1], file["score"])


def test_the_old_keyword_and_a_negative_top_n():
    file = np.load(RECORDED[0].with_name("mxnet_proposal_defaults.npz"))
    arrays = {"bbox_pred": file["bbox_pred"], "im_info": file["im_info"]}
    rois = mxnet.Proposal(cls_score=file["cls_prob"], rpn_pre_nms_top_n=-1, **arrays)
    assert np.array_equal(rois, mxnet.MultiProposal(file["cls_prob"], rpn_pre_nms_top_n=10**12, **arrays))
