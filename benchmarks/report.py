"""Tables and a chart, from the results alone."""

import math
import statistics
from pathlib import Path

from sections import OPTIMALITY

# Adam's first update is the gradient's sign, which magnifies rounding in the second loss.
_TOLERANCES = {"loss": 1e-4, "grad_norm": 1e-3, "second_loss": 1e-3}
_LABELS = {"peer": "Peer", "same": "Ours, peer's matrix library", "ours": "Ours, defaults"}


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 1000 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def table(rows: list[dict]) -> str:
    names = [
        name for name in dict.fromkeys(x for row in rows for x in row) if any(row.get(name) is not None for row in rows)
    ]
    cells = [names, *([_cell(row.get(name)) for name in names] for row in rows)]
    widths = [max(3, *(len(line[n]) for line in cells)) for n in range(len(names))]
    right = [any(isinstance(row.get(name), int | float) for row in rows) for name in names]
    cells.insert(1, ["-" * (width - number) + ":" * number for width, number in zip(widths, right, strict=True)])
    align = [f"{{:{'>' if number else '<'}{width}}}" for width, number in zip(widths, right, strict=True)]
    return "\n".join(f"| {' | '.join(align)} |".format(*line) for line in cells)


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None


def _figures(name: str, results: dict) -> dict:
    """A workload's sides, with any outside peer, and its floor."""
    row, outside = results["steps"][name], results.get("outside", {})
    sides = {side: dict(row.get(side) or {}) for side in _LABELS}
    if not sides["peer"] and name in outside.get("steps", {}):
        sides["peer"] = outside["steps"][name] | {"name": f"{outside['peer']}*"}
    ours, peer = sides["ours"] or sides["same"], sides["peer"]
    if "longest" in ours and "longest" in peer:  # the sides' samples differ, and `generate` runs as long as its longest
        peer["seconds"] *= ours["longest"] / peer["longest"]
    return sides | {"gflop": ours.get("gflop"), "floor": _ratio(ours.get("gflop"), results["mm_gflops"])}


def _speed(name: str, f: dict) -> dict:
    ours, same, peer = (f[side].get("seconds") for side in ("ours", "same", "peer"))
    return {
        "Workload": name,
        "Peer": f["peer"].get("name", "absent"),
        "Floor, s": f["floor"],
        "Ours, s": ours,
        "Same library, s": same,
        "Peer, s": peer,
        "Ours / floor": _ratio(ours, f["floor"]),
        "Same / floor": _ratio(same, f["floor"]),
        "Peer / ours": _ratio(peer, ours),
        "Peer / same": _ratio(peer, same),
        "Ours, GiB": f["ours"].get("peak_gib"),
        "Peer, GiB": f["peer"].get("peak_gib"),
    }


def _agreement(name: str, f: dict) -> dict:
    mine, peer = [side for side in (f["ours"], f["same"]) if side], f["peer"]
    titles, checks = ("First loss", "Gradient norm", "Second loss"), []
    row = {"Workload": name} | {f"{title}, ours / peer": None for title in titles}
    for key, title in zip(_TOLERANCES, titles, strict=True):
        if mine and mine[0].get(key) is not None and peer.get(key) is not None:
            tolerance = _TOLERANCES[key]
            row[f"{title}, ours / peer"] = f"{mine[0][key]:z.5f} / {peer[key]:z.5f}"
            checks += [math.isclose(side[key], peer[key], rel_tol=tolerance, abs_tol=tolerance / 10) for side in mine]
    if mine and "greedy" in peer:
        checks = [a == b for side in mine for a, b in zip(side["greedy"], peer["greedy"], strict=True)]
        row["First loss, ours / peer"] = f"{statistics.mean(checks):.0%} of greedy completions equal"
    return row | {"Agree": "not compared" if not checks else "yes" if all(checks) else "NO"}


def _profile(name: str, f: dict, about: str) -> dict:
    ours = f["ours"] or f["same"]
    phases = {key: value for key, value in ours.get("profile", {}).items() if key != "step"}
    other = {"other": ours["seconds"] - sum(phases.values())} if phases else {}
    return {"Workload": name, "A step": about, "GFLOP": f["gflop"]} | phases | other


