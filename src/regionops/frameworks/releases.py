"""Comparing a framework's version with the releases that are supported."""

import re

Release = tuple[int, ...]


def release_of(version: str) -> Release:
    """The leading numbers, so that a nightly build or a vendor's counts as the release that it leads up to."""
    return tuple(map(int, re.findall(r"\d+", re.split(r"[^\d.]", version)[0])))


def check_floor(framework: str, version: str, floor: str) -> None:
    if release_of(version) < release_of(floor):
        raise ImportError(f"regionops needs {framework} {floor} or later, and {version} is installed")
