"""Checking sizes that a graph learns only as it runs."""

import re
from collections.abc import Iterable, Sequence

import tensorflow as tf

from regionops.frameworks.contract import Array
from regionops.frameworks.demands import Demand


def checked(operator: str, demands: Iterable[Demand], arrays: Sequence[Array]) -> Sequence[Array]:
    """The arrays, in a form that a graph cannot use unless the demands are met."""
    # In turn, so that the error is that of the first demand which fails.
    guards: list[Array] = []
    for demand in demands:
        if any(map(tf.is_tensor, demand.conditions)):
            with tf.control_dependencies(guards):
                guards = [_guard(operator, demand)]
    if not guards:
        return arrays
    with tf.control_dependencies(guards):
        return [*map(tf.identity, arrays)]


def _guard(operator: str, demand: Demand) -> Array:
    """XLA drops assertions, but refuses to compile a wrong shape. Its error quotes the operation's name."""
    holds, words = tf.reduce_all(tf.stack(demand.conditions)), f"{operator}: {demand.rule}"
    with tf.control_dependencies([tf.Assert(holds, [f"{words}, got", tf.cast(tf.stack(demand.shape), tf.int32)])]):
        return tf.ensure_shape(tf.zeros([tf.cast(holds, tf.int32)]), [1], name=re.sub(r"\W+", "_", words))
