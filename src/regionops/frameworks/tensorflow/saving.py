"""Keeping callbacks out of a SavedModel, even where they were traced before the saving began.

TensorFlow has no hook for this. The saver copies every function that a graph can reach from its `_c_func`, while a
running graph finds it by name, so a function can give the saver another definition.
"""

from collections.abc import Callable, Iterable
from typing import Any

from tensorflow.core.framework.function_pb2 import FunctionDefLibrary
from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction
from tensorflow.python.framework.function import from_library
from tensorflow.python.saved_model.save_context import in_save_context


def save_as(function: Any, replacement: Any) -> None:
    """Have a SavedModel hold `replacement` under the name of `function`. Both are concrete, with one signature."""
    own, other, name = function.inference_fn, replacement.inference_fn, function.name

    def renamed() -> Any:
        library = FunctionDefLibrary(function=[other.definition])
        library.function[0].signature.name = name
        (copy,) = from_library(library)
        return copy._c_func

    # What only `function` calls gives the same copy, and so leaves nothing of its own in the file.
    _while_saving({own, *own.children} - {*other.children}, renamed, replacement.graph)


def refuse_saving(function: Any, message: str) -> None:
    def refuse() -> None:
        raise RuntimeError(message)

    _while_saving([function.inference_fn], refuse, function.graph)


def _while_saving(functions: Iterable[Any], c_func: Callable[[], Any], graph: Any) -> None:
    class Replaced(AtomicFunction):  # type: ignore[misc]
        __slots__ = ()

        @property
        def _c_func(self) -> Any:
            return c_func() if in_save_context() else super()._c_func

        @property
        def graph(self) -> Any:
            return graph if in_save_context() else super().graph

    for function in functions:
        function.__class__ = Replaced
