"""Keeping `torch.fx` out of the stand-ins."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor
from torch.fx import Proxy

Function = TypeVar("Function", bound=Callable[..., Tensor])


def fx_leaf(function: Function) -> Function:
    """`torch.fx` records the function as one call, under whatever name it is reached."""

    @functools.wraps(function)
    def leaf(*arguments: Any, **keywords: Any) -> Any:
        for value in (*arguments, *keywords.values()):
            if isinstance(value, Proxy):
                return value.tracer.create_proxy("call_function", leaf, arguments, keywords)
        return function(*arguments, **keywords)

    # `torch.compile` counts recompilations by code object, so each function needs its own.
    leaf.__code__ = leaf.__code__.replace(co_name=function.__name__)  # type: ignore[attr-defined]
    vars(leaf)["__prepare_scriptable__"] = lambda: function
    return cast(Function, leaf)
