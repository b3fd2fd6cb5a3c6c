"""Prints what a .pte declares, as JSON, with ExecuTorch's and Qualcomm's own readers.

A process of its own, since Qualcomm's libraries must be on its library path from the start.
"""

import json
import sys
from pathlib import Path

import executorch.backends.qualcomm.python.PyQnnManagerAdaptor as qnn
from executorch.backends.qualcomm.serialization.qc_schema_serialize import flatbuffer_to_option
from executorch.exir._serialize._program import deserialize_pte_binary


def describe_tensor(tensor):
    return {
        "shape": tensor.sizes,
        "dtype": tensor.scalar_type.name,
        "constant": tensor.data_buffer_idx > 0,
        "planned": tensor.allocation_info is not None,
    }


def describe_argument(wrapper):
    pairs = wrapper.GetEncodings().data.tolist()
    return {
        "name": wrapper.GetName(),
        "shape": wrapper.GetDims().tolist(),
        "encoding": [pairs[0][0], -pairs[0][1]] if pairs else None,
    }


def describe_call(program, plan, call):
    delegate = plan.delegates[call.delegate_index]
    blob = program.backend_delegate_data[delegate.processed.index].data
    [spec] = delegate.compile_specs
    manager = qnn.QnnManager(spec.value, blob)
    manager.InitBackend()
    manager.InitContextCache()
    manager.AllocateTensor(plan.name)
    inputs = sorted(manager.GetGraphInputs(plan.name), key=lambda t: int(t.GetName().split("_")[1]))
    outputs = manager.GetGraphOutputs(plan.name)
    options = flatbuffer_to_option(spec.value)
    described = {
        "backend": delegate.id,
        "magic": int.from_bytes(blob[:4], "little"),
        "signature": blob[4:12].hex(),
        "soc": options.soc_info.soc_model.name,
        "shared_buffer": options.shared_buffer,
        "inputs": [describe_argument(t) | {"value": v} for t, v in zip(inputs, call.args)],
        "outputs": [
            describe_argument(t) | {"value": v}
            for t, v in zip(outputs, call.args[len(inputs) :], strict=True)
        ],
    }
    manager.Destroy()
    return described


def describe_method(program, plan):
    values = [value.val for value in plan.values]
    if not plan.inputs:
        [number] = vars(values[plan.outputs[0]]).values()
        return number
    return {
        "inputs": plan.inputs,
        "outputs": plan.outputs,
        "values": [describe_tensor(value) for value in values],
        "calls": [describe_call(program, plan, i.instr_args) for i in plan.chains[0].instructions],
    }


if __name__ == "__main__":
    program = deserialize_pte_binary(Path(sys.argv[1]).read_bytes()).program
    methods = {plan.name: describe_method(program, plan) for plan in program.execution_plan}
    Path(sys.argv[2]).write_text(json.dumps(methods))
