"""The other sections. Each gives the rows of a table."""

import random
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import preparing
import reference
import shapes
import steps
from processes import OURS, Failed, environment, script, settings, watch
from shapes import text
from workloads import Bench, Job, Workload, append_rows, spread, step_rows

OPTIMALITY = 0.95


def _evaluate(job: Job, name: str, rows: list[dict], *overrides: str) -> dict:
    run = job.folder / name
    data = append_rows(run.with_suffix(".jsonl"), [{"prompt": row["prompt"]} for row in rows])
    command = [*OURS, "eval", "algorithm=grpo", f"model.path={job.folder / 'model'}", f"data.eval={data}"]
    command += [f"generation.max_new_tokens={job.work.max_new_tokens}", "trainer.devices=1", f"run.dir={run}"]
    accelerator = f"trainer.accelerator={'cpu' if job.device == 'cpu' else 'gpu'}"
    return watch([*command, accelerator, *overrides], run, lambda _: True, job.device)[0]


def ilql_sft(bench: Bench) -> Iterator[dict]:
    """A step of ILQL with its defaults, beside one of SFT on the same rows."""
    sizes = {
        "cpu": [("distilgpt2", 16, 15, 127), ("smollm2-135m", 3, 255, 511)],
        "cuda": [("qwen3-1.7b", 32, 63, 1023)],
    }
    for shape, rows, shortest, longest in sizes[bench.device]:
        works = [
            Workload(shape, name, [1] * rows, spread(shortest, longest, rows), steps=4) for name in ("sft", "ilql")
        ]
        sft, ours = (steps.measure(bench.job(f"{shape}-{work.algorithm}", work), "ours") for work in works)
        yield {
            "Rows": works[0].about,
            "SFT, s": sft["seconds"],
            "ILQL, s": ours["seconds"],
            "ILQL / SFT": ours["seconds"] / sft["seconds"],
            "SFT, GiB": sft["peak_gib"],
            "ILQL, GiB": ours["peak_gib"],
        }


