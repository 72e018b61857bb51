"""Under `tf.vectorized_map` and `GradientTape.jacobian`, the kernels run in a loop, once for each element.

TensorFlow would look inside their function instead, and fail at its first `Case` with several outputs. It has no
public way to be told so, hence the entry in its table of converters.
"""

from typing import Any

import tensorflow as tf
from tensorflow.python.ops.parallel_for import pfor

_ATTRIBUTE = "_regionops_vectorize_with_loop"
_convert_other_call = pfor._pfor_converter_registry["PartitionedCall"]


def vectorize_with_loop(call: tf.Operation) -> None:
    call._set_attr(_ATTRIBUTE, tf.compat.v1.AttrValue(b=True))


def _convert_call(pfor_input: Any) -> Any:
    if _ATTRIBUTE in pfor_input.op.node_def.attr:
        return pfor._fallback_converter(pfor_input, warn=False)
    return _convert_other_call(pfor_input)


pfor._pfor_converter_registry["PartitionedCall"] = _convert_call
