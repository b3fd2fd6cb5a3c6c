"""The tensors that a program's methods take and give, in the stock runner's order."""

from phi_qnn.static_model.architecture import EMBEDDING, HEAD, Architecture
from phi_qnn.static_model.decoder import KEYS, VALUES

TOKENS = "tokens"
MASK = "mask"
POSITIONS = "positions"
LOGITS = "logits"
# Not the runner's: a constant of the program that chooses between LongRoPE's two tables.
TABLE_OFFSET = "table_offset"
MASK_VISIBLE = 65535


def cache_slot(kind: str, block: str, new: bool = False) -> str:
    return f"{'new_' if new else ''}{kind}_{block.replace('.', '_')}"


def hidden_slot(part: str) -> str:
    """The residual stream after a part, where it passes from one shard to the next."""
    return f"hidden_{part.replace('.', '_')}"


def part_before(architecture: Architecture, parts: list[str]) -> str:
    return architecture.parts[architecture.parts.index(parts[0]) - 1]


def method_inputs(architecture: Architecture, parts: list[str]) -> list[str]:
    """For a program that holds these parts. A phone's holds them all."""
    first = TOKENS if EMBEDDING in parts else hidden_slot(part_before(architecture, parts))
    caches = _cache_slots(parts, new=False)
    return [first, MASK, POSITIONS, *caches] if caches else [first]


def method_outputs(parts: list[str]) -> list[str]:
    return [LOGITS if HEAD in parts else hidden_slot(parts[-1]), *_cache_slots(parts, new=True)]


def _cache_slots(parts: list[str], new: bool) -> list[str]:
    blocks = [part for part in parts if part not in (EMBEDDING, HEAD)]
    return [cache_slot(kind, block, new) for kind in (KEYS, VALUES) for block in blocks]
