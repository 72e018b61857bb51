"""Proposals on the CPU."""

from regionops.ops.proposal.cpu import forward, mxnet

__all__ = ["forward", "mxnet"]
