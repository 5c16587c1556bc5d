"""Curves as inline SVG. Matplotlib draws only numbers: names go into the HTML, where they are plain text."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from markupsafe import Markup

from nemo_rl.page.run import RunResults

COLORS = ("#1f6fd0", "#e06c00", "#14916b", "#c93a86", "#7a52cc", "#8a6a1c", "#00a0bd", "#cf2e2e", "#5c6673", "#7d9c00")
MAX_CHARTS, MAX_POINTS = 60, 300

_FIRST = ["eval/reward", "rollout/reward", "eval/win_rate", "rollout/kl", "train/kl", "train/loss", "eval/loss"] + [
    f"{split}/{name}"
    for name in ("accuracy", "margin", "chosen_reward", "rejected_reward")
    for split in ("train", "eval")
]
_LAST = ["train/grad_norm", "train/lr", "batch/fill", "time/step"]
# Every run logs these counts. Any other metric of training is its algorithm's own.
_COUNTS = {f"train/{name}" for name in ("episodes", "tokens", "tokens_per_second", "updates", "skipped")}
_FAULTS = ("/unscored", "/cut_share", "/staleness", "/tool_failures", "/tool_results_cut")  # drawn if they ever occur
_INTERVAL, _BASELINE = ("eval/win_rate_low", "eval/win_rate_high"), "eval/baseline_length"
_UNDRAWN = {*_INTERVAL, _BASELINE, "eval/length_max", "eval/unscored", "rollout/length_max"}
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 8,
    "font.sans-serif": ["DejaVu Sans"],
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8ebef",
    "path.simplify": False,
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
    **{f"{axis}tick.color": "#5c6673" for axis in "xy"},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
}


@dataclass
class Chart:
    metric: str
    svg: Markup
    notes: list[str]


def draw_charts(runs: Sequence[RunResults]) -> tuple[list[Chart], list[str]]:
    """The charts, and the metrics that have none."""
    import matplotlib.style

    logged = sorted({metric for run in runs for metric in run.curves})
    own = [
        metric for split in ("eval/", "rollout/", "train/", "experts/") for metric in logged if metric.startswith(split)
    ]
    own = [metric for metric in own if metric not in {*_UNDRAWN, *_COUNTS, *_LAST}]
    own = [metric for metric in own if not (metric.endswith(_FAULTS) and _is_always_zero(metric, runs))]
    wanted = _distinct([metric for metric in dict.fromkeys(_FIRST + own + _LAST) if metric in logged], runs)
    shown = [metric for metric in wanted if metric not in _LAST][: MAX_CHARTS - len(set(wanted) & set(_LAST))]
    shown += [metric for metric in wanted if metric in _LAST]
    with matplotlib.style.context(["default", _STYLE]):  # whatever the user's own matplotlibrc says
        return [_chart(metric, runs) for metric in shown], [metric for metric in logged if metric not in shown]


def _is_always_zero(metric: str, runs: Sequence[RunResults]) -> bool:
    return not any(run.curves[metric][1].any() for run in runs if metric in run.curves)


def _distinct(metrics: Sequence[str], runs: Sequence[RunResults]) -> list[str]:
    """Without those that repeat an earlier one's curves, such as the only part of a reward.

    Two flat curves that agree are a coincidence, unless one metric is a part of the other.
    """
    kept: dict[tuple[bytes, ...], list[str]] = {}
    for metric in metrics:
        curves = [run.curves.get(metric, np.empty((2, 0))) for run in runs]
        equal = kept.setdefault(tuple(curve.tobytes() for curve in curves), [])
        flat = all(len(np.unique(curve[1])) < 2 for curve in curves)
        if not equal or (flat and not any(metric.startswith(f"{other}/") for other in equal)):
            equal.append(metric)
    return [metric for metric in metrics if any(metric in equal for equal in kept.values())]


def thin(curve: np.ndarray) -> np.ndarray:
    """[4, at most MAX_POINTS]: the mean step, and the mean, least and greatest value, of neighbouring points."""
    steps, values = curve
    starts = np.linspace(0, len(steps), min(len(steps), MAX_POINTS), endpoint=False).astype(int)
    known = np.isfinite(values)
    values = np.where(known, values, np.nan)
    with np.errstate(invalid="ignore"):
        mean = np.add.reduceat(np.nan_to_num(values), starts) / np.add.reduceat(known, starts)
    middle = np.add.reduceat(steps, starts) / np.diff(starts, append=len(steps))
    return np.stack([middle, mean, np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)])


def _chart(metric: str, runs: Sequence[RunResults]) -> Chart:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.7, 2.1))
    axes = figure.add_axes((0.135, 0.11, 0.82, 0.81))
    notes: list[str] = []
    for index, run in enumerate(runs):
        if metric in run.curves:
            notes += _draw(axes, metric, run, index)
    if metric == "eval/win_rate":
        axes.axhline(0.5, color="#5c6673", linewidth=0.8, linestyle=":", gid="even")
        axes.update_datalim([(0, 0), (0, 1)])
        axes.autoscale_view()
    end = max(run.curves[metric][0].max(initial=1) for run in runs if metric in run.curves)
    axes.set_xlim(-0.03 * end, 1.03 * end)
    axes.locator_params(axis="x", nbins=5, integer=True, steps=[1, 2, 5, 10])
    axes.locator_params(axis="y", nbins=6, steps=[1, 2, 5, 10])
    axes.ticklabel_format(axis="y", scilimits=(-2, 4))
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    svg = text.getvalue()
    # Matplotlib gives every figure the same ids, and a page must not repeat one.
    return Chart(metric, Markup(svg[svg.index("<svg") :].replace("<g id=", "<g class=")), list(dict.fromkeys(notes)))


def _draw(axes: Any, metric: str, run: RunResults, index: int) -> Iterator[str]:
    """Add one run to a chart, and yield what a reader must know about it."""
    curve, color = run.curves[metric], COLORS[index]
    steps, mean, low, high = thin(curve)
    known = np.pad(np.isfinite(mean), 1)
    dots = (len(steps) <= 30) | ~(known[:-2] | known[2:])  # a point between two gaps has no line to show it
    axes.plot(steps, mean, ".-", color=color, linewidth=1.3, markersize=5, markevery=dots, gid=f"curve-{index}")
    if curve.shape[1] > MAX_POINTS:
        yield f"{run.name}: {curve.shape[1]:,} values as {MAX_POINTS} means."
    if metric == "eval/win_rate" and all(bound in run.curves for bound in _INTERVAL):
        (steps, _, low, _), (_, _, _, high) = (thin(run.curves[bound]) for bound in _INTERVAL)
        if len(steps) == 1:
            axes.vlines(steps, low, high, color=color, alpha=0.3, linewidth=6, gid=f"interval-{index}")
        yield "Band: 95% interval. Dotted: an even match."
    elif curve.shape[1] > MAX_POINTS:
        yield "Band: least to greatest value."
    if (low < high).any():
        axes.fill_between(steps, low, high, color=color, alpha=0.17, linewidth=0, gid=f"band-{index}")
    if metric == "eval/length" and _BASELINE in run.curves:
        axes.plot(*thin(run.curves[_BASELINE])[:2], "_--", color=color, linewidth=1, gid=f"baseline-{index}")
        yield "Dashed: the baseline's length."
    if missing := np.count_nonzero(~np.isfinite(curve[1])):
        yield f"{run.name}: {missing:,} not finite."
