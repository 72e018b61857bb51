"""Checking sizes that a graph learns only as it runs."""

import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from regionops.core.check import Check
from regionops.core.namespace import Array
from regionops.core.sizes import UnknownSize, value_of
from regionops.frameworks.tensorflow.namespace import NAMESPACE
from regionops.runtime.spec import Spec


class GraphCheck(Check):
    """Its assertions run in turn, so that the error is that of the first rule which fails."""

    def __init__(self, operator: str) -> None:
        super().__init__(operator)
        self._last: list[Array] = []

    def shape_of(self, array: Spec | Array) -> Sequence[Any]:
        return array.shape if isinstance(array, Spec) else NAMESPACE.shape(array)

    def defer(self, holds: UnknownSize, rule: str, got: Any, wanted: Sequence[Any]) -> None:
        condition, words = holds.compute(), f"{self.operator}: {rule}"
        message = [f"{words}, here", _as_tensor(wanted), "but got"] if wanted else [f"{words}, got"]
        with tf.control_dependencies(self._last):
            assertion = tf.Assert(condition, [*message, _as_tensor(got)], summarize=-1)
        # XLA drops assertions, but refuses to compile a wrong shape. Its error quotes the operation's name.
        with tf.control_dependencies([assertion]):
            one_if_true = tf.zeros([tf.cast(condition, tf.int32)])
            self._last = [tf.ensure_shape(one_if_true, [1], name=re.sub(r"\W+", "_", words, flags=re.ASCII))]

    def guard(self, array: Array) -> Array:
        if not self._last:
            return array
        with tf.control_dependencies(self._last):
            return tf.identity(array)


def _as_tensor(sizes: Any) -> Array:
    """In int32, since `tf.Assert` wraps a branch around any other type."""
    values = [*map(value_of, sizes if isinstance(sizes, Sequence) else [sizes])]
    return tf.stack([tf.cast(value, tf.int32) for value in values])
