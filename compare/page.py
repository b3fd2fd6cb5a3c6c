"""A report as one HTML page that loads nothing and runs nothing."""

from collections.abc import Callable
from io import StringIO

import jinja2
import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from phi_qnn.compare.report import Report
from phi_qnn.compare.tables import ladder_grid, layer_grid

_BLUE, _ORANGE = "#2563a8", "#d9730d"
_STYLE: dict = {
    "svg.fonttype": "none",
    "svg.hashsalt": "phi-qnn",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8eaee",
}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


def render_page(report: Report) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("phi_qnn.compare", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters["quoted"] = repr
    plots = {
        "Error by layer (higher is better)": _layer_error,
        "Saturation by layer": _saturation,
        "KL by position in the window": _kl_by_position,
    }
    return templates.get_template("page.html.jinja").render(
        report=report,
        ladder=ladder_grid(report),
        layers=layer_grid(report),
        plots={title: _svg(draw, report) for title, draw in plots.items()},
    )


def _svg(draw: Callable[[Axes, Report], None], report: Report) -> Markup:
    """Plots hold numbers and fixed labels only, so they go into the page unescaped."""
    drawing = StringIO()
    with matplotlib.rc_context(_STYLE):
        figure = Figure((3.7, 2.6), layout="constrained")
        axes = figure.subplots()
        axes.xaxis.set_major_locator(MaxNLocator(7, integer=True))
        draw(axes, report)
        figure.savefig(drawing, format="svg", metadata=_NO_METADATA)
    svg = drawing.getvalue()
    return Markup(svg[svg.index("<svg") :])


def _layer_error(axes: Axes, report: Report) -> None:
    places = _layer_axis(axes, report)
    axes.plot(places, [x.own_sqnr_db for x in report.layers], ".-", color=_ORANGE, label="alone")
    axes.plot(places, [x.sqnr_db for x in report.layers], ".-", color=_BLUE, label="accumulated")
    axes.set_ylabel("SQNR, dB")
    axes.legend(frameon=False)


def _saturation(axes: Axes, report: Report) -> None:
    shares = [100 * layer.saturation for layer in report.layers]
    axes.bar(_layer_axis(axes, report), shares, color=_ORANGE)
    axes.set_ylabel("% clipped at the worst site")
    if not any(shares):
        axes.set_ylim(0, 1)
        axes.text(0.5, 0.5, "No value was clipped", ha="center", transform=axes.transAxes)


def _kl_by_position(axes: Axes, report: Report) -> None:
    axes.plot(report.kl_by_position, color=_BLUE, linewidth=1)
    axes.set(xlabel="position", ylabel="mean KL, nats", ylim=(0, None))


def _layer_axis(axes: Axes, report: Report) -> range:
    axes.set_xlabel("embedding, layers, head")
    return range(-1, len(report.layers) - 1)
