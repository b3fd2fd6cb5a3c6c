"""The reference: transformers' own modules, with one part's weights in memory at a time."""

import copy
from collections.abc import Callable

import torch
import transformers
from torch import Tensor, nn

from phi_qnn.static_model.architecture import EMBEDDING, HEAD
from phi_qnn.static_model.checkpoint import Checkpoint, Weights
from phi_qnn.static_model.hf_config import transformers_config


class Original:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        config = transformers_config(checkpoint.config)
        with torch.device("meta"):
            self._empty = transformers.AutoModelForCausalLM.from_config(
                config, trust_remote_code=False, dtype=torch.float32
            ).eval()
        self._norm = "final_layernorm" if checkpoint.architecture.layer_norm else "norm"

    def load(self, part: str, already_read: Weights) -> Callable[[Tensor], Tensor]:
        """A part as a function, with the shapes of `run_part`.

        The embedding and the head are too large to hold twice, so they take their matrix from
        `already_read`, the static decoder's weights for the same part.
        """
        if part == EMBEDDING:
            embed = self._filled("model.embed_tokens", weight=already_read[f"{part}.weight"])
            return lambda tokens: embed(tokens)[:, None]
        if part == HEAD:
            head = self._filled("lm_head", weight=already_read[f"{part}.weight"])
            return nn.Sequential(self._filled(f"model.{self._norm}"), head)
        # A model of this one layer, so that the mask and the RoPE tables are transformers' too.
        empty = self._empty.model
        model = copy.deepcopy(
            empty, {id(empty.layers): nn.ModuleList(), id(empty.config): empty.config}
        )
        model.layers.append(self._filled(f"model.{part}"))
        model.rotary_emb = type(empty.rotary_emb)(empty.config)
        setattr(model, self._norm, nn.Identity())
        return lambda x: model(inputs_embeds=x[:, 0], use_cache=False).last_hidden_state[:, None]

    def _filled(self, name: str, **given: Tensor) -> nn.Module:
        module = copy.deepcopy(self._empty.get_submodule(name))
        missing = module.state_dict().keys() - given.keys()
        read = {key: self._checkpoint.read(f"{name}.{key}") for key in missing}
        module.load_state_dict(given | read, assign=True)
        return module
