"""From a Hugging Face config.json to an Architecture, or to a refusal that names the cause."""

import copy
import math
from typing import Any

import transformers

from phi_qnn.errors import PhiQnnError, explained
from phi_qnn.static_model import architecture as limits
from phi_qnn.static_model.architecture import Activation, Architecture, Rope

MODEL_TYPES = ("phi3", "phi", "llama", "mistral")
_TEXT_ONLY = "is a multimodal Phi. Use a text-only model, such as phi_4_mini or phi_3_5_mini"
_OLD_LAYOUT = (
    "is the old phi-msft layout. Use the model's current revision on Hugging Face, "
    "whose model_type is 'phi'"
)
_REFUSED_TYPES = {
    "phi-msft": _OLD_LAYOUT,
    "mixformer-sequential": _OLD_LAYOUT,
    "phi3small": "is Phi-3-small, which needs block-sparse attention. Use Phi-3 mini or medium",
    "phimoe": "is a mixture of experts (MoE). Use a dense model, such as phi_3_5_mini",
    "phi3_v": _TEXT_ONLY,
    "phi4mm": _TEXT_ONLY,
    "phi4_multimodal": _TEXT_ONLY,
}
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
# Only these reach transformers, so that nothing else in an untrusted file can act there.
_READ_KEYS = """
    vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads
    num_key_value_heads head_dim hidden_act rms_norm_eps layer_norm_eps qk_layernorm
    attention_bias mlp_bias tie_word_embeddings sliding_window max_position_embeddings
    original_max_position_embeddings rope_theta rope_scaling rope_parameters partial_rotary_factor
""".split()  # noqa: SIM905
_ROPE_KEYS = """
    type rope_type rope_theta partial_rotary_factor factor short_factor long_factor
    attention_factor original_max_position_embeddings
""".split()  # noqa: SIM905
_SIZE_LIMITS = {
    "vocab_size": limits.MAX_VOCAB_SIZE,
    "hidden_size": limits.MAX_HIDDEN_SIZE,
    "intermediate_size": limits.MAX_INTERMEDIATE_SIZE,
    "num_hidden_layers": limits.MAX_LAYERS,
    "num_attention_heads": limits.MAX_HEADS,
    "num_key_value_heads": limits.MAX_HEADS,
    "head_dim": limits.MAX_HEAD_SIZE,
}
# Keys that change the arithmetic somewhere, with the value at which they do nothing.
_NEUTRAL = {
    "is_causal": True,
    "rope_interleaved": False,
    "per_layer_config": {},
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "clip_qkv": None,
    "configuration_files": None,
}


def transformers_config(raw: dict[str, Any]) -> Any:
    """transformers' reading of the file: its defaults, and its handling of older spellings."""
    values = {key: copy.deepcopy(raw[key]) for key in _READ_KEYS if key in raw}
    no_ids = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    return transformers.CONFIG_MAPPING[raw["model_type"]](**values, **no_ids)


def read_architecture(raw: dict[str, Any]) -> Architecture:
    _check_kind(raw)
    _check_sizes(raw)
    # transformers reports a malformed value under any of several exception types.
    with explained("config.json is not usable", "Correct or restore that file.", Exception):
        _check_yarn(raw.get("rope_scaling") or raw.get("rope_parameters") or {})
        return _architecture(raw, transformers_config(raw))


def _check_kind(raw: dict[str, Any]) -> None:
    kind = str(raw.get("model_type"))
    if kind in _REFUSED_TYPES:
        raise PhiQnnError(f"Unsupported architecture: {kind!r} {_REFUSED_TYPES[kind]}.")
    if kind not in MODEL_TYPES:
        raise PhiQnnError(
            f"Unknown architecture: model_type is {kind!r}. "
            f"Use a checkpoint of one of the supported types: {', '.join(MODEL_TYPES)}."
        )
    for key in ("quantization_config", "quantization"):
        if raw.get(key):
            raise PhiQnnError(
                f"This checkpoint is already quantized (config.json has {key}). "
                "Use the original bf16, fp16 or fp32 model."
            )


