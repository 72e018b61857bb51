"""Sending a function's calls elsewhere, under every name that it has."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from regionops.frameworks.torch.versions import is_in_onnx_export

Call = Callable[..., Any]


class Redirect:
    """Changes a function's code, and leaves the function itself in its place.

    Binding its name to another function would miss `from torchvision.ops import nms` in a module that is loaded
    already, and a model that holds the function could no longer be pickled.

    Args:
        function: Has no closure, and only parameters that can be given by position.
        replacement: Gets the calls that `accepts` is true of. The others run the function's own code.
        accepts: Takes the same arguments.
        accepts_script: Whether TorchScript is to compile the replacement, or else the function's own source.
            `None` if it never is.
    """

    def __init__(self, function: FunctionType, replacement: Call, accepts: Call, accepts_script: Call | None) -> None:
        original = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
        original.__annotations__ = function.__annotations__

        def choose(*arguments: Any) -> Call:
            return replacement if accepts(*arguments) else original

        self.function, self.original, self.choose = function, original, choose
        self.alias = f"_regionops_{function.__name__}"
        self.attributes: dict[str, Call] = {"__wrapped__": original}
        if accepts_script:
            scriptable = inspect.unwrap(replacement)  # TorchScript would look names up in a wrapper's globals
            self.attributes["__prepare_scriptable__"] = lambda: scriptable if accepts_script() else original

        # With the same parameters: the defaults still apply, and `torch.compile` remembers a function's parameters.
        parameters = ", ".join(inspect.signature(original).parameters)
        source = f"def {function.__name__}({parameters}): return {self.alias}({parameters})({parameters})"
        self.code = next(filter(inspect.iscode, compile(source, "<regionops patch>", "exec").co_consts))

    def apply(self) -> None:
        self.function.__globals__[self.alias] = self.choose
        vars(self.function).update(self.attributes)
        self.function.__code__ = self.code

    def undo(self) -> None:
        self.function.__code__ = self.original.__code__
        for name in self.attributes:
            delattr(self.function, name)
        self.function.__globals__.pop(self.alias, None)  # a module that is reloaded has one alias for both functions


def exports_onnx() -> bool:
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return is_traced and is_in_onnx_export()
