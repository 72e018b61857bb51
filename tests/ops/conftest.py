"""Fixtures that make a small call take the paths through the Triton kernels that are meant for large ones."""

import pytest

from regionops.frameworks.torch import execution
from regionops.runtime.cuda.recipe import Constant, Recipe, rebuilt


@pytest.fixture
def short_chunks_and_runs(monkeypatch):
    """So that a few hundred boxes take the paths of many thousands."""
    from regionops.frameworks.torch import execution
    from regionops.ops.nms.cuda import greedy, sort

    for module, name, value in (
        (greedy, "_MAX_CHUNK_WORDS", 4),
        (greedy, "_MAX_SPLITS", 2),
        (sort, "_SORT_BLOCK", 32),
        (sort, "_FIRST_RUN", 64),
        (sort, "_RUNS_PER_MERGE", 2),
        (execution, "plans", {}),
    ):
        monkeypatch.setattr(module, name, value)


@pytest.fixture
def no_plans(monkeypatch):
    monkeypatch.setattr(execution, "plans", {})


class Launches(list):
    def of(self, kernel):
        return [launch for launch in self if launch.kernel.__name__ == kernel]

    def argument(self, kernel, name):
        """What the last launch of a kernel got for an argument, with constants as their values."""
        launch = self.of(kernel)[-1]
        return _plain(launch.arguments[launch.kernel.arg_names.index(name)])


def _plain(argument):
    if isinstance(argument, tuple):
        return rebuilt(argument, map(_plain, argument))
    return argument.value if isinstance(argument, Constant) else argument


@pytest.fixture
def forced():
    """A test's choices for `Recipe.either`, by name."""
    return {}


@pytest.fixture
def launches(monkeypatch, forced, no_plans):
    """The launches of the test's calls. Each choice that the test has forced must have come up in one of them."""
    recorded, met = Launches(), set()

    def record(*arguments, record=execution.record):
        recipe = Recipe(*record(*arguments)._given, forced=forced)
        recorded.extend(recipe.launches)
        met.update(recipe.choices)
        return recipe

    monkeypatch.setattr(execution, "record", record)
    yield recorded
    assert met >= set(forced)


@pytest.fixture
def short_splits(monkeypatch):
    monkeypatch.setattr("regionops.ops.common.cuda.tile_index._MIN_BINS_PER_SPLIT", 2)


@pytest.fixture
def small_hot_tiles(monkeypatch):
    """Every box is a probe, and three hits are enough."""
    from regionops.ops.common.cuda import hot_tiles

    allocate = hot_tiles.HotTiles.allocate
    monkeypatch.setattr(hot_tiles, "_MIN_BINS_PER_SPLIT", 1)
    monkeypatch.setattr(hot_tiles.HotTiles, "allocate", lambda *arguments: allocate(*arguments)._replace(min_hits=3))
