"""The command `compare`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import phi_qnn
from phi_qnn.cli import options
from phi_qnn.errors import explained

# Errors end with 1 and misused options with 2, so that CI can tell the three apart.
THRESHOLD_MISSED = 3


def _threshold(help: str) -> Any:
    return typer.Option(help=help, rich_help_panel=f"Thresholds (exit status {THRESHOLD_MISSED})")


def compare(
    bundle: options.BundleFolder,
    on: Annotated[str, typer.Option(help="simulator, emulator or device.")] = "simulator",
    text: Annotated[
        Path | None, typer.Option(help="Text, JSON Lines or chats. Default: a built-in sample.")
    ] = None,
    text_tokens: Annotated[
        int | None, typer.Option(help="Tokens of it. Default: 4096; emulator 64; device 512.")
    ] = None,
    greedy_tokens: Annotated[
        int | None, typer.Option(min=1, help="Tokens of greedy output. Default: 32; emulator 4.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="The original, if it has moved since the export.")
    ] = None,
    as_json: options.Json = False,
    html: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Also write a page with plots.")
    ] = None,
    max_kl: Annotated[float | None, _threshold("The highest mean KL, in nats.")] = None,
    max_kl_p99: Annotated[float | None, _threshold("The highest 99th percentile of KL.")] = None,
    min_top1: Annotated[float | None, _threshold("The lowest top-token agreement, 0 to 1.")] = None,
    max_perplexity_ratio: Annotated[
        float | None, _threshold("The highest perplexity over the original's, such as 1.02.")
    ] = None,
    device: options.Serial = None,
    host: options.Host = None,
    build_folder: options.BuildFolder = None,
) -> None:
    """Show how far a bundle is from its original, and where the error comes from."""
    from phi_qnn.compare.tables import print_report

    report = phi_qnn.compare_bundle(
        bundle,
        on=on,
        text=text,
        text_tokens=text_tokens,
        greedy_tokens=greedy_tokens,
        model=model,
        max_kl=max_kl,
        max_kl_p99=max_kl_p99,
        min_top1=min_top1,
        max_perplexity_ratio=max_perplexity_ratio,
        serial=device,
        host=host,
        build_folder=build_folder,
    )
    # The figures are printed first, so that a page that cannot be written does not lose them.
    if as_json:
        print(json.dumps(report.model_dump()))
    else:
        print_report(report)
    if html:
        from phi_qnn.compare.page import render_page
        from phi_qnn.configs.files import user_path

        with explained(f"Cannot write {html}", "Give --html another path.", OSError):
            html = user_path(html)
            html.parent.mkdir(parents=True, exist_ok=True)
            html.write_text(render_page(report), encoding="utf-8")
    if report.failures:
        typer.echo("\n".join(report.failures), err=True)
        raise typer.Exit(THRESHOLD_MISSED)
