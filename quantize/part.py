"""One quantized part of the model, as a safetensors file.

A matrix NAME is `NAME.codes` (int8, rows by columns) times `NAME.scale` (one for each row). Under
block scales the codes already include `NAME.multipliers`, as they do inside the NPU. Compile
workers read these files too, so this module does without torch.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from phi_qnn.errors import explained
from phi_qnn.quantize.encoding import FIXED, Encoding


def part_file(part: str) -> str:
    return f"weights/{part}.safetensors"


@dataclass
class QuantizedPart:
    tensors: dict[str, Any] = field(default_factory=dict)
    weight_bits: dict[str, int] = field(default_factory=dict)
    encodings: dict[str, Encoding] = field(default_factory=lambda: dict(FIXED))

    @classmethod
    def read(cls, path: Path, framework: str | None = "pt") -> "QuantizedPart":
        """Tensors for "pt" are mapped, not copied. None leaves the tensors out."""
        remedy = "Export the model again."
        with (
            explained(f"{path} is damaged", remedy, Exception),
            safe_open(path, framework or "np") as file,
        ):
            table = json.loads(file.metadata()["phi_qnn"])
            return cls(
                {name: file.get_tensor(name) for name in (file.keys() if framework else ())},
                table["weight_bits"],
                {site: Encoding(*values) for site, values in table["encodings"].items()},
            )

    def write(self, path: Path) -> None:
        table = {"weight_bits": self.weight_bits, "encodings": self.encodings}
        write_tensors(path, self.tensors, {"phi_qnn": json.dumps(table, sort_keys=True)})


def write_tensors(path: Path, tensors: dict[str, Any], metadata: dict[str, str]) -> None:
    """The file appears whole or not at all."""
    from safetensors.torch import save_file

    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    try:
        save_file({name: t.contiguous() for name, t in tensors.items()}, partial, metadata)
    except SafetensorError as error:
        raise OSError(error) from error
    partial.replace(path)
