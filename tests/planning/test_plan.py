"""`nemo-rl plan` against what a run really allocates."""

import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import jobs
import pytest
import tiny
import torch
from cases import case
from commands import compose
from runs import command

from nemo_rl import cli
from nemo_rl.cli.job import Job
from nemo_rl.data.store import Lengths
from nemo_rl.errors import UserError
from nemo_rl.launch.machine import Machine
from nemo_rl.models.layout import Layout
from nemo_rl.planning.memory import Estimate

pytestmark = pytest.mark.usefixtures("elsewhere")
LLAMA_8B = {"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
LLAMA_8B |= {
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


@pytest.mark.parametrize(
    "parallel", [{"tensor": 2}, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ({"pipeline": 2}, {}))]
)
def test_parameters_and_their_state_are_counted_exactly(parallel, models, tmp_path):
    names = ["ilql", "ilql_full", "ppo_lora_top", "ppo_critic", "dpo", "reward", "gkd"]
    precisions = dict(zip(names, ["bf16-mixed"] + ["bf16-mixed", "32-true"] * 3, strict=True))
    work = {
        n: case(n, models, parallel=parallel, trainer={"precision": precisions[n], "max_steps": 1}, count=True)
        for n in names
    }
    jobs.launch([(job, tmp_path / name) for name, job in work.items()], 2, tmp_path)
    for name, job in work.items():
        layout = Layout(**parallel)
        machine = Machine("cpu", 2, 1, precisions[name], 1 << 40)
        estimate = Estimate(jobs.make(job), machine, layout, Lengths(1, 2, 1, 2), 1, None)
        ranks = [Counter(json.loads((tmp_path / name / f"bytes_{rank}.json").read_text())) for rank in (0, 1)]
        for part in ("weights", "gradients", "optimizer", "reference", "heads", "other models"):
            planned = [estimate.stages[rank % layout.pipeline][part] for rank in (0, 1)]
            found = [rank[part] for rank in ranks]
            # Replicas share each state, and the cut between them falls where Megatron's buffer is even.
            assert (found == planned) if parallel else (sum(found) == sum(planned)), (name, part)
        stored = sum(x.nbytes for key, x in jobs.saved(tmp_path / name, 1).items() if not key.startswith("memo/"))
        assert estimate.checkpoint_bytes == stored


@pytest.fixture
def large():
    Path("8b").mkdir()
    Path("8b/config.json").write_text(json.dumps(LLAMA_8B))
    return ["algorithm=dpo", "model.path=8b", "trainer.devices=8", "batch.size=128"]


def test_a_config_alone_is_enough_to_plan_for_devices_that_are_not_here(large, capsys):
    cli.main(["plan", *large, "plan.device=h100"])
    text = capsys.readouterr().out
    # 8,030,261,248 parameters: 2 bytes each, and 12 in a checkpoint.
    assert re.search(r"weights\W+15\.0 ", text) and "89.7 GiB a checkpoint" in text
    options = re.findall(r"([\d.]+) GiB, time x([\d.]+): (.*)", text)
    assert len(options) > 2 and all(float(size) < 0.9 * 79.2 for size, _, _ in options)
    assert options[0][2].startswith("parallel.tensor=1 parallel.pipeline=1 ")
    assert [cost for _, cost, _ in options[1:]] == sorted(cost for _, cost, _ in options[1:])
    assert "It fits" in text and options[0][2].endswith(re.search("Memory +(.*)", text)[1])
    cli.main(["plan", *large, "plan.gib=40"])
    chosen = re.search(r"tensor (\d) x pipeline (\d)", text := capsys.readouterr().out).groups()
    assert "It fits" in text and chosen != ("1", "1")
    cli.main(["plan", *large, "plan.gib=40", "parallel=dp"])
    assert "This would fit: parallel.tensor={} parallel.pipeline={}".format(*chosen) in capsys.readouterr().out
    cli.main(["plan", *large, "plan.gib=8"])
    assert "No layout fits" in capsys.readouterr().out
    assert not Path("runs").exists()


def test_the_steps_are_the_runs(models, capsys):
    rows = tiny.write_jsonl(Path("rows.jsonl"), tiny.answered(21))
    job = [
        "algorithm=kto",
        f"model.path={models['gpt2']}",
        f"data.train={rows}",
        "batch.size=4",
        "trainer.max_epochs=2",
    ]
    cli.main(["plan", *job])
    assert "12 steps, 6 an epoch" in capsys.readouterr().out
    cli.main(["train", *job, "run.dir=run", "parallel=auto", "logger=none"])
    assert jobs.metrics(Path("run"))[-1]["step"] == 12


def test_a_run_that_cannot_fit_is_refused_before_its_weights_are_read(models, monkeypatch):
    monkeypatch.setattr("nemo_rl.launch.machine.memory", lambda kind, devices: 1 << 20)
    monkeypatch.setattr("nemo_rl.engine.train.policy.WeightInit", None)
    with pytest.raises(UserError, match=r"cannot fit: a rank needs about .* No layout fits"):
        jobs.fit(case("sft", models), "run")


def test_auto_splits_a_model_that_one_device_cannot_evaluate(large, monkeypatch):
    monkeypatch.setattr("nemo_rl.launch.machine.memory", lambda kind, devices: 40 << 30)
    layout = Job(compose([*large, "parallel=auto", "trainer.accelerator=cpu", "trainer.max_steps=0"])).layout
    assert layout.tensor * layout.pipeline >= 4


_SMALL_DEVICES = """
import sys
from nemo_rl import cli
from nemo_rl.launch import machine
from nemo_rl.planning import memory
machine.memory, memory._RUNTIME["cpu"] = lambda kind, devices: 1_300_000, 0
cli.main(sys.argv[1:])
"""


def test_a_run_with_no_layout_splits_the_model_if_it_must_and_trains_the_same(models):
    job = [*command(models), "optim.eps=1e-3"]
    text = subprocess.check_output([sys.executable, "-c", _SMALL_DEVICES, *job, "trainer.devices=2"], text=True)
    assert re.search(r"(tensor 2 x pipeline 1|tensor 1 x pipeline 2) x data 1.\nPlanned at .* batch.max_tokens=", text)
    cli.main([*job, "run.dir=whole"])
    torch.testing.assert_close(jobs.saved(Path("run"), 3), jobs.saved(Path("whole"), 3), atol=1e-5, rtol=0)


_LOADING = """
import sys, nemo_rl, nemo_rl.engine.train.policy, pytorch_lightning as pl
def peak():  # `ru_maxrss` would start from the parent's
    return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
class Watch(nemo_rl.SFT):
    def configure_model(self):
        before = peak()
        super().configure_model()
        open(f"grew_{self.global_rank}", "w").write(str(peak() - before))
strategy = nemo_rl.MegatronStrategy(tensor=2, pipeline=2)
trainer = pl.Trainer(strategy=strategy, accelerator="cpu", devices=4, max_steps=0, logger=False)
trainer.fit(Watch(sys.argv[1], generation={"max_new_tokens": 1}), nemo_rl.DataModule(eval=["a"]))
"""


@pytest.mark.exhaustive
def test_no_rank_holds_the_whole_model_while_it_loads(tmp_path):
    path = tiny.save_model(tmp_path / "model", "llama", hidden_size=1024, intermediate_size=4096, num_hidden_layers=6)
    subprocess.run([sys.executable, "-c", _LOADING, path], check=True)
    whole = Path(path, "model.safetensors").stat().st_size
    grown = [1024 * int(file.read_text()) / whole for file in tmp_path.glob("grew_*")]
    assert len(grown) == 4 and all(0.2 < share < 0.4 for share in grown), grown
