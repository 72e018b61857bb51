"""A custom call as a StableHLO module, which is how a graph reaches a handler of XLA's foreign function interface."""

from collections.abc import Sequence

from tensorflow.compiler.mlir.stablehlo import stablehlo
from tensorflow.compiler.tf2xla.python import xla

from regionops.core.namespace import Array
from regionops.frameworks.tensorflow.invocation import empty_stack
from regionops.frameworks.tensorflow.namespace import static_spec_of
from regionops.runtime.spec import Spec

_CALL_MODULE_VERSION = 9
_TYPES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "float64": "f64",
    "int32": "i32",
    "uint32": "ui32",
    "int64": "i64",
}


def custom_call(target: str, attribute: str, operands: Sequence[Array], results: Sequence[Spec]) -> list[Array]:
    """The results' sizes may be tensors, if XLA can work them out while it compiles."""
    stacks = [*map(empty_stack, results)]
    text = _module(target, attribute, [*map(static_spec_of, operands)], [*map(static_spec_of, stacks)])
    outputs = xla.call_module(
        [*operands, *stacks],
        version=_CALL_MODULE_VERSION,
        module=stablehlo.serialize_portable_artifact_str(text, stablehlo.get_current_version()),
        Tout=[stack.dtype for stack in stacks],
        Sout=[stack.shape[1:] for stack in stacks],
        platforms=["CPU"],
        disabled_checks=[xla.call_module_disable_check_platform()],  # one module serves the GPU too
    )
    return list(outputs)


def _module(target: str, attribute: str, operands: Sequence[Spec], stacks: Sequence[Spec]) -> str:
    """`main(*operands, *stacks)`. Each result has the shape of one element of its stack."""
    results = [Spec(stack.shape[1:], stack.dtype) for stack in stacks]
    shapes = [Spec((len(result.shape),), "int32") for result in results]
    parameters = [f"%operand{i}: {_type(operand)}" for i, operand in enumerate(operands)]
    parameters += [f"%stack{i}: {_type(stack)}" for i, stack in enumerate(stacks)]
    arguments = [f"%operand{i}" for i in range(len(operands))] + [f"%shape{i}" for i in range(len(shapes))]
    names, types = ", ".join(f"%result{i}" for i in range(len(results))), ", ".join(map(_type, results))
    return f"""
        module attributes {{jax.uses_shape_polymorphism = true}} {{
          func.func public @main({", ".join(parameters)}) -> ({types}) {{
            {" ".join(_read_shape(i, stack) for i, stack in enumerate(stacks))}
            {names} = stablehlo.custom_call @{target}({", ".join(arguments)}) {{
              api_version = 4 : i32,
              backend_config = {{call = "{attribute}"}},
              indices_of_shape_operands = {_list(range(len(operands), len(arguments)), "i64")},
              operand_layouts = [{", ".join(map(_row_major, [*operands, *shapes]))}],
              result_layouts = [{", ".join(map(_row_major, results))}]
            }} : ({", ".join(map(_type, [*operands, *shapes]))}) -> ({types})
            return {names} : {types}
          }}
        }}
    """


def _read_shape(index: int, stack: Spec) -> str:
    """Operations that define `%shape{index}`, one size after another."""
    rank = len(stack.shape) - 1
    names = [f"%shape{index}_{length}" for length in range(rank)] + [f"%shape{index}"]
    text = f"{names[0]} = stablehlo.constant dense<> : tensor<0xi32>"
    for axis in range(rank):
        size = f"%size{index}_{axis}"
        text += f"""
            {size} = stablehlo.get_dimension_size %stack{index}, dim = {axis + 1} : ({_type(stack)}) -> tensor<i32>
            {size}_vector = stablehlo.reshape {size} : (tensor<i32>) -> tensor<1xi32>
            {names[axis + 1]} = stablehlo.concatenate {names[axis]}, {size}_vector, dim = 0
                : (tensor<{axis}xi32>, tensor<1xi32>) -> tensor<{axis + 1}xi32>"""
    return text


def _type(spec: Spec) -> str:
    return f"tensor<{''.join('?x' if size is None else f'{size}x' for size in spec.shape)}{_TYPES[spec.dtype]}>"


def _row_major(spec: Spec) -> str:
    return _list(range(len(spec.shape))[::-1], "index")


def _list(values: Sequence[int], dtype: str) -> str:
    return f"dense<{list(values)}> : tensor<{len(values)}x{dtype}>"
