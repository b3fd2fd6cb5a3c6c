"""A checkpoint's tokenizer, chat template and stop ids."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers.decoders import DecodeStream

from phi_qnn.configs.files import inside, read_mapping
from phi_qnn.errors import PhiQnnError, explained
from phi_qnn.static_model.source import TOKENIZER_FILES

Message = dict[str, str]

MAX_PROMPT_CHARACTERS = 2**22
MAX_FILE_BYTES = 2**28


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def files(self) -> list[Path]:
        paths = (inside(self.folder, name) for name in TOKENIZER_FILES)
        files = [path for path in paths if path.is_file()]
        for path in files:
            if path.stat().st_size > MAX_FILE_BYTES:
                raise PhiQnnError(
                    f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes. Restore that file."
                )
        return files

    @cached_property
    def exists(self) -> bool:
        vocabularies = {"tokenizer.json", "tokenizer.model", "vocab.json"}
        return any(path.name in vocabularies for path in self.files())

    @cached_property
    def pretrained(self) -> Any:
        from transformers import AutoTokenizer

        remedy = "Copy the tokenizer files of the model's base into that folder."
        if not self.exists:
            raise PhiQnnError(f"{self.folder} has no tokenizer. {remedy}")
        with explained(f"Cannot load the tokenizer in {self.folder}", remedy, Exception):
            if (settings := self.folder / "tokenizer_config.json").is_file():
                for name in read_mapping(settings).get("fast_tokenizer_files", ()):
                    inside(self.folder, name)
            tokenizer = AutoTokenizer.from_pretrained(
                self.folder, config=self._class_hints(), trust_remote_code=False
            )
        if isinstance(template := tokenizer.chat_template, str):
            # transformers would put an editor's mark at the start of every prompt.
            tokenizer.chat_template = template.removeprefix("\N{BYTE ORDER MARK}")
        return tokenizer

    def _class_hints(self) -> Any:
        """All that transformers needs of config.json, which it could read as plain UTF-8 only."""
        from transformers import AutoConfig

        path = self.folder / "config.json"
        values = read_mapping(path) if path in self.files() else {}
        if "model_type" not in values:
            return None
        named = values.get("tokenizer_class")
        return AutoConfig.for_model(values["model_type"], tokenizer_class=named)

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The union of what the config, the generation config and the tokenizer say."""
        found = [self.pretrained.eos_token_id] if self.exists else []
        for path in self.files():
            if path.name in ("config.json", "generation_config.json"):
                ids = read_mapping(path).get("eos_token_id")
                found += ids if isinstance(ids, list) else [ids]
        return frozenset(token for token in found if isinstance(token, int))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        with explained("The text is not valid Unicode", "Pass it as UTF-8.", UnicodeError):
            text.encode()
        return self.pretrained.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def encode_chat(
        self, messages: Sequence[Message], add_generation_prompt: bool = True
    ) -> list[int]:
        """Under the chat template, which transformers runs in Jinja's sandbox.

        A model without a template gets the contents, one to a line.
        """
        remedy = 'Give each as {"role": ..., "content": TEXT}.'
        with explained("A message has no content", remedy, KeyError, TypeError):
            _check_length(sum(len(message["content"]) for message in messages))
        if not self.pretrained.chat_template:
            return self.encode("\n".join(message["content"] for message in messages))
        remedy = "Change the messages, or correct the model's template."
        with explained("The chat template failed", remedy, Exception):
            text = self.pretrained.apply_chat_template(
                list(messages), add_generation_prompt=add_generation_prompt, tokenize=False
            )
        _check_length(len(text))
        return self.encode(text, add_special_tokens=False)

    def first_tokens(self) -> list[int]:
        """What plain text, a chat and a chat with a system prompt begin with."""
        found = self.encode("The")[:1]
        for roles in (["user"], ["system", "user"]):
            with suppress(PhiQnnError):  # some templates refuse a system prompt
                found += self.encode_chat([{"role": role, "content": "The"} for role in roles])[:1]
        return list(dict.fromkeys(found))

    def decode(self, ids: Sequence[int]) -> str:
        return self.pretrained.backend_tokenizer.decode(list(ids), skip_special_tokens=False)

    def stream_decoder(self, prompt_ids: Sequence[int]) -> Callable[[int], str]:
        """A function from each next token to its text, which waits for whole characters."""
        if not self.exists:
            return lambda token: ""
        # The prompt decides whether the first word gets its space, unless it ends mid-character.
        whole = not self.decode(prompt_ids).endswith("\N{REPLACEMENT CHARACTER}")
        stream = DecodeStream(list(prompt_ids) if whole else [], skip_special_tokens=False)
        return lambda token: stream.step(self.pretrained.backend_tokenizer, token) or ""


def _check_length(characters: int) -> None:
    if characters > MAX_PROMPT_CHARACTERS:
        raise PhiQnnError(
            f"The prompt is too long: over {MAX_PROMPT_CHARACTERS:,} characters. Shorten it."
        )
