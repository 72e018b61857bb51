"""Single ONNX operators in ONNX Runtime and OpenVINO, the fastest peers on the CPU."""

import importlib.util
import os
import sys
from typing import Any

import numpy as np

from benchmarks.measure import Call

# Neither may phone home.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino.tools"] = None


def peers(
    operator: str,
    inputs: dict[str, np.ndarray],
    threads: int,
    opset: int = 16,
    result: type = np.float32,
    **attributes: Any,
) -> dict[str, list[Call]]:
    """The operator in whichever of the two runtimes are installed."""
    if importlib.util.find_spec("onnx") is None:
        return {}
    from onnx import helper

    described = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in inputs.items()
    ]
    output = helper.make_tensor_value_info("output", helper.np_dtype_to_tensor_dtype(np.dtype(result)), None)
    graph = helper.make_graph(
        [helper.make_node(operator, inputs, ["output"], **attributes)], operator, described, [output]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9).SerializeToString()
    makers = {"ONNX Runtime": ("onnxruntime", _onnx_runtime), "OpenVINO": ("openvino", _openvino)}
    return {
        name: [make(model, inputs, threads)]
        for name, (module, make) in makers.items()
        if importlib.util.find_spec(module)
    }


def _onnx_runtime(model: bytes, inputs: dict[str, np.ndarray], threads: int) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Its idle threads would otherwise spin through the next contestant's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, inputs)[0]


def _openvino(model: bytes, inputs: dict[str, np.ndarray], threads: int) -> Call:
    import openvino

    core = openvino.Core()
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]
