"""A policy on one device, without a training loop around it."""

import os
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist

from nemo_rl.batch import Batch, Episode
from nemo_rl.lightning.settings import ParallelSettings
from nemo_rl.mcore.policy import MegatronPolicy
from nemo_rl.mcore.topology import start
from nemo_rl.models.settings import ModelSettings
from nemo_rl.models.source import Source
from nemo_rl.policy import Blueprint, OptimSettings
from nemo_rl.stopwatch import Stopwatch


def build(path, device="cpu", dtype=torch.float32, max_tokens=4096, model=None, **blueprint):
    plan = Blueprint(Source(path), ModelSettings(path=path, **model or {}), OptimSettings(), **blueprint)
    return host(device, dtype, max_tokens).build_policy(plan)


def host(device="cpu", dtype=torch.float32, max_tokens=4096):
    device, backend = (torch.device("cpu"), "gloo") if device == "cpu" else (torch.device("cuda", 0), "nccl")
    os.environ["RANK"] = "0"
    if dist.is_initialized() and dist.get_backend() != backend:
        dist.destroy_process_group()
    if not dist.is_initialized():
        dist.init_process_group(backend, rank=0, world_size=1, store=dist.HashStore())
    return SimpleNamespace(
        root_device=device,
        dtype=dtype,
        date=None,
        parallel=ParallelSettings(),
        build_policy=lambda plan: MegatronPolicy(
            plan, start(1, 1, False, device), dtype, max_tokens, 0, Stopwatch(device)
        ),
    )


def ids(*tokens):
    return np.array(tokens, np.int32)


def ragged(vocabulary, longest=24, groups=4, stem=0):
    """Groups of 1, 2, 3... replies to a prompt, all of uneven lengths. All start with the same `stem` tokens."""
    rng = np.random.default_rng(0)
    episodes = []
    for size in range(1, groups + 1):
        prompt = np.append(np.arange(3, 3 + stem), rng.integers(3, vocabulary, rng.integers(1, longest)))
        episodes += [Episode.of(prompt, rng.integers(3, vocabulary, rng.integers(1, longest))) for _ in range(size)]
    return Batch.of(episodes)


def logprobs(model, episode, temperature=1.0):
    """Hugging Face's log-probs of the chosen tokens."""
    tokens = torch.tensor(episode.tokens, dtype=torch.int64, device=model.device)
    table = (model(tokens[None]).logits[0].float() / temperature).log_softmax(1)
    return table[episode.actions - 1, tokens[episode.actions]].cpu()


def greedy(model, prompt, count):
    tokens = list(map(int, prompt))
    with torch.no_grad():
        for _ in range(count):
            tokens.append(model(torch.tensor([tokens], device=model.device)).logits[0, -1].argmax().item())
    return tokens[len(prompt) :]