def _check_sizes(raw: dict[str, Any]) -> None:
    for key, limit in _SIZE_LIMITS.items():
        size = raw.get(key)
        if size is not None and not (isinstance(size, int) and 1 <= size <= limit):
            raise PhiQnnError(
                f"config.json sets {key} to {size!r:.80}, which is not a whole number from 1 to "
                f"{limit:,}. Correct or restore that file."
            )


def _check_yarn(rope: dict[str, Any]) -> None:
    """Phi-3's config would take real YaRN for a LongRoPE that has lost its factors."""
    if rope.get("rope_type", rope.get("type")) == "yarn" and "long_factor" not in rope:
        raise _not_implemented("rope_type", "yarn")


def _not_implemented(key: str, value: object) -> PhiQnnError:
    return PhiQnnError(
        f"config.json sets {key} to {str(value)[:80]}, which changes the model's arithmetic and "
        "is not implemented. Use a checkpoint without that setting."
    )


def _architecture(raw: dict[str, Any], config: Any) -> Architecture:
    for key, neutral in _NEUTRAL.items():
        if raw.get(key) not in (None, neutral):
            raise _not_implemented(key, raw[key])
    if config.hidden_act not in _ACTIVATIONS:
        raise _not_implemented("hidden_act", config.hidden_act)
    kind = raw["model_type"]
    window = config.sliding_window if kind in ("phi3", "mistral") else None
    if set(raw.get("layer_types") or ()) - {"sliding_attention" if window else "full_attention"}:
        raise _not_implemented("layer_types", raw["layer_types"])
    phi = kind == "phi"
    head_size = getattr(config, "head_dim", None)
    head_size = head_size or config.hidden_size // config.num_attention_heads
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        max_positions=config.max_position_embeddings,
        rope=_rope(config, int(head_size), may_be_partial=kind in ("phi", "phi3")),
        norm_eps=config.layer_norm_eps if phi else config.rms_norm_eps,
        activation=_ACTIVATIONS[config.hidden_act],
        gated_mlp=not phi,
        parallel_block=phi,
        layer_norm=phi,
        qk_norm=phi and config.qk_layernorm,
        attention_bias=phi or (kind == "llama" and config.attention_bias),
        mlp_bias=phi or (kind == "llama" and config.mlp_bias),
        head_bias=phi,
        tied_head=config.tie_word_embeddings,
        sliding_window=window,
    )


def _rope(config: Any, head_size: int, may_be_partial: bool) -> Rope:
    values = config.rope_parameters
    kind = values["rope_type"]
    # Phi-3's config has renamed su and yarn by now. In other layouts yarn is another method.
    if kind not in ("default", "linear", "longrope"):
        raise _not_implemented("rope_type", kind)
    for key in values.keys() - set(_ROPE_KEYS):
        raise _not_implemented(key, values[key])
    share = float(values.get("partial_rotary_factor", 1.0))
    if share != 1 and not may_be_partial:
        raise _not_implemented("partial_rotary_factor (in a Llama or Mistral layout)", share)
    size = int(head_size * share)
    if size % 2 or not 0 < size <= head_size:
        raise _not_implemented(f"partial_rotary_factor (for heads of {head_size})", share)
    plain = Rope(theta=values["rope_theta"], size=size)
    if kind == "default":
        return plain
    scaling: dict[str, Any]
    if kind == "linear":
        scaling = {"short_factor": [values["factor"]] * (plain.size // 2)}
    else:
        length = getattr(config, "original_max_position_embeddings", None)
        length = length or values["original_max_position_embeddings"]
        stretch = max(values.get("factor") or config.max_position_embeddings / length, 1)
        stated = values.get("attention_factor")
        derived = math.sqrt(1 + math.log(stretch) / math.log(length))
        scaling = {
            "short_factor": list(values["short_factor"]),
            "long_factor": list(values["long_factor"]),
            "original_length": length,
            "attention_factor": derived if stated is None else stated,
        }
    return Rope(theta=plain.theta, size=plain.size, **scaling)
