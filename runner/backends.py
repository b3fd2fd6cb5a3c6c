"""Opening a bundle or a checkpoint on a back end."""

import os
from typing import Any

from phi_qnn.configs.shape import Lookahead, Shape
from phi_qnn.errors import PhiQnnError
from phi_qnn.export.bundle import Bundle
from phi_qnn.quantize.part import QuantizedPart
from phi_qnn.quantize.simulator import SimulatedOps
from phi_qnn.runner.emulator import EmulatorBackend
from phi_qnn.runner.host import HostModel
from phi_qnn.runner.model import Model
from phi_qnn.runner.session import Backend
from phi_qnn.runner.torch_backend import TorchBackend
from phi_qnn.static_model.checkpoint import Checkpoint
from phi_qnn.static_model.float_ops import FloatOps
from phi_qnn.static_model.rope import rope_tables
from phi_qnn.static_model.tokenizer import Tokenizer

# The simulator's result does not depend on the chunk length, and this one is fast.
_SIMULATOR_ROWS = 128


def load(
    path: str | os.PathLike[str],
    on: str = "simulator",
    *,
    model_mode: str | None = None,
    prefill_ar_len: int | None = None,
    max_seq_len: int | None = None,
    lookahead: Lookahead | None = None,
    serial: str | None = None,
    host: str | None = None,
    build_folder: str | os.PathLike[str] | None = None,
) -> Model:
    """Open a bundle on "simulator", "emulator" or "device", or a checkpoint on "float".

    The shape is for "float", which also takes a bundle and then runs its original. `serial`,
    `host` and `build_folder` are for "device".
    """
    on = on.strip().lower()
    bundle = Bundle.open(path) if on != "float" or Bundle.is_the_model(path) else None
    shape = (bundle.manifest.shape if bundle else Shape()).changed(
        model_mode=model_mode,
        prefill_ar_len=prefill_ar_len,
        max_seq_len=max_seq_len,
        lookahead=lookahead,
    )
    if bundle is None:
        return open_checkpoint(path, shape)
    if on == "float":
        return open_checkpoint(bundle.manifest.source.name, shape, bundle.manifest.source.revision)
    if shape != bundle.manifest.shape:
        raise PhiQnnError(
            "A bundle's shape is fixed. Change it with `phi-qnn export BUNDLE -o FOLDER`."
        )
    return open_bundle(bundle, on, serial=serial, host=host, build_folder=build_folder)


def open_bundle(bundle: Bundle, on: str, **device_options: Any) -> Model:
    architecture, shape = bundle.manifest.architecture, bundle.manifest.shape
    backend: Backend
    if on == "device":
        from phi_qnn.runner.device.model import DeviceModel

        return DeviceModel(bundle, **device_options)
    if on == "simulator":
        rope = SimulatedOps(QuantizedPart(rope_tables(architecture, shape)))
        rows = min(_SIMULATOR_ROWS, shape.max_seq_len)
        backend = TorchBackend(
            architecture, shape, lambda part: SimulatedOps(bundle.part(part)), rope, rows
        )
    elif on == "emulator":
        backend = EmulatorBackend(bundle)
    else:
        raise PhiQnnError(f"Unknown back end {on!r}. Choose float, simulator, emulator or device.")
    return HostModel(architecture, shape, Tokenizer(bundle.tokenizer_folder()), backend)


def open_checkpoint(
    model: str | os.PathLike[str], shape: Shape, revision: str | None = None
) -> HostModel:
    """The static decoder in float32, all of it in memory."""
    checkpoint = Checkpoint.open(model, revision)
    architecture = checkpoint.architecture
    rope = FloatOps(rope_tables(architecture, shape))
    backend = TorchBackend(
        architecture,
        shape,
        lambda part: FloatOps(checkpoint.weights(part)),
        rope,
        shape.prompt_rows,
    )
    return HostModel(architecture, shape, Tokenizer(checkpoint.folder), backend)
