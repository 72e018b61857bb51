"""Compiled kernels on disk. A cache that is missing, read-only or damaged costs time and nothing else."""

import contextlib
import functools
import hashlib
import marshal
import os
import pkgutil
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_SHARED_PACKAGES = ("regionops.runtime", "regionops.core", "regionops.ops.common")


def folder() -> Path:
    if chosen := os.environ.get("REGIONOPS_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "regionops"


def load(module: str, name: str, key: str) -> bytes | None:
    """What was saved for a kernel of this module and name, if its source has not changed since."""
    if (path := _path(module, name, key)) is None:
        return None
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, payload = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return payload if hashlib.sha256(payload).digest() == checksum else None


def save(module: str, name: str, key: str, payload: bytes) -> None:
    if (path := _path(module, name, key)) is None:
        return
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Renaming is atomic, so processes that compile side by side never see half a file.
        with tempfile.TemporaryDirectory(dir=path.parent) as private:
            draft = Path(private, path.name)
            draft.write_bytes(hashlib.sha256(payload).digest() + payload)
            draft.replace(path)


def _path(module: str, name: str, key: str) -> Path | None:
    digest = fingerprint(module)
    return None if digest is None else folder() / f"{digest}/{name}-{hashlib.sha256(key.encode()).hexdigest()[:24]}"


@functools.cache
def fingerprint(module: str) -> str | None:
    """Of all code that a kernel in this module can inline: the shared packages, its family, and those that it imports.

    It is `None` where the modules cannot be listed or read. Nothing then tells releases apart, so nothing is cached.
    """
    if (summaries := _summaries()) is None:
        return None
    digest, packages = hashlib.sha256(), [*_SHARED_PACKAGES]
    packages += [name for name in summaries if module.startswith(f"{name}.") and name not in packages]
    for package in packages:  # which grows as imports are found
        own_digest, imported = summaries[package]
        digest.update(own_digest)
        packages += [name for name in imported if name not in packages]
    return digest.hexdigest()[:16]


@functools.cache
def _summaries() -> dict[str, tuple[bytes, list[str]]] | None:
    """For each package, the hash of its code and the packages that it names, in source and bytecode alike.

    All are read at once. Read later, a family could have been edited since a part of it was imported.
    """
    ops: Any = find_spec("regionops.ops")
    families = [family.name for family in pkgutil.iter_modules(ops.submodule_search_locations, "regionops.ops.")]
    summaries = {}
    for package in dict.fromkeys([*_SHARED_PACKAGES, *families]):
        codes = [_code_of(spec.loader, spec.name) for spec in _modules_in(find_spec(package))]
        if not families or None in codes:
            return None
        code = b"".join(filter(None, codes))
        summaries[package] = hashlib.sha256(code).digest(), [name for name in families if name.encode() in code]
    return summaries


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
