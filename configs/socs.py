"""The chips that a model can be compiled for."""

from phi_qnn.configs.files import DATA, Record, read_mapping
from phi_qnn.errors import PhiQnnError

DEFAULT_SOC = "SM8750"


class Soc(Record):
    name: str
    htp: int
    memory_gb_per_second: float | None = None

    @property
    def has_block_scales(self) -> bool:
        return self.htp >= 69

    @property
    def has_16_bit_cache(self) -> bool:
        return self.htp >= 73

    @property
    def shares_weights(self) -> bool:
        return self.htp >= 73


def all_socs() -> dict[str, Soc]:
    return {name: Soc(name=name, **row) for name, row in read_mapping(DATA / "socs.yaml").items()}


def load_soc(name: str) -> Soc:
    socs = all_socs()
    if soc := socs.get(name.strip().upper()):
        return soc
    raise PhiQnnError(f"Unknown chip {name!r}. Choose one of {', '.join(sorted(socs))}.")
