"""The commands `stage`, `doctor` and `deploy`."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from phi_qnn.cli import options
from phi_qnn.cli.exporting import print_bundle
from phi_qnn.errors import PhiQnnError

if TYPE_CHECKING:
    from phi_qnn.export.manifest import Manifest

# Defaults that ExecuTorch's script has, so that its command lines mean the same here.
EXECUTORCH_ARTIFACT = Path("llama_qnn")
EXECUTORCH_TEMPERATURE = 0.8
EXECUTORCH_MAX_SEQ_LEN = 512
FLAGS_WITH_MANY_VALUES = ("--prompt", "--calib_samples", "--calib-samples")


def _flag(name: str, *others: str, help: str) -> Any:
    """An option in ExecuTorch's spelling and in ours."""
    return typer.Option(*dict.fromkeys([name, name.replace("_", "-"), *others]), help=help)


Serial = Annotated[str | None, _flag("--device", "-s", help="The phone's serial in `adb devices`.")]
Host = Annotated[str | None, _flag("--host", "-H", help="The machine whose adb server has it.")]
BuildFolder = Annotated[
    Path | None, _flag("--build_folder", "-b", help="ExecuTorch's Android build, with the runner.")
]


def stage(
    bundle: options.BundleFolder,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write to.")],
) -> None:
    """Write what goes to the phone: the program and the patched tokenizer."""
    from phi_qnn.export.bundle import Bundle
    from phi_qnn.runner.device import staging

    for path in staging.stage(Bundle.open(bundle), output.expanduser()):
        print(path)


def doctor(
    bundle: Annotated[Path | None, typer.Argument(help="Check the phone against it.")] = None,
    device: Serial = None,
    host: Host = None,
    build_folder: BuildFolder = None,
    as_json: options.Json = False,
) -> None:
    """Check the toolchain, adb, the phone, the runner binary and the QNN libraries."""
    from phi_qnn.export.bundle import Bundle
    from phi_qnn.runner.device.doctor import examine

    findings = list(examine(Bundle.open(bundle) if bundle else None, device, host, build_folder))
    if as_json:
        print(json.dumps([asdict(finding) for finding in findings]))
    else:
        for finding in findings:
            print(f"{finding.status:8}{finding.subject:11}{finding.detail}")
    if any(finding.status == "failed" for finding in findings):
        raise typer.Exit(1)


class DeployCommand(TyperCommand):
    """Reads `--prompt A B` as argparse does, and keeps unknown flags for `deploy` to name."""

    allow_extra_args = ignore_unknown_options = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelled: list[str] = []
        for word in args:
            if spelled[-2:-1] and spelled[-2] in FLAGS_WITH_MANY_VALUES and word[:1] != "-":
                spelled.append(spelled[-2])
            spelled.append(word)
        return super().parse_args(ctx, spelled)


