"""Proposals on the GPU."""

from regionops.ops.proposal.cuda import forward, mxnet

__all__ = ["forward", "mxnet"]