def data(bench: Bench) -> Iterator[dict]:
    """Reading and tokenizing chats, with one thread in each process. TRL makes no loss mask, which is its fastest."""
    count, home = 300 if bench.smoke else 100_000, bench.home / "data"
    model = preparing.make_model(home / "model")

    def measure(side: str, path: Path, processes: int) -> dict:
        run = home / f"{side}-{path.stem}-{processes}"
        command = script("preparing", side, model, path, processes, run=run)
        line = watch(command, run, lambda _: True, HF_ASSETS_CACHE=run / "cache")[0]
        stored = sum(file.stat().st_size for file in run.rglob("*") if file.is_file())
        shutil.rmtree(run)
        return line | {"size": stored / path.stat().st_size}

    for rows, answers, processes in ((count, 1, 1), (count, 1, 2), (count // 5, 5, 1), (10 * count, 1, 1)):
        path = preparing.make_chats(home / f"{rows}.jsonl", rows, answers)
        ours = measure("ours", path, processes)
        row = {"Chats": f"{rows:,}", "Trained turns": answers, "Processes": processes, "Ours, s": ours["seconds"]}
        row |= {"Ours, GiB": ours["peak"], "Cache / file": ours["size"]}
        if rows <= count:
            peer = measure("trl", path, processes)["seconds"]
            row |= {"TRL, s": peer, "TRL / ours": peer / ours["seconds"]}
        yield row


def ranks(bench: Bench) -> Iterator[dict]:
    for size, on_cpu, rows, completions in (("small", "llama-quarter", 16, 64), ("large", "llama-half", 32, 256)):
        shape = on_cpu if bench.device == "cpu" else "llama-1b"
        training = bench.job(f"{size}-sft", Workload(shape, "sft", [1] * rows, spread(15, 127, rows), steps=3))
        decoding = bench.job(f"{size}-decode", Workload(shape, "decode", spread(8, 24, completions), (), 1, 32, 1 / 32))
        yield from ({"Work": size} | row for row in _layouts(training, decoding))


def cluster(bench: Bench) -> Iterator[dict]:
    """The host's part of a GRPO step, on one rank of a simulated world."""
    for world, completions in ((64, 1024), (512, 8192)):
        run = bench.home / f"cluster-{world}"
        command = script("cluster", world, completions, 80 if bench.smoke else 8000, run=run)
        line = watch(command, run, lambda _: True)[0]
        yield {
            "Ranks": world,
            "Completions": f"{completions:,}",
            "Mean tokens": f"{line['mean_length']:,.0f}",
            "Host, s": line["seconds"],
            "Peak, GiB": line["peak"],
            "Decoded here": line["decoded"],
            "Received, MB": line["received"] / 1e6,
            "Received / payload": line["received"] / line["payload"],
        }


def stalls(bench: Bench) -> Iterator[dict]:
    """One real rank, and then rank 0 of simulated worlds. A hold is the part of a save that training waits for."""
    model = shapes.build("llama-half" if not bench.smoke else "shallow", bench.home, "cpu")
    for world in (1, 8, 512):
        run = bench.home / f"stalls-{world}"
        line = watch(script("stalls", world, model, run=run), run, lambda _: True)[0]
        yield {
            "Ranks": world,
            "Start-up, s": line["start"],
            "Save, s": line["write_2"],
            "Hold / save": line["hold_2"] / line["write_2"],
            "First hold / save": line["hold_1"] / line["write_1"],
            "Resume, s": line["resume"],
        }
        shutil.rmtree(run)


def _layouts(training: Job, decoding: Job) -> Iterator[dict]:
    alone = None
    for name, layout in {"one rank": "dp", "DP2": "dp", "TP2": "tp2", "PP2": "pp2"}.items():
        overrides = [f"parallel={layout}", f"trainer.devices={2 if alone else 1}"]
        step = steps.measure(training, name, overrides)
        decoded = _evaluate(decoding, name.replace(" ", "-"), step_rows(decoding.work, 2), *overrides)
        seconds = step["seconds"], decoded["time/eval_generation"]
        alone = alone or seconds
        yield {
            "Layout": name,
            "SFT step, s": seconds[0],
            "Training speed-up": alone[0] / seconds[0],
            "Decoding, s": seconds[1],
            "Decoding speed-up": alone[1] / seconds[1],
            "First loss": f"{step['loss']:.5f}",
        }


def _tenfold(what: str, count: int, seconds: list[float], lines: list[dict]) -> dict:
    figures = {"Fewer, s": seconds[0], "Ten times, s": seconds[1], "Ratio": seconds[1] / seconds[0]}
    return {"What": f"{count:,} {what}", **figures, "Fewer, GiB": lines[0]["peak"], "Ten times, GiB": lines[1]["peak"]}


def scale(bench: Bench) -> Iterator[dict]:
    prompts, count = (10, 3) if bench.smoke else (1100, 40)  # the prompts fill every slot
    job = bench.job("scale", Workload("shallow", "sft", [8] * 4, [32] * 4, steps=10 * count))
    rng, run = random.Random(0), job.folder / "steps"
    uneven = [{"prompt": text(rng, 8), "completion": text(rng, rng.randrange(8, 160))} for _ in range(50 * count)]
    data = f"data.train={append_rows(job.folder / 'uneven.jsonl', uneven)}"  # so that every step has new shapes
    command = [*OURS, "train", *settings(job), data, f"run.dir={run}"]
    lines = watch(command, run, lambda line: line["step"] > 10 * count, job.device)
    ends = [lines[count], lines[-1]]
    yield _tenfold("steps", count, [line["at"] - lines[0]["at"] for line in ends], ends)

    sampling = replace(job, work=replace(job.work, max_new_tokens=16))
    asked = [[{"prompt": text(rng, rng.randrange(8, 25))} for _ in range(size)] for size in (prompts, 10 * prompts)]
    ends = [_evaluate(sampling, f"prompts-{len(some)}", some) for some in asked]
    yield _tenfold("prompts", prompts, [line["time/eval"] for line in ends], ends)


def startup(bench: Bench) -> Iterator[dict]:
    train = ["train", "algorithm=ilql"]
    mistakes = [([*train, "task=randomwalks", f"{key}=1"], key) for key in ("optim.rate", "algorithm.tau")]
    for arguments, expected in ((["--help"], "train"), *mistakes, (train, "model.path")):
        seconds = []
        for _ in range(1 if bench.smoke else 3):
            began = time.perf_counter()
            done = subprocess.run([*OURS, *arguments], env=environment(), capture_output=True, text=True, check=False)
            seconds.append(time.perf_counter() - began)
            if expected not in done.stdout + done.stderr:
                raise Failed(done.stderr)
        yield {"Command": f"`nemo-rl {' '.join(arguments)}`", "Seconds": statistics.median(seconds)}


def walks(bench: Bench) -> Iterator[dict]:
    """A row for each seed, with the task's own model and recipe. Training includes the evaluations after step 0."""
    for algorithm, every, limit in (("ilql", 10, 200), ("ppo", 5, 60)):  # a PPO step has four updates
        last = every if bench.smoke else limit
        for seed in range(1 if bench.smoke else 5):
            run = bench.home / f"walks-{algorithm}-{seed}"
            command = [*OURS, "train", f"algorithm={algorithm}", "task=randomwalks", f"run.seed={seed}"]
            command += [f"run.eval_every={every}", f"trainer.max_steps={limit}", f"run.dir={run}"]
            command += ["trainer.devices=1", f"trainer.accelerator={'cpu' if bench.device == 'cpu' else 'gpu'}"]
            # PPO is judged on samples, as in trlx: its starting model's greedy walks are nearly good enough already.
            command += ["generation.eval.temperature=1"] * (algorithm == "ppo")
            start, *_, end = watch(
                command, run, lambda x, last=last: x["step"] == last or x.get("eval/optimality", 0) >= OPTIMALITY
            )
            times = {"training_seconds": end["at"] - start["at"], "process_seconds": end["at"]}
            yield {"algorithm": algorithm, "seed": seed, "optimality": end["eval/optimality"], **times}


def operators(bench: Bench) -> Iterator[dict]:
    sizes = {"sft": (spread(8, 64, 8),), "dpo": (spread(8, 64, 16),), "decode": ((), 1, 16)}
    jobs = [
        bench.job(f"operators-{x}", Workload("narrow", x, spread(4, 32, 8), *rest, steps=2))
        for x, rest in sizes.items()
    ]
    run = bench.home / "operators"
    for line in watch(script("operators", jobs, run=run), run, lambda line: not line)[:-1]:
        yield {name: value for name, value in line.items() if name not in ("at", "peak")}


SECTIONS = {
    section.__name__.replace("_", "-"): section
    for section in (
        reference.rollouts,
        reference.training,
        ilql_sft,
        data,
        ranks,
        cluster,
        stalls,
        scale,
        startup,
        walks,
        operators,
    )
}
