"""Writing a .pte around compiled shards, with ExecuTorch's schema and private serializer.

Importing ExecuTorch is slow and noisy, so only a worker process imports this module.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
from executorch.backends.qualcomm.serialization import qc_schema
from executorch.backends.qualcomm.serialization.qc_schema_serialize import option_to_flatbuffer
from executorch.exir import schema
from executorch.exir._serialize._cord import FileBackedData
from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.scalar_type import ScalarType

from phi_qnn.export import slots
from phi_qnn.export.shard_job import Argument, CompiledShard, Target

_SCALAR_TYPES = {"int32": ScalarType.INT, "uint16": ScalarType.UINT16, "uint8": ScalarType.BYTE}
_ALIGNMENT = 64


def backend_options(target: Target, spill_fill_bytes: int = 0) -> bytes:
    htp = qc_schema.QnnExecuTorchHtpBackendOptions(
        performance_mode=qc_schema.QnnExecuTorchHtpPerformanceMode.kHtpBurst,
        use_weight_sharing=target.share_weights,
        use_multi_contexts=target.share_spill_fill,
        max_sf_buf_size=spill_fill_bytes if target.share_spill_fill else 0,
    )
    return option_to_flatbuffer(
        qc_schema.QnnExecuTorchOptions(
            qc_schema._soc_info_table[qc_schema.QcomChipset[target.soc]],
            qc_schema.QnnExecuTorchBackendOptions(
                qc_schema.QnnExecuTorchBackendType.kHtpBackend, htp_options=htp
            ),
            log_level=qc_schema.QnnExecuTorchLogLevel.kLogLevelError,
            shared_buffer=target.share_buffers,
        )
    )


def write_program(
    path: Path,
    inputs: list[str],
    outputs: list[str],
    target: Target,
    shards: dict[Path, CompiledShard],
    metadata: dict[str, int | float],
    table_offset: int,
) -> None:
    """The blobs are streamed from their files."""
    compiled = list(shards.values())
    options = backend_options(target, max(shard.spill_fill_bytes for shard in compiled))
    plans = [
        _method(name, inputs, outputs, [shard.arguments[name] for shard in compiled], options)
        for name in compiled[0].arguments
    ]
    for name, value in metadata.items():
        number = schema.Int(value) if isinstance(value, int) else schema.Double(value)
        plans.append(_plan(name, [number], [], [0], [], [], 0))
    program = schema.Program(
        version=0,
        execution_plan=plans,
        # Buffer 0 is reserved.
        constant_buffer=[schema.Buffer(b""), schema.Buffer(np.int32(table_offset).tobytes())],
        backend_delegate_data=[
            schema.BackendDelegateInlineData(FileBackedData(str(blob))) for blob in shards
        ],
        segments=[],
        constant_segment=schema.SubsegmentOffsets(0, []),
    )
    with path.open("wb") as file:
        serialize_pte_binary(PTEFile(program), extract_delegate_segments=True).write_to_file(file)


def _method(
    name: str, inputs: list[str], outputs: list[str], calls: list[list[Argument]], options: bytes
) -> Any:
    arguments = {argument.slot: argument for call in calls for argument in call}
    index = {slot: position for position, slot in enumerate(arguments)}
    # The runner brings its own buffers for inputs and outputs, so they are not planned.
    unplanned = {*inputs, *outputs, slots.TABLE_OFFSET}
    tensors, arena = [], 0
    for slot, argument in arguments.items():
        place = None
        if slot not in unplanned:
            place = schema.AllocationDetails(1, arena, 0)
            size = math.prod(argument.shape) * np.dtype(argument.dtype).itemsize
            arena += -(-size // _ALIGNMENT) * _ALIGNMENT
        tensors.append(_tensor(argument, place))
    delegates = [
        schema.BackendDelegate(
            "QnnBackend",
            schema.BackendDelegateDataReference(schema.DataLocation.INLINE, shard),
            [CompileSpec("qnn_compile_spec", options)],
        )
        for shard in range(len(calls))
    ]
    instructions = [
        schema.Instruction(schema.DelegateCall(shard, [index[argument.slot] for argument in call]))
        for shard, call in enumerate(calls)
    ]
    first, last = [index[slot] for slot in inputs], [index[slot] for slot in outputs]
    return _plan(name, tensors, first, last, instructions, delegates, arena)


def _tensor(argument: Argument, place: Any) -> Any:
    return schema.Tensor(
        scalar_type=_SCALAR_TYPES[argument.dtype],
        storage_offset=0,
        sizes=list(argument.shape),
        dim_order=list(range(len(argument.shape))),
        requires_grad=False,
        layout=0,
        data_buffer_idx=int(argument.slot == slots.TABLE_OFFSET),
        allocation_info=place,
        shape_dynamism=schema.TensorShapeDynamism.STATIC,
    )


def _plan(
    name: str,
    values: list[Any],
    inputs: list[int],
    outputs: list[int],
    instructions: list[Any],
    delegates: list[Any],
    arena: int,
) -> Any:
    return schema.ExecutionPlan(
        name=name,
        container_meta_type=schema.ContainerMetadata("", ""),
        values=[schema.EValue(value) for value in values],
        inputs=inputs,
        outputs=outputs,
        chains=[schema.Chain(inputs, outputs, instructions, None)],
        operators=[],
        delegates=delegates,
        non_const_buffer_sizes=[0, arena] if arena else [0],
    )
