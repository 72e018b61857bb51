"""Compiled kernels on disk. A cache that is missing, read-only or damaged costs time and nothing else."""

import contextlib
import functools
import hashlib
import logging
import os
import tempfile
from pathlib import Path

compilations = logging.getLogger("regionops.compile")
"""Gets one INFO record before each kernel that has to be compiled."""

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    if chosen := os.environ.get("REGIONOPS_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "regionops"


def load(name: str, key: str) -> bytes | None:
    try:
        stored = _path(name, key).read_bytes()
    except OSError:
        return None
    checksum, payload = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return payload if hashlib.sha256(payload).digest() == checksum else None


def save(name: str, key: str, payload: bytes) -> None:
    path = _path(name, key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Renaming is atomic, so processes that compile side by side never see half a file.
        with tempfile.TemporaryDirectory(dir=path.parent) as private:
            draft = Path(private, path.name)
            draft.write_bytes(hashlib.sha256(payload).digest() + payload)
            draft.replace(path)


def _path(name: str, key: str) -> Path:
    return folder() / _source_fingerprint() / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:24]}"


@functools.cache
def _source_fingerprint() -> str:
    """Kernels inline code from many files, so a change to any of them starts a new cache."""
    package = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for source in sorted([*package.glob("runtime/**/*.py"), *package.glob("ops/**/*.py")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]
