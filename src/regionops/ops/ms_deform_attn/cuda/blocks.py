"""How much of the queries, points and channels one program takes, in the kernels that gather corners."""

from typing import Any, NamedTuple

from regionops.ops.ms_deform_attn.cuda.samples import Samples
from regionops.runtime.spec import ITEM_SIZES, next_power_of_two

_THREADS_PER_WARP = 32
_LOAD_BYTES = 16


class BlockConfig(NamedTuple):
    queries: Any
    points: Any  # of a level, at a time
    channels: Any


def choose_blocks(samples: Samples, dtype: str, num_warps: int, max_points: int, max_bytes: int) -> BlockConfig:
    """Threads lie along at most `max_bytes` of a head's channels, each with one load, and then along the queries."""
    channels = min(next_power_of_two(samples.channels.value), max_bytes // ITEM_SIZES[dtype])
    threads_per_query = max(channels * ITEM_SIZES[dtype] // _LOAD_BYTES, 1)
    return BlockConfig(num_warps * _THREADS_PER_WARP // threads_per_query, block_points(samples, max_points), channels)


def block_points(samples: Samples, most: int) -> int:
    return min(next_power_of_two(max(count.value for count in samples.points)), most)
