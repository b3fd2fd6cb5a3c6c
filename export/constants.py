"""A quantized part's weights in the NPU's layouts, made once for all graphs of a shard."""

import numpy as np

from phi_qnn.export.graph import RowScales, Tensor, constant, encoded_constant
from phi_qnn.quantize.encoding import SUM_UNIT, Encoding
from phi_qnn.quantize.part import QuantizedPart
from phi_qnn.static_model.architecture import EMBEDDING

_TRANSPOSE_TILE = 64


class Constants:
    """Takes each matrix out of the part as it converts it, so that only one copy is held."""

    def __init__(self, name: str, part: QuantizedPart) -> None:
        self.name = name
        self.part = part
        self._made: dict[str, list[list[Tensor]]] = {}

    def filters(self, name: str, rows: int, input_scale: float) -> list[list[Tensor]]:
        """The weight, and the bias if any, of a 1x1 convolution for each run of `rows` rows."""
        if name not in self._made:
            codes = self.part.tensors.pop(f"{name}.codes")
            self._made[name] = [
                self._filter(name, codes, slice(start, start + rows), input_scale)
                for start in range(0, len(codes), rows)
            ]
        return self._made[name]

    def embedding(self) -> list[Tensor]:
        """The table, with values from -1 to 1 in units of each row's scale, and those scales."""
        if EMBEDDING not in self._made:
            bits = self.part.weight_bits[EMBEDDING]
            codes = self.part.tensors.pop(f"{EMBEDDING}.codes").view(f"uint{bits}")
            middle = 2 ** (bits - 1)
            codes ^= middle
            unit = self.part.encodings["row_scales"].scale
            scales = self.part.tensors[f"{EMBEDDING}.scale"][:, None] * middle
            self._made[EMBEDDING] = [
                [
                    constant("embedding.table", codes, Encoding(1 / middle, middle, bits)),
                    encoded_constant("embedding.scales", scales, Encoding(unit * middle, 0)),
                ]
            ]
        return self._made[EMBEDDING][0]

    def norm(self, site: str, width: int) -> list[Tensor]:
        """The gain and the bias, which are 1 and 0 once folded away."""
        vectors = {
            kind: self.part.tensors.get(f"{site}.{kind}", np.full(width, neutral))
            for kind, neutral in (("weight", 1.0), ("bias", 0.0))
        }
        return [
            encoded_constant(f"{self.name}.{site}.{kind}", v, Encoding.symmetric(abs(v).max()))
            for kind, v in vectors.items()
        ]

    def _filter(
        self, name: str, codes: np.ndarray, rows: slice, input_scale: float
    ) -> list[Tensor]:
        label, tensors = f"{self.name}.{name}.{rows.start}", self.part.tensors
        codes = codes[rows]
        if (multipliers := tensors.get(f"{name}.multipliers")) is not None:
            multipliers = multipliers[rows]
            grouped = codes.reshape(*multipliers.shape, -1)
            codes = (grouped // multipliers.view(np.int8)[..., None]).reshape(codes.shape)
        # A tile at a time is many times as fast as numpy's own transposing copy.
        tiles = np.split(codes, range(_TRANSPOSE_TILE, len(codes), _TRANSPOSE_TILE))
        weight = np.concatenate([tile.T.copy() for tile in tiles], 1)[None, None]
        scales = RowScales(self.part.weight_bits[name], tensors[f"{name}.scale"][rows], multipliers)
        made = [constant(f"{label}.weight", weight, scales)]
        if (bias := tensors.get(f"{name}.bias")) is not None:
            # The NPU adds a bias to the integer sums as it is, whatever scale it is declared with.
            units = scales.scale * np.float32(input_scale)
            steps = np.rint(bias[rows] / units / SUM_UNIT).astype(np.int32) * SUM_UNIT
            made.append(constant(f"{label}.bias", steps, RowScales(32, units)))
        return made
