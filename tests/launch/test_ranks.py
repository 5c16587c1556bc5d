"""Every way to launch either gives each process its true rank, or fails with the fix."""

import sys
from types import ModuleType

import pytest
import torch

from nemo_rl.errors import UserError
from nemo_rl.launch import process_group
from nemo_rl.launch.hpu import HPUAccelerator
from nemo_rl.launch.ranks import detect, place

MEET = {"MASTER_ADDR": "head", "MASTER_PORT": 29500}
SBATCH = {"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_JOB_NUM_NODES": 1}


def srun(tasks, nodes, rank):
    step = {"SLURM_STEP_NUM_TASKS": tasks, "SLURM_STEP_NUM_NODES": nodes, "SLURM_STEP_ID": 0}
    where = {
        "SLURM_PROCID": rank,
        "SLURM_LOCALID": rank % -(-tasks // nodes),
        "SLURM_STEP_NODELIST": "gpu[07-09,12]-ib,cpu3",
    }
    return SBATCH | step | where


def torchrun(tasks, per_node, rank):
    return MEET | {"WORLD_SIZE": tasks, "LOCAL_WORLD_SIZE": per_node, "RANK": rank, "LOCAL_RANK": rank % per_node}


def placed(env, nodes=1, terminal=False):
    env = {name: str(value) for name, value in env.items()}
    return place(detect(env, terminal), 2, nodes, env)


@pytest.mark.parametrize(
    ("env", "nodes", "rank", "spawns"),
    [
        ({}, 1, 0, True),
        ({"RANK": 3}, 1, 0, True),
        (MEET | {"NODE_RANK": 1}, 2, 2, True),
        (torchrun(4, 2, 3), 2, 3, False),
        (srun(1, 1, 0) | torchrun(2, 2, 1), 1, 1, False),
        (srun(4, 2, 3), 2, 3, False),
        (srun(2, 1, 1) | {"RANK": 0}, 1, 1, False),
        (srun(2, 2, 1), 2, 2, True),
        (srun(1, 1, 0), 1, 0, True),
        (SBATCH, 1, 0, True),
        (SBATCH | {"SLURM_NTASKS": 1}, 1, 0, True),
        (SBATCH | {"SLURM_NTASKS": 2}, 1, 0, True),
        (
            MEET | {f"OMPI_COMM_WORLD_{k}": v for k, v in dict(SIZE=4, LOCAL_SIZE=2, RANK=2, LOCAL_RANK=0).items()},
            2,
            2,
            False,
        ),
    ],
)
def test_the_rank_and_who_starts_the_others(env, nodes, rank, spawns):
    rank_info = placed(env, nodes)
    assert (rank_info.rank, rank_info.spawns, rank_info.world) == (rank, spawns, 2 * nodes)


def test_an_interactive_srun_shell_starts_its_own_ranks():
    assert placed(srun(2, 1, 0) | {"SLURM_PTY_PORT": 1}, terminal=True).spawns


def test_slurm_tasks_meet_at_the_first_host():
    first, second = (placed(srun(4, 2, rank), 2) for rank in (0, 3))
    assert (first.address, first.port) == ("gpu07-ib", second.port)


@pytest.mark.parametrize(
    ("env", "nodes", "message"),
    [
        (torchrun(3, 3, 0), 1, "started 3 tasks.*devices=2.*--nproc-per-node=2"),
        (torchrun(1, 1, 0), 1, "started 1 tasks"),
        (srun(4, 1, 0), 1, "started 4 tasks.*devices=2.*--ntasks-per-node=2"),
        (srun(4, 2, 0), 1, "on 2 nodes.*num_nodes=1"),
        (srun(1, 1, 0), 2, "on 1 nodes.*num_nodes=2"),
        (srun(3, 2, 0), 2, "unevenly"),
        (srun(4, 2, 1) | {"SLURM_LOCALID": 0}, 2, "--distribution=block"),
        (SBATCH | {"SLURM_NTASKS": 4}, 1, "4 tasks.*devices=2"),
        (SBATCH | {"SLURM_JOB_NUM_NODES": 2}, 2, "Put srun before it"),
        ({}, 2, "nothing starts the other nodes"),
        ({"NODE_RANK": 0}, 2, "set MASTER_ADDR and MASTER_PORT"),
    ],
)
def test_a_contradiction_names_both_numbers_and_the_fix(env, nodes, message):
    with pytest.raises(UserError, match=message):
        placed(env, nodes)


def test_gaudi_selects_its_own_devices_on_a_stand_in_for_intels_stack(monkeypatch):
    from pytorch_lightning import Trainer

    from nemo_rl import MegatronStrategy

    for name in ("", ".torch", ".torch.core", ".torch.hpu", ".torch.distributed", ".torch.distributed.hccl"):
        module = ModuleType(name)
        module.device_count, module.is_available, module.set_device = lambda: 8, lambda: True, lambda _: None
        monkeypatch.setitem(sys.modules, f"habana_frameworks{name}", module)
    monkeypatch.setenv("PT_HPU_GPU_MIGRATION", "1")
    strategy = Trainer(accelerator=HPUAccelerator(), devices=4, strategy=MegatronStrategy(), logger=False).strategy
    assert strategy.parallel_devices == [torch.device("hpu", n) for n in range(4)]
    assert process_group.backend(strategy.root_device) == "hccl"
