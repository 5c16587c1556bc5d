"""What launchers, old GPUs, slow downloads and the Hub's configs really do, on stand-ins."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import engines
import pytest
import tiny
import torch
from packaging.requirements import Requirement
from transformers import AutoModelForCausalLM

from nemo_rl.engine import kernels
from nemo_rl.engine.kernels.cuda.fused import TritonKernels
from nemo_rl.errors import UserError
from nemo_rl.launch import machine
from nemo_rl.launch.ranks import detect, place
from nemo_rl.launch.settings import TrainerSettings
from nemo_rl.models.pretrained import PretrainedModel

ENROOT = {"WORLD_SIZE": "32", "RANK": "19", "LOCAL_RANK": "3", "MASTER_ADDR": "gpu1", "MASTER_PORT": "29500"}
SRUN = {"SLURM_STEP_NUM_TASKS": "32", "SLURM_STEP_NUM_NODES": "4", "SLURM_PROCID": "19", "SLURM_LOCALID": "3"}


@pytest.mark.parametrize("more", [SRUN, {"SLURM_NNODES": "4"}, {}])
def test_torchruns_variables_without_the_size_of_a_node(more):
    launch = detect(env := ENROOT | more, terminal=False)
    rank_info = place(launch, 8, 4, env)
    assert (rank_info.rank, rank_info.node, rank_info.spawns, rank_info.address) == (19, 2, False, "gpu1")
    assert not more or (launch.per_node, launch.nodes) == (8, 4)  # so that no setting is needed


_SLOW_NODE = """
import datetime, os, sys, time
import pytorch_lightning as pl, torch.distributed as dist
import nemo_rl
from nemo_rl.engine.train import policy
if os.environ.get("RANK") == "1":
    start = policy.WeightInit
    policy.WeightInit = lambda *arguments: (time.sleep(4), start(*arguments))[1]
class Impatient(nemo_rl.SFT):
    def configure_model(self):  # the default group stands in for NCCL's, with a second for its ten minutes
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2))
        super().configure_model()
strategy = nemo_rl.MegatronStrategy(run={"dir": sys.argv[2]})
trainer = pl.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_steps=1, logger=False)
trainer.fit(Impatient(sys.argv[1]), nemo_rl.DataModule(["abc", "de"]))
"""


def test_a_rank_waits_for_one_that_is_still_downloading(models, tmp_path):
    subprocess.run([sys.executable, "-c", _SLOW_NODE, models["gpt2"], tmp_path], check=True)
    assert (tmp_path / "export").exists()


@pytest.mark.parametrize(
    ("capability", "precision"), [((7, 0), "32-true"), ((7, 5), "32-true"), ((8, 0), "bf16-mixed")]
)
def test_a_gpu_with_no_bf16_gets_fp32_and_no_triton(capability, precision, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert machine.find(TrainerSettings(), measured=False).precision == precision
    assert isinstance(kernels.on.__wrapped__(torch.device("cuda", 0)), TritonKernels) == (precision == "bf16-mixed")


def test_a_delta_net_trains_on_hopper_with_a_triton_that_fla_core_refuses(as_on_a_gpu, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr("triton.__version__", "3.6.0")
    monkeypatch.setenv("RANK", "0")
    query, key, value = torch.randn(3, 1, 1, 8, dtype=torch.bfloat16)
    value = value[:, :, None].requires_grad_()
    gates, state = torch.tensor([0.0, 1.0]).view(1, 1, 2, 1), torch.zeros(1, 1, 1, 8, 8)
    as_on_a_gpu.delta_rule(query, key, value, gates, [1], state)[0].sum().backward()
    # From an empty state, one token's output is its value times the scaled cosine of its query and key.
    want = torch.cosine_similarity(query.float(), key.float(), 2) / 8**0.5
    torch.testing.assert_close(value.grad, want.bfloat16().expand_as(value))
    assert "with Triton 3.6.0" in capsys.readouterr().out


def with_fields(base, folder, fields):
    config = Path(shutil.copytree(base, folder / "model"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    return str(config.parent)


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_a_config_field_that_transformers_ignores_is_ignored(family, models, tmp_path):
    harmless = {"predict_special_tokens": True, "num_beams": 4, "trained_by": "someone", "quantization_config": None}
    path, batch = with_fields(models[family], tmp_path, harmless), engines.ragged(len(tiny.TOKENS))
    model = AutoModelForCausalLM.from_pretrained(models[family])
    want = torch.cat([engines.logprobs(model, episode) for episode in batch.episodes])
    torch.testing.assert_close(engines.build(path).score([batch])["logprobs"][batch.mask], want, atol=1e-5, rtol=0)


def test_all_fields_that_would_change_the_model_are_named_at_once(models, tmp_path):
    with pytest.raises(UserError, match="'is_causal' and 'attention_chunk_size' is not understood"):
        PretrainedModel(with_fields(models["llama"], tmp_path, {"is_causal": False, "attention_chunk_size": 4}))


def test_the_versions_of_transformers_that_lose_spaces_are_excluded():
    (wanted,) = re.findall(r'"(transformers[<>=].*?)"', (Path(__file__).parents[2] / "setup.py").read_text())
    assert [Requirement(wanted).specifier.contains(version) for version in ("5.22.1", "5.22.2")] == [False, True]
