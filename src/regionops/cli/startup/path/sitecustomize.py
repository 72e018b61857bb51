"""What each Python under `regionops run` imports as it starts. That may be any Python, so this is valid in 2.7 too.

It has this folder to itself, because any neighbour could hide a module of the program's.
"""

import os
import sys

_STARTUP = "regionops.cli.startup"


def _start():  # type: ignore[no-untyped-def]
    """Start this Python's own regionops, which may be another release than ours, or return why not."""
    if sys.version_info < (3, 10):  # noqa: UP036
        return "is older than 3.10"
    if _STARTUP in sys.modules:  # by another installation's `regionops run`
        return None
    import importlib.util

    package = importlib.util.find_spec("regionops")
    if package is None or package.origin is None:  # a bare folder of that name has no origin
        return "does not have regionops"
    try:
        path = os.path.join(os.path.dirname(package.origin), "cli", "startup", "__init__.py")
        spec = importlib.util.spec_from_file_location(_STARTUP, path)
        assert spec and spec.loader
        startup = sys.modules[_STARTUP] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(startup)
        startup.start()
    except Exception as error:
        sys.modules.pop(_STARTUP, None)
        return "cannot start its regionops (" + type(error).__name__ + ": " + str(error) + ")"


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    _obstacle = _start()  # type: ignore[no-untyped-call]
    if _obstacle and sys.stderr:
        sys.stderr.write("regionops run: nothing is replaced in " + sys.executable + ", which " + _obstacle + "\n")

    # Now the one that this file hides. If there is none, `site` expects the ImportError.
    _this = sys.modules.pop(__name__)  # Python 2 empties a module that nothing refers to
    __import__(__name__)