def deploy(
    context: typer.Context,
    decoder_model: Annotated[
        str | None, _flag("--decoder_model", help="A preset, a Hugging Face id or a folder.")
    ] = None,
    prompt: Annotated[
        list[str] | None, _flag("--prompt", help="Several make the turns of one conversation.")
    ] = None,
    system_prompt: Annotated[str | None, _flag("--system_prompt", help="The model's role.")] = None,
    temperature: Annotated[
        float, typer.Option(min=0, help="0 is greedy.")
    ] = EXECUTORCH_TEMPERATURE,
    build_folder: BuildFolder = None,
    device: Serial = None,
    host: Host = None,
    soc: Annotated[
        str | None, _flag("--soc_model", "-m", help="The chip; by default the phone's.")
    ] = None,
    model_mode: Annotated[
        str | None, _flag("--model_mode", help="hybrid (default), kv or lookahead.")
    ] = None,
    prefill_ar_len: Annotated[
        int | None, _flag("--prefill_ar_len", help="Prompt tokens a call; 32 by default.")
    ] = None,
    max_seq_len: Annotated[
        int | None, _flag("--max_seq_len", help="Prompt and answer together; 512 by default.")
    ] = None,
    ptq: Annotated[str | None, _flag("--ptq", help="A recipe; 16a8w by default.")] = None,
    num_sharding: Annotated[
        int | None, _flag("--num_sharding", help="NPU contexts; by default as few as fit.")
    ] = None,
    calib_samples: Annotated[
        list[Path] | None, _flag("--calib_samples", help="Files to calibrate on.")
    ] = None,
    artifact: Annotated[
        Path, _flag("--artifact", "-a", help="The bundle to write.")
    ] = EXECUTORCH_ARTIFACT,
    compile_only: Annotated[
        bool, _flag("--compile_only", "-c", help="Export, and use no phone.")
    ] = False,
    pre_gen_pte: Annotated[
        Path | None, _flag("--pre_gen_pte", help="Run this bundle instead of exporting.")
    ] = None,
    skip_push: Annotated[
        bool, _flag("--skip_push", help="Use the files that the phone already has.")
    ] = False,
) -> None:
    """Export a model and run it on the phone. Takes the flags of ExecuTorch's llama.py."""
    _refuse_other_flags(context.args)
    if compile_only and pre_gen_pte:
        raise PhiQnnError("--compile_only and --pre_gen_pte leave nothing to do. Drop one of them.")
    if not (decoder_model or pre_gen_pte):
        raise PhiQnnError("Name a model with --decoder_model, or a bundle with --pre_gen_pte.")
    if not (prompt or compile_only):
        raise PhiQnnError("Give a --prompt, or pass --compile_only to export without running.")

    from phi_qnn.cli.generating import finish_answer, write_text
    from phi_qnn.export.bundle import Bundle
    from phi_qnn.exporting import export_model
    from phi_qnn.runner.device.model import DeviceModel

    settings: dict[str, Any] = {
        "model_mode": model_mode,
        "prefill_ar_len": prefill_ar_len,
        "ptq": ptq,
    }
    settings |= {"max_seq_len": max_seq_len, "soc": soc, "num_sharding": num_sharding}
    if pre_gen_pte:
        bundle = Bundle.open(pre_gen_pte)
        _check_settings(bundle.manifest, settings)
    else:
        if not compile_only:
            settings["soc"] = _check_phone(device, host, soc, None if skip_push else build_folder)
        if max_seq_len is None and not Bundle.exists(str(decoder_model)):
            settings["max_seq_len"] = EXECUTORCH_MAX_SEQ_LEN
        bundle = export_model(str(decoder_model), artifact, calib=calib_samples or None, **settings)
        with redirect_stdout(sys.stdout if compile_only else sys.stderr):
            print_bundle(bundle)
        if compile_only:
            return
    with DeviceModel(
        bundle, serial=device, host=host, build_folder=build_folder, skip_push=skip_push
    ) as model:
        messages = []
        for turn in prompt or []:
            messages.append({"role": "user", "content": turn})
            answer = model.generate(messages, temperature=temperature, system_prompt=system_prompt)
            messages.append({"role": "assistant", "content": answer.text})
            write_text(answer.text)
            finish_answer(answer, "device")


def _refuse_other_flags(words: list[str]) -> None:
    if flags := [word.partition("=")[0] for word in words if word.startswith("-")]:
        raise PhiQnnError(
            f"phi-qnn deploy does not support {', '.join(flags)}. "
            "Drop it; `phi-qnn deploy --help` lists the flags that it takes."
        )
    if words:
        raise PhiQnnError(f"{words[0]!r} follows no flag. A model goes after --decoder_model.")


def _check_phone(serial: str | None, host: str | None, soc: str | None, build: Path | None) -> str:
    """Fail before the export rather than after it. Returns the chip to compile for."""
    from phi_qnn.configs.socs import DEFAULT_SOC, load_soc
    from phi_qnn.export.toolchain import qnn_release
    from phi_qnn.runner.device import checks
    from phi_qnn.runner.device.adb import Phone
    from phi_qnn.runner.device.doctor import findings_before_export

    named = load_soc(soc) if soc else None
    phone = Phone.find(serial, host)
    wanted = named or checks.known_chip(checks.chip_name(phone)) or load_soc(DEFAULT_SOC)
    findings = findings_before_export(phone, wanted, qnn_release(), build)
    checks.require(finding for finding in findings if finding.status == "failed")
    return wanted.name


def _check_settings(manifest: "Manifest", settings: dict[str, Any]) -> None:
    from phi_qnn.configs.recipe import load_recipe

    program = manifest.compiled()
    fixed = manifest.shape.model_dump() | {"ptq": manifest.recipe.name, "soc": program.soc}
    fixed["num_sharding"] = len(program.shards)
    for name, value in settings.items():
        wanted = load_recipe(value).name if name == "ptq" and value else value
        if wanted is not None and str(wanted).strip().lower() != str(fixed[name]).lower():
            flag = "--soc_model" if name == "soc" else f"--{name}"
            raise PhiQnnError(
                f"The bundle was exported with {flag} {fixed[name]}, not {value}. "
                f"Drop {flag}, or export again without --pre_gen_pte."
            )
