"""What each Python under `regionops run` imports as it starts. That may be any Python, so this is valid in 2.7 too.

It has this folder to itself, because any neighbour could hide a module of the program's.
"""

import os
import sys

_FOLDER = os.path.dirname(__file__)
_STARTUP = "regionops.cli.startup"

if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    if sys.version_info < (3, 10):  # noqa: UP036
        if sys.stderr:
            sys.stderr.write("regionops run: nothing is replaced in " + sys.executable + ", which is older than 3.10\n")
    elif _STARTUP not in sys.modules:  # another installation's `regionops run` may have started ours
        import importlib.util

        _spec = importlib.util.spec_from_file_location(_STARTUP, os.path.join(os.path.dirname(_FOLDER), "__init__.py"))
        assert _spec and _spec.loader
        _startup = sys.modules[_STARTUP] = importlib.util.module_from_spec(_spec)
        _spec.loader.exec_module(_startup)
        _startup.start()

    # Now the one that this file hides. If there is none, `site` expects the ImportError.
    _this = sys.modules.pop(__name__)  # Python 2 empties a module that nothing refers to
    __import__(__name__)
