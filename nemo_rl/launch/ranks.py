"""Which rank this process is, however it was launched, and whether it must start the others."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from nemo_rl.errors import UserError


@dataclass(frozen=True)
class Launch:
    """What a launcher says about this process. With none, it is the only process on its node."""

    name: str = "python"
    tasks: int = 1
    nodes: int | None = None
    node: int = 0
    local: int = 0
    rank: int | None = None
    per_node: int = 1


@dataclass(frozen=True)
class RankInfo:
    devices: int
    nodes: int
    node: int
    local: int
    spawns: bool  # whether this process starts the other ranks of its node
    address: str
    port: int | None

    @property
    def rank(self) -> int:
        return self.node * self.devices + self.local

    @property
    def world(self) -> int:
        return self.nodes * self.devices


def detect(env: Mapping[str, str], terminal: bool) -> Launch:
    """`terminal` is whether standard input is one: that tells an `srun --pty` shell from a task."""

    def even(name: str, tasks: int, per_node: int, rank: str, local: str) -> Launch:
        if tasks % per_node:
            raise UserError(f"{name} started {tasks} tasks, unevenly over the nodes. Give each node the same number.")
        return Launch(
            name, tasks, tasks // per_node, int(env[rank]) // per_node, int(env[local]), int(env[rank]), per_node
        )

    # Enroot's hook copies Slurm's numbers into torchrun's variables, and may leave out the size of a node.
    copied = "LOCAL_WORLD_SIZE" not in env and "SLURM_STEP_NUM_TASKS" in env
    if {"WORLD_SIZE", "RANK", "LOCAL_RANK"} <= env.keys() and not copied:
        tasks, nodes = int(env["WORLD_SIZE"]), int(env.get("SLURM_NNODES") or env.get("SLURM_JOB_NUM_NODES") or 1)
        per_node = int(env.get("LOCAL_WORLD_SIZE", 0)) or -(-tasks // nodes)
        return even("torchrun", tasks, per_node, "RANK", "LOCAL_RANK")
    shell = terminal and "SLURM_PTY_PORT" in env
    if int(env.get("OMPI_COMM_WORLD_SIZE", 1)) > 1:
        tasks, per_node = int(env["OMPI_COMM_WORLD_SIZE"]), int(env["OMPI_COMM_WORLD_LOCAL_SIZE"])
        return even("mpirun", tasks, per_node, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")
    if "SLURM_STEP_NUM_TASKS" in env and not shell:
        tasks = int(env["SLURM_STEP_NUM_TASKS"])
        return even("srun", tasks, -(-tasks // int(env["SLURM_STEP_NUM_NODES"])), "SLURM_PROCID", "SLURM_LOCALID")
    if "SLURM_JOB_ID" in env and not terminal:
        return Launch("sbatch", int(env.get("SLURM_NTASKS", 1)), int(env.get("SLURM_JOB_NUM_NODES", 1)))
    return Launch(node=int(env.get("NODE_RANK", 0)))


def place(launch: Launch, devices: int, nodes: int, env: Mapping[str, str]) -> RankInfo:
    if launch.name == "torchrun" and "LOCAL_WORLD_SIZE" not in env and launch.tasks == devices * nodes:
        launch = replace(launch, nodes=nodes, per_node=devices, node=(launch.rank or 0) // devices)  # it did not say
    wanted = f"trainer.devices={devices} and trainer.num_nodes={nodes} make {devices * nodes} ranks"
    if launch.name == "sbatch" and max(nodes, launch.nodes or 1) > 1:
        raise UserError(
            f"the job has {launch.nodes} nodes and {wanted}, but this command runs on one node alone. "
            "Put srun before it."
        )
    if launch.name == "sbatch" and launch.tasks not in (1, devices):
        raise UserError(
            f"the job has {launch.tasks} tasks, but {wanted}. Use --ntasks-per-node={devices}, "
            f"or set trainer.devices={launch.tasks}."
        )
    # One srun or mpirun task a node starts the rest, as plain python does. torchrun starts them all.
    spawns = launch.per_node == 1 and launch.name != "torchrun"
    if launch.rank is not None and (launch.nodes != nodes or not (spawns or launch.per_node == devices)):
        flags = {
            "torchrun": f"--nnodes={nodes} --nproc-per-node={devices}",
            "srun": f"--nodes={nodes} --ntasks-per-node={devices}",
            "mpirun": f"-n {devices * nodes} --map-by ppr:{devices}:node",
        }
        raise UserError(
            f"{launch.name} started {launch.tasks} tasks on {launch.nodes} nodes, but {wanted}. Use "
            f"{flags[launch.name]}, or set trainer.devices={launch.per_node} trainer.num_nodes={launch.nodes}."
        )
    if launch.rank is not None and launch.rank % launch.per_node != launch.local:
        raise UserError(f"{launch.name} must give each node consecutive ranks; for srun, use --distribution=block")
    address, port = env.get("MASTER_ADDR"), int(env.get("MASTER_PORT", 0)) or None
    if launch.name == "srun" and launch.tasks > 1:
        address = address or (_first_host(env["SLURM_STEP_NODELIST"]) if nodes > 1 else None)
        port = port or 15000 + (int(env["SLURM_JOB_ID"]) * 7 + int(env["SLURM_STEP_ID"])) % 15000
    if nodes > 1 and launch.rank is None and ("NODE_RANK" not in env or launch.node >= nodes):
        raise UserError(
            f"{wanted}, but nothing starts the other nodes. Use srun or torchrun, or run the command on each "
            f"node with NODE_RANK (0 to {nodes - 1}), MASTER_ADDR and MASTER_PORT set."
        )
    if (nodes > 1 and not address) or (not port and (nodes > 1 or (devices > 1 and not spawns))):
        raise UserError("the ranks cannot find each other: set MASTER_ADDR and MASTER_PORT for all of them")
    node = launch.node if nodes > 1 else 0
    return RankInfo(devices, nodes, node, launch.local, spawns and devices > 1, address or "127.0.0.1", port)


def _first_host(nodes: str) -> str:
    """The first of a Slurm host list such as `gpu[07-09,12],cpu3`. Containers have no `scontrol` to ask."""
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", nodes).split(",")[0]
