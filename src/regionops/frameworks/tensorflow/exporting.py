"""Keeping what only this process can run out of the graphs that leave it.

TensorFlow has no hook for this. But a running function finds those that it calls by name in the runtime, while a graph
or a SavedModel gets copies of them, from their `_c_func`. So the two can differ. All functions here are concrete, and a
function has the signature of its replacement.
"""

from collections.abc import Callable
from typing import Any

from tensorflow.core.framework.function_pb2 import FunctionDefLibrary
from tensorflow.python.framework.function import from_library
from tensorflow.python.saved_model.save_context import in_save_context


def save_as(function: Any, replacement: Any) -> None:
    """Have a SavedModel hold `replacement` under the name of `function`."""
    own, other, name = function.inference_fn, replacement.inference_fn, function.name
    graph = replacement.graph
    # What only `function` calls gives the same copy, and so leaves nothing of its own in the file.
    for each in {own, *own.children} - {*other.children}:
        _override(each, in_save_context, _c_func=lambda: _renamed(other, name), graph=lambda: graph)


def copy_as(function: Any, replacement: Any) -> None:
    """As `save_as`, for every copy: those of a frozen graph and of TFLite's converter too.

    The price is that `tf.compat.v1.wrap_function`, which brings a copy back into the runtime, refuses it.
    """
    other = replacement.inference_fn
    copy = _renamed(other, function.name)
    attributes = {"_c_func": lambda: copy, "graph": lambda: other.graph, "children": lambda: other.children}
    _override(function.inference_fn, lambda: True, **attributes)


def refuse_saving(function: Any, message: str) -> None:
    def refuse() -> None:
        raise RuntimeError(message)

    _override(function.inference_fn, in_save_context, _c_func=refuse)


def _renamed(function: Any, name: bytes) -> Any:
    library = FunctionDefLibrary(function=[function.definition])
    library.function[0].signature.name = name
    (copy,) = from_library(library)
    return copy._c_func


def _override(function: Any, when: Callable[[], bool], **getters: Callable[[], Any]) -> None:
    """Give properties of one of TensorFlow's `AtomicFunction`s other values, for as long as `when()` holds."""
    base = type(function)

    def overridden(name: str) -> property:
        return property(lambda self: getters[name]() if when() else getattr(base, name).fget(self))

    function.__class__ = type(base.__name__, (base,), {"__slots__": (), **{name: overridden(name) for name in getters}})
