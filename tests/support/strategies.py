"""A pytest plugin with the fixtures that control pooling's two strategies on the CPU."""

import threading

import numpy as np
import pytest


@pytest.fixture
def both_ways(monkeypatch):
    """On the CPU small calls read the maps directly and large ones pack them. Here they do both, and must agree."""
    from regionops.ops.common.cpu import direct, strategy
    from regionops.ops.roi_align.cpu import forward_channels_last
    from regionops.ops.roi_pool.cpu import backward

    def twice(function, written, size_of):
        def run(*arguments):
            if size_of(*arguments) > 10**8:
                function(*arguments)
                return
            before, results = arguments[written].copy(), []
            for choice.use_direct in True, False:
                arguments[written][...] = before
                function(*arguments)
                results.append(arguments[written].copy())
            del choice.use_direct
            assert np.array_equal(*results, equal_nan=True)

        return run

    def size_of_averaging(threads, maps, pooled, plan, *_):
        return max(maps.size, plan.reads * pooled.shape[1])

    def size_of_max_pooling(threads, grad_input, grad_output, *_):
        return max(grad_input.size, grad_output.size)

    def run_forced(run_direct, run_packed, use_direct, pooled):
        run_chosen(run_direct, run_packed, getattr(choice, "use_direct", use_direct), pooled)

    run_chosen, choice = strategy.run_chosen, threading.local()
    monkeypatch.setattr(strategy, "run_chosen", run_forced)
    monkeypatch.setattr(direct, "forward", twice(direct.forward, 2, size_of_averaging))
    monkeypatch.setattr(forward_channels_last, "forward", twice(forward_channels_last.forward, 2, size_of_averaging))
    monkeypatch.setattr(direct, "backward_input", twice(direct.backward_input, 1, size_of_averaging))
    monkeypatch.setattr(backward, "_run_cheaper", twice(backward._run_cheaper, 1, size_of_max_pooling))


@pytest.fixture
def no_strategy_compiled(monkeypatch):
    """A process's first call of a type and width also compiles the strategy that it does not take."""
    monkeypatch.setattr("regionops.ops.common.cpu.strategy._compiled", set())
