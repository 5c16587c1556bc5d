"""Post-training of language models, on Megatron-Core."""

from importlib import import_module
from typing import Any

from nemo_rl.imports import uncollected

# Imported on first use: the command line must catch signals before PyTorch has loaded.
_HOMES = {
    "train": "api",
    "Algorithm": "algorithms.base",
    "OnlineAlgorithm": "algorithms.online",
    "Referenced": "algorithms.preference",
    "Settings": "settings",
    "Head": "models.spec",
    "ILQL": "algorithms.ilql",
    "PPO": "algorithms.ppo",
    "GRPO": "algorithms.grpo",
    "RLOO": "algorithms.rloo",
    "DAPO": "algorithms.dapo",
    "DrGRPO": "algorithms.dr_grpo",
    "GSPO": "algorithms.gspo",
    "CISPO": "algorithms.cispo",
    "RFT": "algorithms.rft",
    "SFT": "algorithms.sft",
    "Reward": "algorithms.reward",
    "DPO": "algorithms.dpo",
    "IPO": "algorithms.dpo",
    "CPO": "algorithms.cpo",
    "SimPO": "algorithms.cpo",
    "ORPO": "algorithms.orpo",
    "KTO": "algorithms.kto",
    "GKD": "algorithms.gkd",
    "LogCompletions": "run.callbacks",
    "WinRate": "run.callbacks",
    "DataModule": "run.datamodule",
    "MegatronStrategy": "run.strategy",
    "UserError": "errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nemo_rl' has no attribute {name!r}")
    with uncollected():
        return getattr(import_module(f"nemo_rl.{_HOMES[name]}"), name)
