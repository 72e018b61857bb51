"""A way to run `proposal` on any engine."""

import regionops
from tests.ops.nms.running import run


def propose(engine, scores, deltas, anchors, sizes, **keywords):
    levels = len(scores)

    def function(sizes, *arrays, backend):
        lists = arrays[:levels], arrays[levels : 2 * levels], arrays[2 * levels :]
        return regionops.proposal(*lists, sizes, backend=backend, **keywords)

    return run(engine, function, sizes, *scores, *deltas, *anchors)
