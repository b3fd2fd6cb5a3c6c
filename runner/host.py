"""The generation loop of the float model, the simulator and the emulator."""

import time
from collections import deque
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from phi_qnn.configs.shape import Shape
from phi_qnn.runner.lookahead import LookaheadDecoder
from phi_qnn.runner.model import Model, Timing
from phi_qnn.runner.sampling import sample
from phi_qnn.runner.session import Backend, Session
from phi_qnn.static_model.architecture import Architecture
from phi_qnn.static_model.rope import table_offset
from phi_qnn.static_model.tokenizer import Tokenizer


class HostModel(Model):
    def __init__(
        self, architecture: Architecture, shape: Shape, tokenizer: Tokenizer, backend: Backend
    ) -> None:
        super().__init__(architecture, shape, tokenizer)
        self.backend = backend

    def close(self) -> None:
        self.backend.close()

    def decoded_logits(self, token_ids: Sequence[int], prompt_tokens: int) -> Tensor:
        """As `logits`, but tokens after the first `prompt_tokens` go through the decode graph."""
        ids = self._checked(token_ids, self.shape.max_total_tokens)
        session = self._session(len(ids))
        prompt = list(session.prefill(ids[:prompt_tokens]))
        return torch.cat([*prompt, *(session.decode(token)[None] for token in ids[prompt_tokens:])])

    def _logits(self, ids: list[int]) -> Tensor:
        session = self._session(len(ids))
        logits = torch.empty(len(ids), self.architecture.vocab_size)
        for chunk in session.prefill(ids):
            logits[session.past : session.past + len(chunk)] = chunk
        return logits

    def _session(self, length: int) -> Session:
        offset = table_offset(self.architecture, self.shape, length)
        return Session(self.backend, self.shape.max_seq_len, offset)

    def _continue(
        self, ids: list[int], count: int, temperature: float, timing: Timing
    ) -> Iterator[int]:
        ids = list(ids)
        # Past LongRoPE's boundary every position turns at another rate, so the cache is rebuilt.
        while True:
            session = self._session(len(ids))
            for token in self._tokens(session, ids, temperature, timing):
                ids.append(token)
                yield token
                if table_offset(self.architecture, self.shape, len(ids)) != session.table_offset:
                    break

    def _tokens(
        self, session: Session, ids: list[int], temperature: float, timing: Timing
    ) -> Iterator[int]:
        start = time.perf_counter()
        [last_chunk] = deque(session.prefill(ids), maxlen=1)
        token = sample(last_chunk[-1], temperature)
        if timing.prefill_seconds:  # reading it all again past LongRoPE's boundary
            timing.decode_seconds += time.perf_counter() - start
        else:
            timing.prefill_seconds = time.perf_counter() - start
        settings = self.shape.lookahead
        lookahead = LookaheadDecoder(settings, [*ids, token]) if settings else None
        yield token
        while True:
            start = time.perf_counter()
            if lookahead:
                settled = list(lookahead.step(session, token, temperature))
            else:
                settled = [sample(session.decode(token), temperature)]
            token = settled[-1]
            timing.passes += 1
            timing.decode_seconds += time.perf_counter() - start
            yield from settled
