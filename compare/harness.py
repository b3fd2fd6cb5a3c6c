"""An lm-evaluation-harness back end. It needs the `eval` extra.

`python -m phi_qnn.compare.harness` is lm-eval's own command line, with `--model phi-qnn` added.
"""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import has_bos_prefix, normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window, simple_parse_args_string
from pydantic import ConfigDict

from phi_qnn.configs.files import Record
from phi_qnn.errors import PhiQnnError, explained
from phi_qnn.progress import progress
from phi_qnn.runner.backends import load
from phi_qnn.runner.model import Model

T = TypeVar("T")

_log = logging.getLogger(__name__)


class _Arguments(Record):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    path: str
    on: str = "simulator"
    prefill_ar_len: int | None = None
    max_seq_len: int | None = None
    serial: str | None = None
    host: str | None = None
    build_folder: str | None = None


class _StopTextFound(Exception):
    pass


class HarnessModel(TemplateLM):
    """Wraps what `phi_qnn.load` returns, for `lm_eval.simple_evaluate(model=...)`."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        self.tokenizer = model.tokenizer.pretrained
        self.max_length = model.shape.max_prompt_tokens
        self._last_pass: tuple[list[int], torch.Tensor] = ([], torch.empty(0))
        self._warned = False

    @classmethod
    def create_from_arg_obj(cls, arguments: dict[str, Any], _: Any = None) -> "HarnessModel":
        """From --model_args. lm-eval's batch size and torch device mean nothing here."""
        with explained(
            "Cannot use --model_args", "Write it as path=BUNDLE,on=simulator.", ValueError
        ):
            given = _Arguments.model_validate(arguments)
        return cls(load(**given.model_dump()))

    @classmethod
    def create_from_arg_string(cls, arguments: str, _: Any = None) -> "HarnessModel":
        return cls.create_from_arg_obj(simple_parse_args_string(arguments))

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        first = self.tokenizer.bos_token_id
        return self.eot_token_id if first is None else first

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        if not self.tokenizer.chat_template:
            raise PhiQnnError("This model has no chat template. Leave out --apply_chat_template.")
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not has_bos_prefix(string, self.tokenizer.bos_token)
        return self.model.tokenizer.encode(string, add_special_tokens)

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        results = []
        for key, context, continuation in _tracked("Scoring", requests):
            results.append(self._score(context, continuation))
            self.cache_hook.add_partial("loglikelihood", key, results[-1])
        return results

    def loglikelihood_rolling(self, requests: list[Any], **_: Any) -> list[float]:
        return self._answer("loglikelihood_rolling", requests, self._score_whole)

    def generate_until(self, requests: list[Any], **_: Any) -> list[str]:
        return self._answer("generate_until", requests, self._generate)

    def _answer(self, kind: str, requests: list[Any], answer: Callable[..., T]) -> list[T]:
        """Each answer is cached at once, so that a stopped run with --use_cache goes on."""
        results = []
        for request in _tracked(kind, requests):
            results.append(answer(*request.args))
            self.cache_hook.add_partial(kind, request.args, results[-1])
        return results

    def _score(self, context: list[int], continuation: list[int]) -> tuple[float, bool]:
        if len(continuation) > self.max_length:
            raise PhiQnnError(
                f"The task scores an answer of {len(continuation)} tokens, and this model takes "
                f"{self.max_length}. Use a larger max_seq_len."
            )
        ids = self._last(self.max_length, (context + continuation)[:-1])
        # Choices of one token each, as in multiple-choice tasks, share a pass.
        if ids != self._last_pass[0]:
            self._last_pass = [], torch.empty(0)  # gigabytes, at a long context
            self._last_pass = ids, self.model.logits(ids)
        rows = self._last_pass[1][len(ids) - len(continuation) :].log_softmax(-1)
        total = rows[range(len(rows)), continuation].sum()
        return float(total), rows.argmax(-1).tolist() == continuation

    def _score_whole(self, text: str) -> float:
        ids = self.tok_encode(text)
        windows = get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)
        return sum(self._score(*make_disjoint_window(window))[0] for window in windows)

    def _generate(self, context: str, settings: dict[str, Any]) -> str:
        settings = normalize_gen_kwargs(settings)
        stops, count = [stop for stop in settings["until"] if stop], settings["max_gen_toks"]
        total = self.model.shape.max_total_tokens
        # Tasks ask for 256 tokens by default, which must not crowd the question out.
        room = min(self.max_length, total - min(count, total // 2))
        ids = self._last(room, self.tok_encode(context) or [self.prefix_token_id])
        text = ""

        def collect(piece: str) -> None:
            nonlocal text
            text += piece
            if any(stop in text for stop in stops):
                raise _StopTextFound

        with suppress(_StopTextFound):
            self.model.generate(ids, count, float(settings.get("temperature", 0)), on_text=collect)
        return postprocess_generated_text(text, stops, None)

    def _last(self, count: int, ids: list[int]) -> list[int]:
        if len(ids) > count and not self._warned:
            self._warned = True
            _log.warning(
                f"A prompt of {len(ids)} tokens is cut to its last {count}, and others may be "
                "too. Use a larger max_seq_len or fewer examples (--num_fewshot)."
            )
        return ids[-count:]


def _tracked(description: str, requests: Sequence[T]) -> Iterator[T]:
    with progress(description, len(requests)) as advance:
        for request in requests:
            yield request
            advance(1)


def main() -> None:
    register_model("phi-qnn")(HarnessModel)
    try:
        cli_evaluate()
    except PhiQnnError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
