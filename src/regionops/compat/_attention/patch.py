"""Patching the modules of a library that are loaded, and each other one as it loads."""

import functools
import importlib.util
import sys
import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from regionops.compat._attention.layout import functions_of, may_have_attention
from regionops.compat._attention.libraries import Library
from regionops.compat._install.after_import import AfterImport
from regionops.compat._install.loaders import announce

if TYPE_CHECKING:
    from regionops.compat._redirect import Redirect


class Patch:
    def __init__(self, library: Library) -> None:
        self.library = library
        self._finder = AfterImport(self._action_for)
        self._applied: list[Redirect] = []
        self._lock = threading.Lock()

    def apply(self) -> None:
        name = self.library.name
        if importlib.util.find_spec(name) is None:
            raise ImportError(f"patch: there is no {name} to patch", name=name)
        with self._lock:
            if self._finder in sys.meta_path:
                return
            sys.meta_path.insert(0, self._finder)
        for action in filter(None, map(self._action_for, list(sys.modules))):
            action()

    def undo(self) -> None:
        with self._lock:
            if self._finder in sys.meta_path:
                sys.meta_path.remove(self._finder)
            while self._applied:
                self._applied.pop().undo()

    def _action_for(self, name: str) -> Callable[[], None] | None:
        return functools.partial(self._patch_module, name) if may_have_attention(self.library, name) else None

    def _patch_module(self, name: str) -> None:
        """The module works without us, so its import must not fail for our sake."""
        module = sys.modules.get(name)
        try:
            functions = functions_of(self.library, module) if module else {}
            if not functions:
                return
            from regionops.compat._attention import replacements  # only now, since it loads PyTorch

            if self.library.is_timed:
                replacements.warm_up()
        except Exception as error:
            warnings.warn(f"regionops leaves {name} as it is: {error}", stacklevel=1)
            return
        with self._lock:
            if self._finder not in sys.meta_path:  # `undo` came between the search for the module and its loading
                return
            for function, replacement in functions.items():
                self._applied.append(replacements.redirect(function, replacement))
                self._applied[-1].apply()
        announce(f"the deformable attention of {name}", f"regionops.compat.{self.library.name}")
