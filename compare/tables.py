"""A report's tables, as text for the terminal and the page alike."""

from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Column, Table

from phi_qnn.compare.report import ORIGINAL, Report


class Grid(NamedTuple):
    headings: tuple[str, ...]
    rows: list[tuple[str, ...]]


def ladder_grid(report: Report) -> Grid:
    rows: list[tuple[str, ...]] = [(ORIGINAL, "", "", "", "", f"{report.float_perplexity:.2f}")]
    rows += [
        (
            rung.name if rung.reference == ORIGINAL else f"{rung.name} vs {rung.reference}",
            f"{rung.kl:.5f}",
            f"{rung.kl_p99:.5f}",
            f"{rung.sqnr_db:.1f}",
            f"{rung.top1:.1%}",
            f"{rung.perplexity:.2f}" if rung.reference == ORIGINAL else "",
        )
        for rung in report.ladder
    ]
    return Grid(("Model", "KL", "KL p99", "SQNR dB", "Same top", "Perplexity"), rows)


def layer_grid(report: Report) -> Grid:
    rows: list[tuple[str, ...]] = [
        (
            layer.name,
            f"{layer.sqnr_db:.1f}",
            f"{layer.own_sqnr_db:.1f}",
            f"{100 * layer.saturation:.2g}%",
            layer.saturated_site or "",
        )
        for layer in report.layers
    ]
    return Grid(("Layer", "SQNR dB", "Alone dB", "Saturation", "Site"), rows)


def print_report(report: Report) -> None:
    """The layers come first, so that the result is what stays on the screen."""
    console = Console(markup=False, emoji=False, highlight=False)
    greedy = report.greedy
    console.print(_table(layer_grid(report)))
    # repr keeps a model's control characters away from the terminal.
    lines = [greedy.summary, f"  prompt: {greedy.prompt!r}", f"  both: {greedy.shared_text!r}"]
    if greedy.first_difference is not None:
        lines.append(f"  then {ORIGINAL}: {greedy.original_token!r}")
        lines.append(f"  then {report.on}: {greedy.later_text!r}")
    console.print(*lines, "", repr(report.summary)[1:-1], sep="\n", soft_wrap=True)
    console.print(_table(ladder_grid(report)))


def _table(grid: Grid) -> Table:
    first, *others = grid.headings
    table = Table(first, *(Column(name, justify="right") for name in others), box=box.SIMPLE_HEAD)
    for row in grid.rows:
        table.add_row(*row)
    return table
