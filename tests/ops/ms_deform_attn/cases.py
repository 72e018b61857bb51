"""Deformable attention to test, and inputs for it."""

from dataclasses import dataclass, replace

import numpy as np
import torch

import regionops
from regionops.ops.ms_deform_attn.api import attend, attention_options, ms_deform_attn
from tests.ops.ms_deform_attn import reference
from tests.support.case import Case, Limit, LongCall, Module, WrongSizes, as_integers

SHAPES = [(3, 5), (4, 2)]


@dataclass
class Problem:
    """Tests may write to the arrays."""

    value: np.ndarray
    shapes: list
    locations: np.ndarray
    weights: np.ndarray
    gradient: np.ndarray
    points: tuple | None = None
    mode: str = "bilinear"
    like_grid_sample: bool = False

    @property
    def arrays(self):
        return [self.value, self.locations, self.weights]

    def call(self, value, locations, weights, *, backend=None, shapes=None):
        arguments = value, self.shapes if shapes is None else shapes, locations, weights
        if self.like_grid_sample:
            options = attention_options("ms_deform_attn", self.points, self.mode, like_grid_sample=True)
            return attend(options, *arguments, backend)
        return ms_deform_attn(*arguments, points_per_level=self.points, mode=self.mode, backend=backend)

    def expected(self):
        return reference.ms_deform_attn(**vars(self))


def problem(shapes=SHAPES, points=2, dtype="float32", *, images=2, queries=3, heads=2, channels=4, seed=0, **options):
    """`points` is one count for all levels, or a tuple of them. Many samples hang off the maps, or miss them."""
    random, is_equal = np.random.default_rng(seed), isinstance(points, int)
    samples = images, queries, heads, *((len(shapes), points) if is_equal else (sum(points),))
    return Problem(
        random.normal(size=(images, sum(height * width for height, width in shapes), heads, channels)).astype(dtype),
        shapes,
        random.uniform(-0.3, 1.3, (*samples, 2)).astype(np.float64 if dtype == "float64" else np.float32),
        random.normal(size=samples).astype(dtype),
        random.normal(size=(images, queries, heads * channels)).astype(dtype),
        None if is_equal else points,
        **options,
    )


def at_coordinates(shape, xs, ys, **options):
    """One level, with a query at each pair of these pixel coordinates."""
    made = problem([shape], 1, images=1, queries=len(xs) * len(ys), heads=1, **options)
    locations = (np.stack(np.meshgrid(xs, ys), 2) + 0.5) / shape[::-1]
    return replace(made, locations=locations.astype(made.locations.dtype).reshape(made.locations.shape))


def _samples(make, *points):
    shape = make.images, make.count, 2, *points
    return {"locations": 0.5 + 0.3 * make.offsets(*shape, 2), "weights": make.normal(*shape)}


def _inputs(make):
    shapes = np.array([(make.height, make.width), (2, 3)])
    value = make.normal(make.images, shapes.prod(1).sum(), 2, make.channels // 2)
    return {"value": value, "shapes": shapes} | _samples(make, 2, 2)


def _flattened(maps):
    """A pyramid of the maps and their top left corner as `(N, S, C)`, and its shapes, which a tracer has as symbols."""
    levels = maps, maps[:, :, :2, :2]
    return torch.cat([level.flatten(2) for level in levels], 2).transpose(1, 2), [level.shape[2:] for level in levels]


def _discrete(maps, locations, weights):
    value, shapes = _flattened(maps)
    value = value.unflatten(2, (2, -1))
    return ms_deform_attn(value, shapes, locations, weights, points_per_level=(3, 1), mode="discrete")


DISCRETE = Case(
    "ms_deform_attn-discrete",
    _discrete,
    lambda make: {"maps": make.maps()} | _samples(make, 4),
    variables=("maps", "weights"),
)
CASES = [
    Case(
        "ms_deform_attn",
        lambda value, shapes, locations, weights: ms_deform_attn(value, shapes, locations, weights),
        _inputs,
        variables=("value", "locations", "weights"),
    ),
    DISCRETE,
]


def _module():
    """As after some training: at first the offsets and weights ignore the query."""
    module = regionops.torch.MSDeformAttn(np.int64(4), np.int64(2), np.int64(2), np.int64(3))
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return module


MODULES = [
    Module(
        "MSDeformAttn",
        _module,
        DISCRETE,
        lambda maps, locations, weights: (weights[:, :, 0], locations[:, :, :, 0], *_flattened(maps)),
    )
]


def _on(shapes):
    return lambda value, locations, weights: ms_deform_attn(value, shapes, locations, weights)


def _sizes(pixels=1, heads=1, channels=1, queries=1, levels=1, points=1):
    samples = 1, queries, heads, levels, points
    return [(1, pixels, heads, channels), (*samples, 2), samples]


LIMITS = [
    Limit(_on([(2**20 + 1, 1)]), _sizes(pixels=2**20 + 1), "between 1 and 1048576"),
    Limit(_on([(2**15, 2**15), (1, 1)]), _sizes(pixels=2**30 + 1, levels=2), "at most 1073741824 pixels"),
    Limit(_on([(1, 1)] * 65), _sizes(pixels=65, levels=65), "at most 64 levels"),
    Limit(_on([(1, 1)]), _sizes(heads=2**16, channels=2**15), "at most 2147483647 channels"),
    Limit(_on([(1, 1)]), _sizes(queries=2**28 + 1, points=4), "at most 1073741824 queries times points"),
]

HUGE_RESULTS = [lambda ones: _on([(1, 1)])(*(ones(*shape) for shape in _sizes(channels=2**10, queries=2**20)))]


def _many_points():
    shapes = _sizes(pixels=4, channels=256, queries=2**14, points=2**12)
    value, locations, weights = (torch.full((1,), 0.5).expand(shape) for shape in shapes)
    return _on([(2, 2)])(value.requires_grad_(), locations, weights.requires_grad_())


LONG_CALLS = [LongCall(("_attend", "_grad_samples", "_grad_value"), _many_points)]

WRONG_SIZES = [
    WrongSizes(
        "ms_deform_attn",
        lambda value, shapes, *samples: ms_deform_attn(value, as_integers(shapes), *samples),
        [(2, 8, 2, 4), (2, 2), (2, 3, 2, 2, 1, 2), (2, 3, 2, 2, 1)],
        [
            ({1: (1, 2)}, "sampling_locations must have shape"),
            ({2: (1, 6, 2, 2, 1, 2)}, "sampling_locations must have shape"),
            ({3: (2, 1, 2, 2, 1)}, "attention_weights must have shape"),
        ],
        {2: (None, None, None, 2, 1, 2)},
    ),
    WrongSizes(
        "ms_deform_attn",
        _on([(2, 4)]),
        _sizes(pixels=8),
        [({0: (1, 9, 1, 1)}, "value must have the 8 pixels that spatial_shapes add up to")],
        {1: (None, None, None, 1, 1, 2)},
    ),
]


def _in_a_model(model):
    """As the module calls it: locations and weights are float32."""
    shapes = [(-(-model.height // stride), -(-model.width // stride)) for stride in (1, 2, 4, 8)]
    value = model.rand(3, sum(height * width for height, width in shapes), 8, model.setting.channels // 8)
    samples = 3, model.count, 8, 4, 4
    arrays = value.to(model.dtype), model.rand(*samples, 2), model.rand(*samples)
    return _on(shapes)(*map(torch.Tensor.requires_grad_, arrays))


MODEL_CALLS = [("ms_deform_attn", _in_a_model)]
