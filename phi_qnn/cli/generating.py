"""The commands `run` and `chat`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import phi_qnn
from phi_qnn.cli import options
from phi_qnn.errors import PhiQnnError

if TYPE_CHECKING:
    from phi_qnn.runner.model import Generation

On = Annotated[str, typer.Option(help="simulator, emulator, device or float.")]
MaxNewTokens = Annotated[
    int | None, typer.Option(help="Default: until a stop token or the end of the context.")
]
Temperature = Annotated[float, typer.Option(help="0 is greedy; above it, top-p is 0.9.")]
SystemPrompt = Annotated[str | None, typer.Option(help="Goes before the conversation.")]


def run(
    bundle: options.BundleFolder,
    prompt: Annotated[str | None, typer.Option(help="The text to answer or continue.")] = None,
    prompt_file: Annotated[Path | None, typer.Option(help="A file with that text.")] = None,
    on: On = "simulator",
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = 0.0,
    system_prompt: SystemPrompt = None,
    as_json: options.Json = False,
    device: options.Serial = None,
    host: options.Host = None,
    build_folder: options.BuildFolder = None,
) -> None:
    """Generate text from a bundle."""
    if (prompt is None) == (prompt_file is None):
        raise PhiQnnError("There must be one prompt. Give either --prompt or --prompt-file.")
    if prompt_file:
        from phi_qnn.quantize.texts import read_prompt

        prompt = read_prompt(prompt_file)
    with phi_qnn.load(bundle, on, serial=device, host=host, build_folder=build_folder) as model:
        result = model.generate(
            prompt or "",
            max_new_tokens,
            temperature,
            system_prompt=system_prompt,
            on_text=None if as_json else write_text,
        )
    if as_json:
        fields = asdict(result)
        print(json.dumps(fields | fields.pop("timing")))
    else:
        finish_answer(result, on)


def chat(
    bundle: options.BundleFolder,
    on: On = "simulator",
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = 0.0,
    system_prompt: SystemPrompt = None,
    device: options.Serial = None,
    host: options.Host = None,
    build_folder: options.BuildFolder = None,
) -> None:
    """Hold a conversation: a line is a turn, /reset starts again, and Ctrl-D ends it."""
    with phi_qnn.load(bundle, on, serial=device, host=host, build_folder=build_folder) as model:
        history: list[dict[str, str]] = []
        while line := _read_turn():
            if line == "/reset":
                history.clear()
                continue
            turn = {"role": "user", "content": line}
            ids = model.encode([*history, turn], system_prompt)
            if len(ids) > model.shape.max_prompt_tokens:
                typer.echo(
                    f"The context is full: the conversation has {len(ids)} tokens, and this bundle "
                    f"takes {model.shape.max_prompt_tokens}. Type /reset to start again, or export "
                    "with a larger --max-seq-len.",
                    err=True,
                )
                continue
            result = model.generate(ids, max_new_tokens, temperature, on_text=write_text)
            finish_answer(result, on)
            history += [turn, {"role": "assistant", "content": result.text}]


def write_text(piece: str) -> None:
    print(piece, end="", flush=True)


def finish_answer(result: "Generation", on: str) -> None:
    print(flush=True)
    if result.finish_reason == "context":
        typer.echo("The context is full, so the answer stops here.", err=True)
    first, rest = result.timing.prefill_seconds, result.timing.decode_seconds
    speeds = [f"first token after {first:.2f} s"]
    if first:
        speeds.append(f"prefill {result.prompt_tokens / first:.1f} tokens/s")
    if rest:
        speeds.append(f"decode {(len(result.token_ids) - 1) / rest:.1f} tokens/s")
    where = "On the phone" if on.lower() == "device" else "On this computer, not a phone"
    typer.echo(f"{where}: {', '.join(speeds)}", err=True)


def _read_turn() -> str | None:
    while True:
        if sys.stdin.isatty():
            typer.echo("> ", nl=False, err=True)
        line = sys.stdin.buffer.readline().decode("utf-8-sig", "replace")
        if not line or line.strip():
            return line.strip() or None
