"""Stand-ins with the original implementations' own names and signatures, one module for each original."""

from regionops.compat._install import install

__all__ = ["install"]
