"""What every back end offers: logits for token ids, and generation from a prompt."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self, cast

import torch

from phi_qnn.configs.shape import Shape
from phi_qnn.errors import PhiQnnError, explained
from phi_qnn.static_model.architecture import Architecture
from phi_qnn.static_model.tokenizer import Message, Tokenizer

Prompt = str | Sequence[Message] | Sequence[int] | torch.Tensor


@dataclass
class Timing:
    """Measured where the model ran: only `on="device"` gives a phone's speed."""

    passes: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0


@dataclass
class Generation:
    text: str
    token_ids: list[int]
    """The new tokens, with the stop token if there was one."""
    prompt_tokens: int
    finish_reason: Literal["stop", "length", "context"]
    timing: Timing = field(default_factory=Timing)

    @property
    def passes(self) -> int:
        return self.timing.passes


class Model(ABC):
    def __init__(self, architecture: Architecture, shape: Shape, tokenizer: Tokenizer) -> None:
        self.architecture = architecture
        self.shape = shape
        self.tokenizer = tokenizer

    @abstractmethod
    def _logits(self, ids: list[int]) -> torch.Tensor: ...

    @abstractmethod
    def _continue(
        self, ids: list[int], count: int, temperature: float, timing: Timing
    ) -> Iterator[int]:
        """Yield the tokens after `ids`, and fill in `timing`. At most `count` are taken."""

    def close(self) -> None:  # noqa: B027
        """Release worker processes, if the back end has any."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def logits(self, token_ids: Sequence[int] | torch.Tensor) -> torch.Tensor:
        """Float logits [len, vocab] of a fresh sequence."""
        return self._logits(self._checked(token_ids, self.shape.max_seq_len))

    def generate(
        self,
        prompt: Prompt,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        *,
        system_prompt: str | None = None,
        on_text: Callable[[str], object] | None = None,
    ) -> Generation:
        """Continue token ids, or answer text or messages under the model's chat template.

        Without `max_new_tokens`, generation goes on to a stop token or the end of the context.
        """
        if not (math.isfinite(temperature) and temperature >= 0):
            raise PhiQnnError(f"The temperature is {temperature}. Use 0 for greedy, or more.")
        if max_new_tokens is not None and max_new_tokens < 1:
            raise PhiQnnError(f"max_new_tokens is {max_new_tokens}. Ask for at least 1.")
        ids = self._checked(self.encode(prompt, system_prompt), self.shape.max_prompt_tokens)
        count = min(
            self.shape.max_total_tokens - len(ids), max_new_tokens or self.shape.max_seq_len
        )
        result = Generation("", [], len(ids), "context")
        decode = self.tokenizer.stream_decoder(ids)
        for token in self._continue(ids, count, temperature, result.timing):
            result.token_ids.append(token)
            if token in self.tokenizer.stop_ids:
                result.finish_reason = "stop"
                break
            piece = decode(token)
            result.text += piece
            if on_text and piece:
                on_text(piece)
            if len(result.token_ids) == count:
                result.finish_reason = "length" if count == max_new_tokens else "context"
                break
        return result

    def encode(self, prompt: Prompt, system_prompt: str | None = None) -> list[int]:
        """The token ids that `generate` feeds to the model for this prompt."""
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if len(prompt) and isinstance(prompt[0], dict):
            system = [{"role": "system", "content": system_prompt}] if system_prompt else []
            return self.tokenizer.encode_chat([*system, *cast(Sequence[Message], prompt)])
        if system_prompt:
            raise PhiQnnError("A system prompt cannot be added to token ids. Pass text instead.")
        return _as_ids(prompt)

    def _checked(self, token_ids: Sequence[int] | torch.Tensor, limit: int) -> list[int]:
        ids = _as_ids(token_ids)
        if not ids:
            raise PhiQnnError("The prompt is empty. Give at least one token.")
        if len(ids) > limit:
            raise PhiQnnError(
                f"The prompt is too long: it has {len(ids)} tokens, and a context of "
                f"{self.shape.max_seq_len} takes at most {limit}. Shorten it, or use a bundle "
                "exported with a larger --max-seq-len."
            )
        self.architecture.check_token_ids(ids)
        return ids


def _as_ids(token_ids: object) -> list[int]:
    remedy = "Give one text, conversation or sequence of token ids at a time."
    with explained("Cannot read the prompt", remedy, TypeError, ValueError, RuntimeError):
        ids = torch.atleast_1d(torch.as_tensor(token_ids))
        if ids.numel() != ids.shape[-1]:
            raise ValueError(f"it is a batch, of shape {list(ids.shape)}")
    return ids.flatten().tolist()
