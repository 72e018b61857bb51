"""Comparing a framework's version with the releases that are supported."""

import re

Release = tuple[int, ...]


def release_of(version: str) -> Release:
    """The leading numbers, so that a nightly build or a vendor's counts as the release that it leads up to."""
    return tuple(map(int, re.findall(r"\d+", re.split(r"[^\d.]", version)[0])))


def lacking(framework: str, version: str, first: str, feature: str) -> str | None:
    """Why a feature that needs the release `first` cannot be used, if it cannot."""
    if release_of(version) >= release_of(first):
        return None
    return f"{feature} needs {framework} {first} or later, and {version} is installed"


def check_floor(framework: str, version: str, floor: str, feature: str = "regionops") -> None:
    if reason := lacking(framework, version, floor, feature):
        raise ImportError(reason)
