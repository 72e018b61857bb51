"""The usual calls, for `regionops warmup` to compile."""

import itertools

from regionops.ops.common.warmup import BOXES, IMAGES, SCORE_THRESHOLDS, SIDE, Calls, Setting
from regionops.ops.proposal import op, shapes


def _proposal(setting: Setting) -> Calls:
    scores, deltas, anchors = setting.maps(3), setting.maps(12), setting.geometry(SIDE, SIDE, 3, 4)
    for levels, threshold in itertools.product((1, 5), SCORE_THRESHOLDS):
        options = shapes.ProposalOptions(100, BOXES, 0.7, 0.0, threshold, 4.0, 0, setting.layout)
        inputs = shapes.Inputs((scores,) * levels, (deltas,) * levels, (anchors,) * levels, setting.geometry(IMAGES, 2))
        yield op.PROPOSAL, options, inputs


CALLS = {"proposal": _proposal}
