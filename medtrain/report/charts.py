"""The report's charts, as SVG. Their legends are left to the page, where long names can wrap."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from medtrain.imaging.colours import colour, run_colour
from medtrain.report.curves import Curve, Curves
from medtrain.report.studies import Study

_INK, _FAINT = "#1d2733", "#e3e7ec"
_PAGE_INCHES = 10
_MOST_LABEL_CURVES = 8
_MOST_MARKED_POINTS = 40
_MOST_DOTS = 5000
"""Beyond this many, the dots become one bitmap, which keeps the page small."""
_LONGEST_NAME = 36
_STYLE: dict[str, Any] = {
    "text.parse_math": False,  # A `$` in a name is a dollar sign.
    "svg.fonttype": "none",  # The browser sets the text, and has fonts for more scripts than matplotlib.
    "svg.hashsalt": "medtrain",  # The same runs give the same bytes.
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 9,
    "figure.constrained_layout.use": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa5b1",
    "axes.axisbelow": True,
    "grid.color": _FAINT,
    **dict.fromkeys(["axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"], _INK),
    **dict.fromkeys(["xtick.color", "ytick.color"], "#9aa5b1"),
}


@dataclass(frozen=True)
class Chart:
    title: str
    svg: bytes
    legend: list[tuple[str, str]]
    """Names and their colours."""


@dataclass(frozen=True)
class _Line:
    name: str
    colour: str
    curve: Curve


def learning_charts(colours: Mapping[Study, str]) -> list[Chart]:
    """Loss and validation Dice, coloured by study, by the folds of a single study, or by the labels of a single run."""
    studies = list(colours)
    series: list[tuple[str, str, Curves]]
    if len(studies) == 1 and studies[0].is_crossval:
        series = [(run.name, run_colour(index), run.curves) for index, run in enumerate(studies[0].runs)]
    else:
        series = [(study.name, shade, run.curves) for study, shade in colours.items() for run in study.runs]
    losses = [_Line(name, shade, curves.loss) for name, shade, curves in series if curves.loss]
    dice = [_Line(name, shade, curves.dice["mean"]) for name, shade, curves in series if "mean" in curves.dice]
    if len(series) == len(studies) == 1:
        losses = [_Line("loss", _INK, line.curve) for line in losses]
        dice = _label_lines(series[0][2], studies[0])
    last_step = max((curves.last_step for _, _, curves in series), default=0)
    return [
        _line_chart(title, lines, last_step, limits)
        for title, lines, limits in (("Training loss", losses, None), ("Validation Dice", dice, (-0.02, 1.02)))
        if lines
    ]


def _label_lines(curves: Curves, study: Study) -> list[_Line]:
    labels = study.labels or [name for name in curves.dice if name != "mean"]
    shown = labels if 1 < len(labels) <= _MOST_LABEL_CURVES else []
    colours = {label: colour(index) for index, label in enumerate(shown)} | {"mean": _INK}
    return [_Line(name, shade, curves.dice[name]) for name, shade in colours.items() if name in curves.dice]


def _line_chart(title: str, lines: Sequence[_Line], last_step: int, limits: tuple[float, float] | None) -> Chart:
    with _drawing(_PAGE_INCHES / 2, 2.8) as (axes, svg):
        for line in reversed(lines):  # The best run comes first, and lies on top.
            marker = "o" if len(line.curve.steps) <= _MOST_MARKED_POINTS else None
            axes.plot(line.curve.steps, line.curve.values, color=line.colour, lw=1.3, marker=marker, markersize=3)
        axes.set(xlabel="Step", xlim=(0, max(last_step, 1) * 1.02), ylim=limits)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.grid(axis="y")
    return Chart(title, svg.getvalue(), list(dict.fromkeys((line.name, line.colour) for line in lines)))


def spread_by_label(colours: Mapping[Study, str]) -> Chart:
    """A row per label, with a box and a dot per case for each study."""
    scored = [(study, shade) for study, shade in colours.items() if study.scores]
    labels = list(dict.fromkeys(label for study, _ in scored for label in study.labels))
    lane = 0.8 / len(scored)
    as_bitmap = sum(len(study.scores) for study, _ in scored) > _MOST_DOTS
    row_inches = (0.3 if len(labels) <= _MOST_LABEL_CURVES else 0.16) * len(scored) + 0.12
    with _drawing(_PAGE_INCHES, 0.55 + row_inches * len(labels)) as (axes, svg):
        for position, (study, shade) in enumerate(scored):
            for row, label in enumerate(labels):
                dice = [score.dice for score in study.scores if score.label == label and score.dice is not None]
                if dice:
                    centre = row - 0.4 + (position + 0.5) * lane
                    _draw_spread(axes, dice, centre, 0.75 * lane, shade if len(colours) > 1 else colour(row), as_bitmap)
        _name_rows(axes, labels)
    legend = [(study.name, shade) for study, shade in scored] if len(colours) > 1 else []
    return Chart("Dice per case", svg.getvalue(), legend)


def spread_by_study(colours: Mapping[Study, str]) -> Chart:
    """A row per study, with each case's mean over labels."""
    scored = [study for study in colours if study.scores]
    as_bitmap = sum(len(study.cases) for study in scored) > _MOST_DOTS
    with _drawing(_PAGE_INCHES, 0.55 + 0.26 * len(scored)) as (axes, svg):
        for row, study in enumerate(scored):
            if dice := [case.dice for case in study.cases if case.dice is not None]:
                _draw_spread(axes, dice, row, 0.65, colours[study], as_bitmap)
        _name_rows(axes, [study.name for study in scored])
    return Chart("Mean Dice per case", svg.getvalue(), [])


def _name_rows(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), [_tick_text(name) for name in names])
    axes.set(xlabel="Dice", xlim=(-0.01, 1.01), ylim=(len(names) - 0.5, -0.5), xticks=np.linspace(0, 1, 11))
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")


def _draw_spread(axes: Axes, dice: list[float], centre: float, height: float, shade: str, as_bitmap: bool) -> None:
    lower, median, upper = np.percentile(dice, [25, 50, 75])
    heights = centre + np.random.default_rng(0).uniform(-0.4, 0.4, len(dice)) * height
    axes.barh(centre, upper - lower, height, lower, facecolor=(shade, 0.15), edgecolor=shade, linewidth=0.8)
    axes.scatter(dice, heights, s=11, color=shade, alpha=0.75, linewidths=0, rasterized=as_bitmap)
    axes.vlines(median, centre - height / 2, centre + height / 2, color=_INK, linewidth=1.4)


def _tick_text(name: str) -> str:
    # XML cannot hold control characters, and one of them would blank the whole chart.
    text = "".join(character if character.isprintable() else " " for character in name)
    return text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 1] + "…"


@contextmanager
def _drawing(width: float, height: float) -> Iterator[tuple[Axes, io.BytesIO]]:
    """Axes to draw on, and the buffer that holds their SVG after the block. The user's matplotlibrc has no say."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        figure = Figure(figsize=(width, height))
        svg = io.BytesIO()
        yield figure.add_subplot(), svg
        figure.savefig(svg, format="svg", dpi=200, metadata={"Date": None})
