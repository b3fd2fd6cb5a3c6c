"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from phi_qnn.errors import explained


def _option(panel: str, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, **more)


Model = Annotated[
    str, typer.Argument(help="A Hugging Face id, a checkpoint folder, a preset, or a bundle.")
]
BundleFolder = Annotated[Path, typer.Argument(help="A folder that export or quantize wrote.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="The bundle folder to write.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

ModelMode = Annotated[str | None, _option("Shape", "hybrid (default), kv or lookahead.")]
PrefillLength = Annotated[int | None, _option("Shape", "Prompt tokens a call. Default: 32.")]
ContextLength = Annotated[int | None, _option("Shape", "Prompt plus answer. Default: 128.")]
LookaheadSizes = Annotated[
    tuple[int, int, int] | None,
    _option("Shape", "Settings of the lookahead mode.", metavar="NGRAM WINDOW GCAP"),
]

Ptq = Annotated[
    str | None,
    _option("Quantization", "16a8w (default), 16a8w_kv8, 16a4w_block, 16a4w, fast, or a file."),
]
Calib = Annotated[
    Path | None, _option("Quantization", "Text, JSON Lines or chats. Default: a built-in sample.")
]
CalibTokens = Annotated[int | None, _option("Quantization", "Tokens of it. Default: 4096.")]
SizeBudget = Annotated[
    str | None,
    _option("Quantization", "Widen 4-bit matrices to 8 until model.pte is this large: 2.5GB."),
]

Soc = Annotated[str | None, _option("Compiling", "The chip. Default: SM8750.")]
NumSharding = Annotated[int | None, _option("Compiling", "Shards. Default: chosen to fit.")]
Jobs = Annotated[
    int | None, _option("Compiling", "Shards at a time. Default: what cores and memory allow.")
]


def flag(name: str, *others: str, help: str) -> Any:
    """An option in ExecuTorch's spelling and in ours."""
    return typer.Option(*dict.fromkeys([name, name.replace("_", "-"), *others]), help=help)


Serial = Annotated[str | None, flag("--device", "-s", help="The phone's serial in `adb devices`.")]
Host = Annotated[str | None, flag("--host", "-H", help="The machine whose adb server has it.")]
BuildFolder = Annotated[
    Path | None, flag("--build_folder", "-b", help="ExecuTorch's Android build, with the runner.")
]


def export_settings(given: dict[str, Any]) -> dict[str, Any]:
    """A command's parsed options, as the Python API's keywords."""
    from pydantic import ByteSize, TypeAdapter

    from phi_qnn.configs.shape import Lookahead

    settings = {k: v for k, v in given.items() if k not in ("model", "output", "as_json")}
    if sizes := settings.get("lookahead"):
        with explained("Impossible --lookahead", "Give NGRAM WINDOW GCAP.", ValueError):
            settings["lookahead"] = Lookahead(ngram=sizes[0], window=sizes[1], gcap=sizes[2])
    if (budget := settings.get("size_budget")) is not None:
        with explained("Cannot read --size-budget", "Write it as 180MB or 2.5GB.", ValueError):
            settings["size_budget"] = int(TypeAdapter(ByteSize).validate_python(budget))
    return settings
