"""Take a Hugging Face Phi model to a Snapdragon phone's NPU.

Names are imported on first use, so importing the package is quick and does nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from phi_qnn.compare.ladder import compare_bundle as compare_bundle
    from phi_qnn.configs.shape import Lookahead as Lookahead
    from phi_qnn.errors import PhiQnnError as PhiQnnError
    from phi_qnn.export.bundle import Bundle as Bundle
    from phi_qnn.exporting import export_model as export_model
    from phi_qnn.exporting import plan as plan
    from phi_qnn.exporting import quantize_model as quantize_model
    from phi_qnn.runner.backends import load as load
    from phi_qnn.runner.model import Generation as Generation
    from phi_qnn.runner.model import Model as Model

_MODULES = {
    "Bundle": "export.bundle",
    "Generation": "runner.model",
    "Lookahead": "configs.shape",
    "Model": "runner.model",
    "PhiQnnError": "errors",
    "compare_bundle": "compare.ladder",
    "export_model": "exporting",
    "load": "runner.backends",
    "plan": "exporting",
    "quantize_model": "exporting",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
