"""The command `deploy`, which takes the flags of ExecuTorch's script."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from phi_qnn.cli import options
from phi_qnn.cli.exporting import print_bundle
from phi_qnn.cli.generating import finish_answer, write_text
from phi_qnn.cli.options import flag
from phi_qnn.errors import PhiQnnError

if TYPE_CHECKING:
    from phi_qnn.export.manifest import Manifest

# Defaults that ExecuTorch's script has, so that its command lines mean the same here.
EXECUTORCH_ARTIFACT = Path("llama_qnn")
EXECUTORCH_TEMPERATURE = 0.8
EXECUTORCH_MAX_SEQ_LEN = 512
FLAGS_WITH_MANY_VALUES = ("--prompt", "--calib_samples", "--calib-samples")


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
        str | None, flag("--decoder_model", help="A preset, a Hugging Face id or a folder.")
    ] = None,
    prompt: Annotated[
        list[str] | None, flag("--prompt", help="Several make the turns of one conversation.")
    ] = None,
    system_prompt: Annotated[str | None, flag("--system_prompt", help="The model's role.")] = None,
    temperature: Annotated[
        float, typer.Option(min=0, help="0 is greedy.")
    ] = EXECUTORCH_TEMPERATURE,
    build_folder: options.BuildFolder = None,
    device: options.Serial = None,
    host: options.Host = None,
    soc: Annotated[
        str | None, flag("--soc_model", "-m", help="The chip; by default the phone's.")
    ] = None,
    model_mode: Annotated[
        str | None, flag("--model_mode", help="hybrid (default), kv or lookahead.")
    ] = None,
    prefill_ar_len: Annotated[
        int | None, flag("--prefill_ar_len", help="Prompt tokens a call; 32 by default.")
    ] = None,
    max_seq_len: Annotated[
        int | None, flag("--max_seq_len", help="Prompt and answer together; 512 by default.")
    ] = None,
    ptq: Annotated[str | None, flag("--ptq", help="A recipe; 16a8w by default.")] = None,
    num_sharding: Annotated[
        int | None, flag("--num_sharding", help="NPU contexts; by default as few as fit.")
    ] = None,
    calib_samples: Annotated[
        list[Path] | None, flag("--calib_samples", help="Files to calibrate on.")
    ] = None,
    artifact: Annotated[
        Path, flag("--artifact", "-a", help="The bundle to write.")
    ] = EXECUTORCH_ARTIFACT,
    compile_only: Annotated[
        bool, flag("--compile_only", "-c", help="Export, and use no phone.")
    ] = False,
    pre_gen_pte: Annotated[
        Path | None, flag("--pre_gen_pte", help="Run this bundle instead of exporting.")
    ] = None,
    skip_push: Annotated[
        bool, flag("--skip_push", help="Use the files that the phone already has.")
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
        if max_seq_len is None and not Bundle.is_the_model(str(decoder_model)):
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
    ptq = settings.pop("ptq")
    if ptq and not manifest.recipe.stems_from(load_recipe(ptq)):
        raise _contradiction("--ptq", manifest.recipe.name, f"{ptq} as that is now")
    fixed = manifest.shape.model_dump() | {"soc": program.soc, "num_sharding": len(program.shards)}
    for name, value in settings.items():
        if value is not None and str(value).strip().lower() != str(fixed[name]).lower():
            raise _contradiction(
                "--soc_model" if name == "soc" else f"--{name}", fixed[name], value
            )


def _contradiction(option: str, exported: object, given: object) -> PhiQnnError:
    return PhiQnnError(
        f"The bundle was exported with {option} {exported}, not {given}. "
        f"Drop {option}, or export again without --pre_gen_pte."
    )
