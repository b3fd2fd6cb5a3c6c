"""What an export will need and give, worked out from the config alone."""

from phi_qnn.configs.files import Record
from phi_qnn.configs.shape import MEASURED_LOOKAHEAD, lookahead_within
from phi_qnn.errors import PhiQnnError
from phi_qnn.export.manifest import program_names
from phi_qnn.export.shards import ShardPlanner, cache_bytes
from phi_qnn.static_model.architecture import EMBEDDING

# The published 22.7 tokens/s of Phi-4-mini on SM8750, at 2.5 GB a token, is this share of the peak.
_BANDWIDTH_SHARE = 57 / 84.8
_PARENT_BYTES = 900 * 2**20


class PlannedShard(Record):
    parts: list[str]
    bytes: int


class Plan(Record):
    soc: str
    recipe: str
    shards: list[PlannedShard]
    file_bytes: int
    programs: list[str]
    """Each is a file of that size."""
    cache_bytes: int
    host_memory_bytes: int
    """With one compile job."""
    bytes_per_pass: int
    """Weights and cache that one decode call reads."""
    tokens_per_pass: float
    ceiling_tokens_per_second: float | None
    """A projection: the chip's peak memory bandwidth over the bytes a token."""
    projected_tokens_per_second: float | None
    broken_limits: list[str]


def make_plan(planner: ShardPlanner, num_sharding: int | None) -> Plan:
    architecture, recipe, shape = planner.architecture, planner.recipe, planner.shape
    recipe.check_soc(planner.soc)
    recipe.check_tensors(architecture.projections())
    if num_sharding is not None and not 1 <= num_sharding <= architecture.layers:
        raise PhiQnnError(
            f"A model of {architecture.layers} layers cannot have {num_sharding} shards. "
            f"Use a --num-sharding from 1 to {architecture.layers}, or leave it out."
        )
    shards = planner.deal(num_sharding)
    cache = cache_bytes(architecture, recipe, shape.max_seq_len)
    read = cache + sum(planner.weight_bytes(p) for p in architecture.parts if p != EMBEDDING)
    tokens = MEASURED_LOOKAHEAD[lookahead_within(shape.decode_rows)] if shape.lookahead else 1.0
    bandwidth = planner.soc.memory_gb_per_second
    ceiling = bandwidth * 1e9 / read * tokens if bandwidth else None
    memory = max(planner.quantize_memory(), *map(planner.compile_memory, shards))
    return Plan(
        soc=planner.soc.name,
        recipe=recipe.name,
        shards=[PlannedShard(parts=parts, bytes=planner.context_bytes(parts)) for parts in shards],
        file_bytes=planner.context_bytes(architecture.parts),
        programs=list(program_names(architecture, shape)),
        cache_bytes=cache,
        host_memory_bytes=_PARENT_BYTES + memory,
        bytes_per_pass=read,
        tokens_per_pass=tokens,
        ceiling_tokens_per_second=ceiling,
        projected_tokens_per_second=ceiling and ceiling * _BANDWIDTH_SHARE,
        broken_limits=planner.broken_limits(shards),
    )
