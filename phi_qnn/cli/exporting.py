"""The commands `plan`, `quantize` and `export`."""

from typing import TYPE_CHECKING

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

import phi_qnn
from phi_qnn.cli import options

if TYPE_CHECKING:
    from phi_qnn.export.bundle import Bundle
    from phi_qnn.export.plan import Plan


def plan(
    context: typer.Context,
    model: options.Model,
    model_mode: options.ModelMode = None,
    prefill_ar_len: options.PrefillLength = None,
    max_seq_len: options.ContextLength = None,
    lookahead: options.LookaheadSizes = None,
    ptq: options.Ptq = None,
    soc: options.Soc = None,
    num_sharding: options.NumSharding = None,
    as_json: options.Json = False,
) -> None:
    """Show sizes, shards and limits. Needs only the config."""
    result = phi_qnn.plan(model, **options.export_settings(context.params))
    if as_json:
        print(result.model_dump_json())
    else:
        _print_plan(result)
    if result.broken_limits:
        raise phi_qnn.PhiQnnError(" ".join(result.broken_limits))


def quantize(
    context: typer.Context,
    model: options.Model,
    output: options.Output,
    model_mode: options.ModelMode = None,
    prefill_ar_len: options.PrefillLength = None,
    max_seq_len: options.ContextLength = None,
    lookahead: options.LookaheadSizes = None,
    ptq: options.Ptq = None,
    calib: options.Calib = None,
    calib_tokens: options.CalibTokens = None,
    size_budget: options.SizeBudget = None,
) -> None:
    """Quantize a model for the simulator, without compiling it."""
    print_bundle(phi_qnn.quantize_model(model, output, **options.export_settings(context.params)))


def export(
    context: typer.Context,
    model: options.Model,
    output: options.Output,
    model_mode: options.ModelMode = None,
    prefill_ar_len: options.PrefillLength = None,
    max_seq_len: options.ContextLength = None,
    lookahead: options.LookaheadSizes = None,
    ptq: options.Ptq = None,
    calib: options.Calib = None,
    calib_tokens: options.CalibTokens = None,
    size_budget: options.SizeBudget = None,
    soc: options.Soc = None,
    num_sharding: options.NumSharding = None,
    jobs: options.Jobs = None,
) -> None:
    """Quantize a model and compile it to a QNN model.pte."""
    print_bundle(phi_qnn.export_model(model, output, **options.export_settings(context.params)))


def print_bundle(bundle: "Bundle") -> None:
    manifest, score = bundle.manifest, bundle.manifest.weights.held_out
    summary = f"Wrote {bundle.folder}: {manifest.recipe.name}"
    if program := manifest.program:
        size = decimal(manifest.files["model.pte"].size)
        summary += f" for {program.soc}, model.pte of {size}, shards: {len(program.shards)}"
    print(summary)
    print(
        f"On {score.tokens} held-out tokens, simulated: KL {score.kl:.4f} from the original, "
        f"the same top token {score.top1:.1%} of the time"
    )


def _print_plan(plan: "Plan") -> None:
    shards = Table("Shard", "First part", "Last part", "Size", box=None)
    for index, shard in enumerate(plan.shards):
        shards.add_row(str(index), shard.parts[0], shard.parts[-1], decimal(shard.bytes))
    totals = Table(show_header=False, box=None)
    for program in plan.programs:
        totals.add_row(f"{program} for {plan.soc}", decimal(plan.file_bytes))
    totals.add_row("Cache on the phone", decimal(plan.cache_bytes))
    totals.add_row("Host memory, with --jobs 1", decimal(plan.host_memory_bytes))
    totals.add_row("Read in each decode pass", decimal(plan.bytes_per_pass))
    totals.add_row("Tokens a pass", f"{plan.tokens_per_pass:g}")
    if plan.ceiling_tokens_per_second:
        totals.add_row(
            "Decode speed (a projection)",
            f"{plan.projected_tokens_per_second:.1f} tokens/s, "
            f"ceiling {plan.ceiling_tokens_per_second:.1f}",
        )
    Console().print(shards, "", totals)
