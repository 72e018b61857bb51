"""Fixtures that make a small call take the paths through the Triton kernels that are meant for large ones."""

import pytest

from regionops.frameworks.torch import execution
from regionops.runtime.cuda.recipe import Recipe
from tests.support.engines import HAS_GPU


@pytest.fixture
def short_chunks_and_runs(monkeypatch):
    """So that a few hundred boxes take the paths of many thousands."""
    from regionops.frameworks.torch import execution
    from regionops.ops.nms.cuda import greedy, ranking, soft

    for module, name, value in (
        (greedy, "_MOST_WORDS", 4),
        (greedy, "_MOST_SPLITS", 2),
        (ranking, "_COUNTING_BLOCK", 32),
        (ranking, "_FIRST_RUN", 64),
        (ranking, "_RUNS_PER_MERGE", 2),
        (soft, "_BLOCK", 1024 if HAS_GPU else 32),
        (execution, "plans", {}),
    ):
        monkeypatch.setattr(module, name, value)


@pytest.fixture
def no_plans(monkeypatch):
    monkeypatch.setattr(execution, "plans", {})


@pytest.fixture
def choose(monkeypatch):
    """Makes each recipe's first choices as given."""

    def force(*choices):
        def record(*arguments, record=execution.record):
            return Recipe(*record(*arguments)._given, forced=choices)

        monkeypatch.setattr(execution, "record", record)

    return force


@pytest.fixture
def short_slices(monkeypatch):
    monkeypatch.setattr("regionops.ops.regions.cuda.tiles._SHORTEST_SLICE", 2)


@pytest.fixture
def small_crowds(monkeypatch):
    """Every box votes, and three votes are enough."""
    from regionops.ops.regions.cuda import crowds

    allocate = crowds.Crowds.allocate
    monkeypatch.setattr(crowds, "_SHORTEST_PART", 1)
    monkeypatch.setattr(crowds.Crowds, "allocate", lambda *arguments: allocate(*arguments)._replace(quorum=3))
