"""How a tensor's real values map to the NPU's unsigned integers."""

from typing import NamedTuple


class Encoding(NamedTuple):
    """value = (code - zero_point) * scale"""

    scale: float
    zero_point: int
    bits: int = 16

    @classmethod
    def symmetric(cls, limit: float, bits: int = 16) -> "Encoding":
        middle = 2 ** (bits - 1)
        return cls(max(limit, 1e-6) / (middle - 1), middle, bits)

    @property
    def steps(self) -> tuple[int, int]:
        """The lowest and the highest code, less the zero point."""
        return -self.zero_point, 2**self.bits - 1 - self.zero_point

    @property
    def lowest(self) -> float:
        return -self.zero_point * self.scale


# A convolution drops the low byte of its integer sums and of its bias, so both count in these.
SUM_UNIT = 256

# The NPU fixes the encoding of a softmax's or a sigmoid's result.
UNIT = Encoding(2**-16, 0)
# Holds 1 exactly, and LongRoPE's attention factor.
ROTARY = Encoding(2**-14, 2**15)
FIXED = {"shares": UNIT, "sigmoid": UNIT, "cos": ROTARY, "sin": ROTARY}