def _walks(name: str, runs: list[dict]) -> list[dict]:
    """A seed that fell short counts with the time it had, so a median with one is a lower bound."""
    rows = []
    for algorithm in dict.fromkeys(run["algorithm"] for run in runs):
        seeds = [run for run in runs if run["algorithm"] == algorithm]
        reached = f"{sum(round(run['optimality'], 6) >= OPTIMALITY for run in seeds)} of {len(seeds)}"
        medians = {
            f"Median {x}, s": statistics.median(run[f"{x}_seconds"] for run in seeds) for x in ("training", "process")
        }
        rows.append({"Algorithm": algorithm, "Side": name, f"Reached {OPTIMALITY}": reached} | medians)
    return rows


def markdown(results: dict) -> str:
    figures, outside = {name: _figures(name, results) for name in results["steps"]}, results.get("outside", {})
    speed = [_speed(name, f) for name, f in figures.items()]
    ratios = {key: [row[key] for row in speed if row[key]] for key in ("Peer / ours", "Peer / same")}
    means = {key: statistics.geometric_mean(values) for key, values in ratios.items() if values}
    tables = {
        "steps": [*speed, {"Workload": "Geometric mean", **means}] if means else speed,
        "agreement": [_agreement(name, f) for name, f in figures.items()],
        "our seconds by phase": [_profile(name, f, results["steps"][name]["about"]) for name, f in figures.items()],
        **results["sections"],
    }
    if "walks" in tables:
        tables["walks"] = _walks("ours", tables["walks"]) + _walks(f"{outside.get('peer')}*", outside.get("walks", []))
    parts = [f"{results['machine']}; `torch.mm` at {results['mm_gflops']:,.0f} GFLOP/s."]
    parts += ["A smoke test: the figures mean nothing."] * results["smoke"]
    parts += [f"Merged from {len(results['commands'])} runs."] * (len(results["commands"]) > 1)
    if outside:
        parts.append(f"\\* Measured apart: {outside['peer']}, with `torch.mm` at {outside['mm_gflops']:,.0f} GFLOP/s.")
    parts += [f"## {title.capitalize()}\n\n{table(rows)}" for title, rows in tables.items() if rows]
    parts += [f"FAILED: {name}" for name in results["failures"]]
    return "\n\n".join(parts) + "\n"


def chart(results: dict, folder: Path) -> None:
    from matplotlib.figure import Figure

    figures = {name: f for name in results["steps"] if (f := _figures(name, results))["floor"]}
    if not figures:
        return
    figure = Figure(figsize=(10, 1.5 + 0.5 * len(figures)), layout="constrained")
    times, memory = figure.subplots(1, 2, sharey=True, width_ratios=(2, 1))
    for offset, (side, colour) in enumerate(zip(_LABELS, ("#999999", "#56b4e9", "#0060a0"), strict=True)):
        rows = [(n + 0.28 * (offset - 1), f[side], f["floor"]) for n, f in enumerate(figures.values()) if f[side]]
        if rows:
            places = [place for place, _, _ in rows]
            bars = times.barh(
                places, [x["seconds"] / floor for _, x, floor in rows], 0.27, color=colour, label=_LABELS[side]
            )
            times.bar_label(bars, [f"{x['seconds']:.3g} s" for _, x, _ in rows], padding=2, fontsize=7)
            bars = memory.barh(places, [x["peak_gib"] for _, x, _ in rows], 0.27, color=colour)
            memory.bar_label(bars, fmt="%.1f", padding=2, fontsize=7)
    times.axvline(1, color="black", linewidth=0.8, linestyle="--", label="Floor")
    times.set_yticks(
        range(len(figures)), [f"{name}\n{f['peer'].get('name', 'no peer')}" for name, f in figures.items()]
    )
    times.set(xlabel="A step's time over the floor (shorter is better)", ylim=(len(figures) - 0.5, -0.5))
    memory.set_xlabel("Peak memory, GiB")
    for axes in (times, memory):
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    for suffix in ("png", "svg"):
        figure.savefig(folder / f"chart.{suffix}", dpi=130)
