"""Graphs to a context binary, through ExecuTorch's private binding to Qualcomm's compiler.

Import this only in a worker process that has the QNN libraries on its path.
"""

from functools import cache
from typing import Any

import executorch.backends.qualcomm.python.PyQnnManagerAdaptor as qnn
import numpy as np

from phi_qnn.export.graph import Graph, RowScales, Tensor

_PLAIN = {"int32": "INT_32", "uint32": "UINT_32", "float32": "FLOAT_32", "bool": "BOOL_8"}
_FIXED_POINT = {
    "uint8": "UFIXED_POINT_8",
    "uint16": "UFIXED_POINT_16",
    "int8": "SFIXED_POINT_8",
    "int32": "SFIXED_POINT_32",
}


def compile_graphs(graphs: dict[str, Graph], options: bytes) -> np.ndarray:
    """One context that holds every graph, with ExecuTorch's header in front."""
    wrapped = [_wrap_ops(graph) for graph in graphs.values()]
    manager = qnn.QnnManager(options)
    _check(manager.InitBackend())
    _check(manager.InitContext(list(graphs)))
    blob = manager.Compile(list(graphs), [[op.GetOpWrapper() for op in ops] for ops in wrapped])
    manager.DestroyContext()
    manager.Destroy()
    if not blob.size:
        raise RuntimeError("the compiler produced nothing")
    return blob.view(np.uint8)


def inspect(blob: bytes, options: bytes, methods: list[str]) -> tuple[dict[str, list[str]], int]:
    """Each graph's output names in the binary's own order, and the spill-fill buffer's size."""
    manager = qnn.QnnManager(options, blob)
    _check(manager.InitBackend())
    _check(manager.InitContextCache())
    names = {}
    for method in methods:
        _check(manager.AllocateTensor(method))
        names[method] = [tensor.GetName() for tensor in manager.GetGraphOutputs(method)]
    spill_fill = manager.GetSpillFillBufferSize()
    manager.Destroy()
    return names, spill_fill


def _check(status: Any) -> None:
    if status.value:
        raise RuntimeError(f"QNN reported {status}")


def _wrap_ops(graph: Graph) -> list[Any]:
    wrap_tensor = cache(_wrap_tensor)  # for this graph alone: a wrapper cannot serve two
    wrapped = []
    for index, op in enumerate(graph.ops):
        wrapper = qnn.PyQnnOpWrapper(f"op{index}", "qti.aisw", op.kind)
        wrapper.AddInputTensors([wrap_tensor(tensor) for tensor in op.inputs])
        wrapper.AddOutputTensors([wrap_tensor(op.output)])
        for key, value in op.params.items():
            dtype = _data_type(_PLAIN[value.dtype.name])
            if value.ndim:
                wrapper.AddTensorParam(key, dtype, value.ndim, list(value.shape), value, True)
            else:
                wrapper.AddScalarParam(key, dtype, {"data": value})
        wrapped.append(wrapper)
    return wrapped


def _wrap_tensor(tensor: Tensor) -> Any:
    kind, details = _quantization(tensor)
    return qnn.TensorWrapper(
        tensor.name,
        getattr(qnn.Qnn_TensorType_t, f"QNN_TENSOR_TYPE_{tensor.role}"),
        _data_type((_FIXED_POINT if tensor.encoding else _PLAIN)[tensor.dtype]),
        getattr(qnn.Qnn_QuantizationEncoding_t, f"QNN_QUANTIZATION_ENCODING_{kind}"),
        details,
        len(tensor.shape),
        list(tensor.shape),
        [],
        np.array([]) if tensor.data is None else tensor.data,
        False,  # no copy: the graph keeps the array alive
    )


def _quantization(tensor: Tensor) -> tuple[str, dict[str, Any]]:
    encoding = tensor.encoding
    if encoding is None:
        return "UNDEFINED", {}
    if not isinstance(encoding, RowScales):
        return "SCALE_OFFSET", {"scale": encoding.scale, "offset": -encoding.zero_point}
    rows = np.zeros(len(encoding.scale), [("scale", np.float32), ("offset", np.int32)])
    rows["scale"] = encoding.scale
    axis = len(tensor.shape) - 1
    if encoding.multipliers is None:
        kind = "BW_AXIS_SCALE_OFFSET" if encoding.bits == 4 else "AXIS_SCALE_OFFSET"
        return kind, {"axis": axis, "scale_offset": rows, "bitwidth": encoding.bits}
    storage = qnn.Qnn_BlockwiseExpansionBlockScaleStorageType_t
    return "BLOCKWISE_EXPANSION", {
        "axis": axis,
        "block_scale_offset": rows,
        "num_blocks_per_axis": encoding.multipliers.shape[1],
        "block_scale_bitwidth": 4,
        "block_storage_type": storage.QNN_BLOCKWISE_EXPANSION_BITWIDTH_SCALE_STORAGE_8,
        "block_scales": encoding.multipliers.flatten(),
    }


def _data_type(name: str) -> Any:
    return getattr(qnn.Qnn_DataType_t, f"QNN_DATATYPE_{name}")
