"""A pytest plugin with the fixtures that control pooling's two strategies on the CPU."""

import threading

import numpy as np
import pytest


@pytest.fixture
def both_ways(monkeypatch):
    """On the CPU small calls read the maps directly and large ones pack them. Here they do both, and must agree."""
    from regionops.ops.regions.cpu import in_place, ways
    from regionops.ops.roi_average.cpu import whole_cells
    from regionops.ops.roi_pool import cpu as roi_pool

    def twice(function, written, size_of):
        def run(*arguments):
            if size_of(*arguments) > 10**8:
                function(*arguments)
                return
            before, results = arguments[written].copy(), []
            for choice.is_sparse in True, False:
                arguments[written][...] = before
                function(*arguments)
                results.append(arguments[written].copy())
            del choice.is_sparse
            assert np.array_equal(*results, equal_nan=True)

        return run

    def size_of_averaging(threads, maps, pooled, reading, *_):
        return max(maps.size, reading.reads * pooled.shape[1])

    def size_of_rewarding(threads, maps, gradient, *_):
        return max(maps.size, gradient.size)

    def take_the_chosen(direct, through_slabs, is_sparse, tiles):
        take(direct, through_slabs, getattr(choice, "is_sparse", is_sparse), tiles)

    take, choice = ways.take_the_quicker, threading.local()
    monkeypatch.setattr(ways, "take_the_quicker", take_the_chosen)
    monkeypatch.setattr(in_place, "average", twice(in_place.average, 2, size_of_averaging))
    monkeypatch.setattr(whole_cells, "average", twice(whole_cells.average, 2, size_of_averaging))
    monkeypatch.setattr(in_place, "spread", twice(in_place.spread, 1, size_of_averaging))
    monkeypatch.setattr(roi_pool, "_reward", twice(roi_pool._reward, 1, size_of_rewarding))


@pytest.fixture
def no_strategy_compiled(monkeypatch):
    """A process's first call of a type and width also compiles the strategy that it does not take."""
    monkeypatch.setattr("regionops.ops.regions.cpu.ways._compiled", set())
