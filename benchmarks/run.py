"""Measure this package beside its peers, and write results.md, results.json, chart.png and chart.svg.

Needs Linux and matplotlib, and trl and peft for the peer, which on a GPU is faster with liger-kernel. Nothing is
downloaded. Each side is a process with one thread, timed after a short step and a full one. The sides are `ours`,
`same` (ours with the peer's matrix library and allocator) and `peer`. The sections are `steps`, which is
all workloads of a CPU; a GPU's reference jobs, `rollouts` (beside vLLM where that is installed) and `training`; and
`ilql-sft`, `data`, `ranks`, `cluster`, `stalls`, `scale`, `startup`, `walks` and `operators`.

The file for --outside holds the measurements of a peer that cannot run in this environment:

  {"peer": "NAME VERSION", "mm_gflops": the rate of torch.mm in that run,
   "steps": {"WORKLOAD": {"seconds": a step, "peak_gib": ..., and if known "loss", "grad_norm", "second_loss"}},
   "walks": [{"algorithm": "ilql" or "ppo", "seed": ..., "optimality": the last,
              "training_seconds": ..., "process_seconds": ...}]}
"""

import argparse
import json
import platform
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import metadata, util
from pathlib import Path

import report
import steps
import torch
from floor import product_rate
from processes import Failed
from sections import SECTIONS
from transformers.utils import logging
from workloads import WORKLOADS, Bench


def _options() -> argparse.Namespace:
    listing = "\n".join(f"{device} workloads: {' '.join(names)}" for device, names in WORKLOADS.items() if names)
    parser = argparse.ArgumentParser(description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("device", choices=WORKLOADS)
    parser.add_argument("names", nargs="*", help="workloads and sections; by default all")
    parser.add_argument("--sides", nargs="+", choices=steps.SIDES, default=steps.SIDES)
    parser.add_argument("--output", type=Path, default=Path("runs/benchmark"), help="default: %(default)s")
    parser.add_argument("--outside", type=Path, metavar="JSON")
    parser.add_argument("--merge", action="store_true", help="add to the results in the output folder")
    parser.add_argument("--report", action="store_true", help="measure nothing, and redraw the output folder")
    parser.add_argument("--steps", type=int, default=1, help="timed steps of each workload; default: %(default)s")
    parser.add_argument("--smoke", action="store_true", help="tiny models and sizes, to see that it all runs")
    options = parser.parse_intermixed_args()
    known = [*WORKLOADS[options.device], *SECTIONS]
    if unknown := set(options.names) - {"steps", *known}:
        parser.error(f"unknown: {' '.join(unknown)}. Choose among: steps {' '.join(known)}")
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if options.device == "cuda" and not options.report and not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    chosen = {*options.names, *(WORKLOADS[options.device] if "steps" in options.names else ())}
    options.names = [name for name in known if (name in chosen or not chosen) and not options.report]
    if options.device == "cuda" and torch.cuda.device_count() < 2 and "ranks" in options.names:
        options.names.remove("ranks")
        print("Leaving out ranks, which needs two GPUs.", file=sys.stderr)
    return options


def _machine(device: str) -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    hardware = f"One thread of {named[1] if named else platform.machine()}, fp32"
    packages = [name for name in ("torch", "transformers", "trl", "peft", "liger_kernel") if util.find_spec(name)]
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in packages)
    return f"{hardware if device == 'cpu' else torch.cuda.get_device_name() + ', bf16'}; {versions}"


def _starting_results(options: argparse.Namespace) -> dict:
    results = {"device": options.device, "smoke": options.smoke}
    if options.merge or options.report:
        path = options.output / "results.json"
        if not path.exists() or not results.items() <= (results := json.loads(path.read_text())).items():
            sys.exit(f"{path} must hold the results of a run with the same device and --smoke")
    else:
        results |= {"machine": _machine(options.device), "mm_gflops": 0, "commands": []}
        results |= {"steps": {}, "sections": {}, "failures": {}}
    results["commands"] += [] if options.report else [" ".join(sys.argv)]
    return results | ({"outside": json.loads(options.outside.read_text())} if options.outside else {})


@contextmanager
def _part(name: str, results: dict, output: Path) -> Iterator[None]:
    """A part that fails is reported, and does not cost the others."""
    began = time.perf_counter()
    results["failures"].pop(name, None)
    try:
        yield
    except Failed as error:
        results["failures"][name] = str(error)
        print(error, file=sys.stderr)
    print(f"{name}: took {time.perf_counter() - began:.0f} s", file=sys.stderr)
    (output / "results.json").write_text(json.dumps(results, indent=1))


def _measure(name: str, bench: Bench, options: argparse.Namespace, results: dict) -> None:
    results["mm_gflops"] = max(results["mm_gflops"], product_rate(bench.device) / 1e9)
    if name in SECTIONS:
        with _part(name, results, options.output):
            rows = results["sections"][name] = []
            rows.extend(SECTIONS[name](bench))
        return
    work = WORKLOADS[bench.device][name]
    job = bench.job(name, replace(work, steps=1 + options.steps))
    row = results["steps"].setdefault(name, {})
    row["about"] = job.work.about
    for side in steps.SIDES:
        if side in options.sides:
            with _part(f"{name} {side}", results, options.output):
                row.pop(side, None)
                row[side] = steps.measure(job, side)
    shutil.rmtree(job.folder)


def main() -> None:
    options = _options()
    torch.set_num_threads(1)
    logging.disable_progress_bar()
    results = _starting_results(options)
    options.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as home:
        for name in options.names:
            _measure(name, Bench(Path(home), options.device, options.smoke), options, results)
    (options.output / "results.json").write_text(json.dumps(results, indent=1))
    (options.output / "results.md").write_text(text := report.markdown(results))
    print(text)
    report.chart(results, options.output)
    sys.exit(bool(results["failures"]))


if __name__ == "__main__":
    main()
