"""The reports' curves, as SVG."""

import io
import math
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator

from nibbletune.objectives.objective import Objective
from nibbletune.runs.state import LogLine, series

_COLUMNS = 2


class _Decimals(LogFormatter):
    """Labels the ticks that `LogFormatter` would, but as 0.3 and not 3e-01."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:g}" if super().__call__(x, pos) else ""


def panels_for(objective: Objective) -> dict[str, str]:
    """The figure under each title. A loss that tells nothing is left out."""
    usual = {"Learning rate": "learning_rate", "Gradient norm": "grad_norm"}
    if objective.judged_by != "loss":
        return objective.charts() | usual | {"Sampled tokens a second": "sampled_tokens_per_second"}
    return {"Loss": "loss"} | usual | {"Tokens a second": "tokens_per_second"} | objective.charts()


def of_a_run(history: list[LogLine], panels: dict[str, str]) -> str:
    chart = _chart(list(panels), row_height=2.6)
    for axes, key in zip(chart.axes, panels.values(), strict=True):
        _plot(axes, series(history, key), "training", "-")
        _plot(axes, series(history, f"eval_{key}"), "held-out", "o-")
        if len(axes.lines) > 1:
            axes.legend(frameon=False)
        axes.yaxis.set_major_formatter("{x:g}")  # The default puts a common factor where the title is.
        axes.set_ylim(bottom=0 if axes.dataLim.ymin >= 0 else None)
    return _as_svg(chart)


def overlaid(histories: dict[str, list[LogLine]], judged_by: str) -> str:
    """The losses or rewards of a sweep's trials, by their labels."""
    chart = _chart([f"Held-out {judged_by}", f"Training {judged_by}"], row_height=4)
    for axes, key, style in zip(chart.axes, (f"eval_{judged_by}", judged_by), ("o-", "-"), strict=True):
        for label, history in histories.items():
            plain_label = label.replace("$", r"\$")  # matplotlib would read it as a formula.
            _plot(axes, series(history, key), plain_label, style)
        if judged_by == "loss":  # On a logarithmic scale, their ends can be told apart.
            axes.set_yscale("log")
            axes.yaxis.set_minor_formatter(_Decimals(minor_thresholds=(2, 0.5)))
        axes.yaxis.set_major_formatter("{x:g}")
    chart.legend(handles=chart.axes[0].lines, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, frameon=False)
    return _as_svg(chart)


def _chart(titles: list[str], row_height: float) -> Figure:
    """A figure with an empty panel for each title. All share their axis of steps."""
    rows = math.ceil(len(titles) / _COLUMNS)
    chart = Figure(figsize=(10, row_height * rows))
    chart.subplots_adjust(left=0.07, bottom=0.18 / rows, right=0.99, top=1 - 0.12 / rows, wspace=0.2, hspace=0.35)
    chart.supxlabel("step", fontsize=10)
    for place, title in enumerate(titles, 1):
        axes = chart.add_subplot(rows, _COLUMNS, place, sharex=chart.axes[0] if chart.axes else None)
        has_panel_below = place + _COLUMNS <= len(titles)
        axes.tick_params(labelbottom=not has_panel_below)
        axes.set_title(title, loc="left", y=1, fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    return chart


def _plot(axes: Any, by_step: dict[int, float], label: str, style: str) -> None:
    if by_step:
        style = style if len(by_step) > 1 else "o"  # A line through one point would not show.
        axes.plot(list(by_step), list(by_step.values()), style, label=label, linewidth=1.2, markersize=4)


def _as_svg(chart: Figure) -> str:
    drawing = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        # A legend of the whole chart lies below its edge.
        chart.savefig(drawing, format="svg", metadata=no_metadata, bbox_inches="tight" if chart.legends else None)
    document = drawing.getvalue()
    return document[document.index("<svg") :]
