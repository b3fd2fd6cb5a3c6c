"""The tensors that a program's methods take and give, in the stock runner's order."""

from phi_qnn.static_model.architecture import Architecture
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


def method_inputs(architecture: Architecture) -> list[str]:
    return [TOKENS, MASK, POSITIONS, *_cache_slots(architecture, new=False)]


def method_outputs(architecture: Architecture) -> list[str]:
    return [LOGITS, *_cache_slots(architecture, new=True)]


def _cache_slots(architecture: Architecture, new: bool) -> list[str]:
    return [cache_slot(kind, part, new) for kind in (KEYS, VALUES) for part in architecture.blocks]
