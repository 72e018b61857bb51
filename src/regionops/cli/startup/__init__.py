"""What `regionops run` does inside each Python. `path/sitecustomize.py` loads this package by itself, and starts it.

Nothing here imports `regionops` before the script needs a stand-in. That would load NumPy, and a script may first want
to set the variables that NumPy reads as it loads.
"""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from typing import Any

from regionops.cli.startup.libraries import LIBRARIES, Library

_INSTALLER = "regionops.compat._install"


def start() -> None:
    """Other releases' `sitecustomize` calls this too, so it keeps its name and place."""
    installer = _load_installer()
    from regionops.compat._install.after_import import AfterImport  # any earlier, this would load `regionops`

    sys.modules[f"{_INSTALLER}.loaders"].LISTENERS.append(_announce)
    installer.install()
    # In two steps, because a script may import either module first, and the other is then only half loaded.
    actions = {}
    for library in LIBRARIES:
        actions[library.name] = functools.partial(_import_patcher, library)
        actions[library.patcher] = functools.partial(_patch, library)
    sys.meta_path.insert(0, AfterImport(actions.get))


def say(message: str) -> None:
    if sys.stderr:  # where it is closed, `print` would write to stdout
        # In one piece, because the ranks of a job share the stream.
        print(f"regionops run: {message}\n", end="", file=sys.stderr, flush=True)


def _load_installer() -> Any:
    """Under its own name, so that a script's call of `install` finds the work done."""
    package = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    path = os.path.join(package, "compat", "_install", "__init__.py")
    spec: Any = importlib.util.spec_from_file_location(_INSTALLER, path)
    module = sys.modules[_INSTALLER] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_patcher(library: Library) -> None:
    with _carrying_on(library):
        importlib.import_module(library.patcher)


def _patch(library: Library) -> None:
    if importlib.util.find_spec(library.name) is not None:  # its stand-ins work without it
        with _carrying_on(library):
            sys.modules[library.patcher].patch()
            if library.replaced:
                _announce(library.replaced, library.patcher)


@contextlib.contextmanager
def _carrying_on(library: Library) -> Iterator[None]:
    """The script can do without the patch, so its import of the library must not fail for our sake."""
    try:
        yield
    except Exception as error:
        say(f"{library.name} is left as it is: {error}")


@functools.cache
def _announce(original: str, stand_in: str) -> None:
    # A data loader's workers would repeat it for every epoch.
    if not any(argument.startswith("from multiprocessing.") for argument in sys.orig_argv):
        say(f"replaced {original} with {stand_in}")
