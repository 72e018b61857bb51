"""What a family tells the tests of every operator, and how they find it. `docs/testing.md` lists the lists.

A `cases.py` must register no operator with PyTorch when it is imported, since some tests check a process's first call.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

OPS = Path(__file__).parents[1] / "ops"


def collect(name, module="cases"):
    """The entries of the list with this name in each family's module, where there is one."""
    families = sorted(path.parent.name for path in OPS.glob(f"*/{module}.py") if path.parent.name != "common")
    modules = [importlib.import_module(f"tests.ops.{family}.{module}") for family in families]
    return [entry for each in modules for entry in getattr(each, name, ())]


@dataclass(frozen=True)
class Case:
    """A call of an operator.

    A case that is named after its function passes its arrays straight on, and must work in every framework.
    A variant, named `function-variant`, runs only in PyTorch and may compute its arguments.
    """

    name: str
    function: Callable
    """Takes the arrays by name, and `layout` if there are `maps`."""
    inputs: Callable
    """`inputs(make)` gives the NCHW arrays by name, from an `Inputs`. Only `rois` has image indices, in column 0."""
    maps: tuple = ()
    """The arrays whose axes follow the layout."""
    variables: tuple = ()
    """The arrays that get a gradient."""
    varies: bool = False
    """Whether the result's length depends on the data."""
    has_kernel: bool = True

    @property
    def is_variant(self):
        return "-" in self.name

    def arrays(self, make, layout="NCHW", dtype=np.float32):
        arrays = {
            name: each.astype(dtype) if each.dtype.kind == "f" else each for name, each in self.inputs(make).items()
        }
        if layout == "NHWC":
            arrays |= {name: np.moveaxis(arrays[name], 1, 3).copy() for name in self.maps}
        return arrays

    def __call__(self, arrays, layout="NCHW"):
        """The results, as a tuple."""
        results = self.function(**arrays, layout=layout) if self.maps else self.function(**arrays)
        return tuple(results) if isinstance(results, tuple) else (results,)


@dataclass
class Inputs:
    """Makes random arrays of the sizes that a test asks for."""

    seed: int = 0
    images: int = 2
    count: int = 5
    """Of the boxes in each image."""
    height: int = 6
    width: int = 7
    channels: int = 4

    def __post_init__(self):
        self.random = np.random.default_rng(self.seed)

    def normal(self, *shape):
        return self.random.normal(size=shape)

    def maps(self, channels=None):
        return self.normal(self.images, channels or self.channels, self.height, self.width)

    def offsets(self, *shape):
        return self.normal(*shape)

    def boxes(self, *shape):
        """`(*shape, 4)` corners, for a `spatial_scale` of one half."""
        corners = self.random.uniform(0, 7, (*shape, 2))
        return np.concatenate([corners, corners + self.random.uniform(2, 9, corners.shape)], -1)

    def rotated_boxes(self, *shape):
        corners = self.boxes(*shape)
        starts, ends = corners[..., :2], corners[..., 2:]
        return np.concatenate([(starts + ends) / 2, ends - starts, self.normal(*shape, 1)], -1)

    def rois(self):
        """Image by image."""
        return np.column_stack([np.arange(self.images).repeat(self.count), self.boxes(self.images * self.count)])


class Module(NamedTuple):
    """A class of `regionops.torch`. Its options are NumPy's numbers, which `torch.compile` would take for tensors."""

    name: str
    make: Callable
    case: Case
    """Gives the inputs, and the result too unless the module has parameters."""
    arguments: Callable = lambda **tensors: tuple(tensors.values())
    """Those of `forward`, from the case's tensors."""


class Limit(NamedTuple):
    """A call beyond a limit."""

    function: Callable
    shapes: list
    """Of float32 arrays. An array of another type stands for itself."""
    message: str


class WrongSizes(NamedTuple):
    """Sizes that TensorFlow does not know while it traces, and that must be refused when the graph runs."""

    name: str
    function: Callable
    shapes: list
    """Of good arrays. Their sizes are unknown while tracing, but for those that `known` gives."""
    mistakes: list
    """The shapes to change, by the array's place, and the error."""
    known: dict | None = None


class LongCall(NamedTuple):
    """A call in PyTorch that, with its backward pass, spends ten seconds or more in each of these Numba kernels."""

    kernels: tuple
    call: Callable


def bound(function, *arguments, **keywords):
    """A function of the arrays alone, which come first."""
    return lambda *arrays: function(*arrays, *arguments, **keywords)


def as_integers(tensor):
    """For `WrongSizes`, whose tensors are all float32."""
    import tensorflow as tf

    return tf.cast(tensor, tf.int32)
