"""Compiled kernels on disk. A cache that is missing, read-only or damaged costs time and nothing else."""

import contextlib
import functools
import hashlib
import itertools
import logging
import marshal
import os
import pkgutil
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

compilations = logging.getLogger("regionops.compile")
"""Gets one INFO record before each kernel that has to be compiled."""

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_KERNEL_PACKAGES = ("regionops.runtime", "regionops.ops")


def folder() -> Path:
    if chosen := os.environ.get("REGIONOPS_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "regionops"


def load(name: str, key: str) -> bytes | None:
    if _fingerprint() is None:
        return None
    try:
        stored = _path(name, key).read_bytes()
    except OSError:
        return None
    checksum, payload = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return payload if hashlib.sha256(payload).digest() == checksum else None


def save(name: str, key: str, payload: bytes) -> None:
    if _fingerprint() is None:
        return
    path = _path(name, key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Renaming is atomic, so processes that compile side by side never see half a file.
        with tempfile.TemporaryDirectory(dir=path.parent) as private:
            draft = Path(private, path.name)
            draft.write_bytes(hashlib.sha256(payload).digest() + payload)
            draft.replace(path)


def _path(name: str, key: str) -> Path:
    return folder() / f"{_fingerprint()}/{name}-{hashlib.sha256(key.encode()).hexdigest()[:24]}"


@functools.cache
def _fingerprint() -> str | None:
    """Kernels inline code from many modules, so a change to any of them starts a new cache.

    It is `None` where the modules cannot be listed or read. Nothing then tells releases apart, so nothing is cached.
    """
    digest, names = hashlib.sha256(), []
    for spec in itertools.chain(*(_modules_in(find_spec(package)) for package in _KERNEL_PACKAGES)):
        code = _code_of(spec.loader, spec.name)
        if code is None:
            return None
        digest.update(code)
        names.append(spec.name)
    return digest.hexdigest()[:16] if __name__ in names else None


def _modules_in(spec: Any) -> Iterator[Any]:
    """The specs of a package and all its modules, in a folder, an archive or a frozen program. None is imported."""
    yield spec
    for module in pkgutil.iter_modules(spec.submodule_search_locations or [], f"{spec.name}."):
        yield from _modules_in(module.module_finder.find_spec(module.name, None))


def _code_of(loader: Any, name: str) -> bytes | None:
    """A module's source, or else its bytecode."""
    if not hasattr(loader, "get_source"):
        return None
    source: str | None = loader.get_source(name)
    if source is not None:
        return source.encode()
    code = loader.get_code(name)
    return None if code is None else marshal.dumps(code, 2)  # later formats depend on reference counts
