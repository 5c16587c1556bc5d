"""Starting the other ranks of a node, by running this process's own command again."""

import atexit
import os
import signal
import subprocess
import sys
from dataclasses import replace

from lightning_fabric.plugins.environments.lightning import find_free_network_port

from nemo_rl.errors import UserError
from nemo_rl.launch.ranks import RankInfo
from nemo_rl.launch.signals import SIGNALS
from nemo_rl.processes import die_with_parent


def tie_to_parent() -> None:
    """For a child process, before it runs its command."""
    die_with_parent()
    for number in SIGNALS:  # until it has its own handlers; its parent hears them meanwhile
        signal.signal(number, signal.SIG_IGN)


def spawn(rank_info: RankInfo) -> tuple[RankInfo, list[subprocess.Popen[bytes]]]:
    script = getattr(sys.modules["__main__"], "__file__", None)
    if not (script and os.path.exists(script)) and "-c" not in sys.orig_argv:
        raise UserError("several devices need a script, which each rank runs; a notebook or shell can use one")
    rank_info = replace(rank_info, port=rank_info.port or find_free_network_port())
    children = []
    for local in range(1, rank_info.devices):
        variables = {
            "MASTER_ADDR": rank_info.address,
            "MASTER_PORT": rank_info.port,
            "WORLD_SIZE": rank_info.world,
            "LOCAL_WORLD_SIZE": rank_info.devices,
            "RANK": rank_info.rank + local,
            "LOCAL_RANK": local,
        }
        env = os.environ | {name: str(value) for name, value in variables.items()}
        command = [sys.executable, *sys.orig_argv[1:]]
        child = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, preexec_fn=tie_to_parent)  # noqa: PLW1509
        children.append(child)
        atexit.register(child.wait)
    return rank_info, children
