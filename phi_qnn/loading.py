"""`load`: a bundle or a checkpoint, ready to score and to generate."""

import os

from phi_qnn.configs.shape import Lookahead, Shape
from phi_qnn.errors import PhiQnnError
from phi_qnn.export.bundle import Bundle
from phi_qnn.runner.backends import open_bundle, open_checkpoint
from phi_qnn.runner.model import Model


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
