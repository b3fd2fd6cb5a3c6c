"""The commands `stage` and `doctor`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from phi_qnn.cli import options


def stage(
    bundle: options.BundleFolder,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write to.")],
) -> None:
    """Write what goes to the phone: the program and the patched tokenizer."""
    from phi_qnn.configs.files import user_path
    from phi_qnn.export.bundle import Bundle
    from phi_qnn.runner.device import staging

    for path in staging.stage(Bundle.open(bundle), user_path(output)):
        print(path)


def doctor(
    bundle: Annotated[Path | None, typer.Argument(help="Check the phone against it.")] = None,
    device: options.Serial = None,
    host: options.Host = None,
    build_folder: options.BuildFolder = None,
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
