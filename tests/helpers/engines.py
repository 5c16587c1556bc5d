"""A policy on one device, without a training loop around it."""

import os
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist

from nemo_rl.data.rows import Row
from nemo_rl.engine.parallel.topology import start
from nemo_rl.engine.train.policy import MegatronPolicy
from nemo_rl.models.layout import Layout
from nemo_rl.models.optim import OptimSettings
from nemo_rl.models.pretrained import PretrainedModel
from nemo_rl.models.settings import ModelSettings
from nemo_rl.models.spec import ModelSpec
from nemo_rl.rollout.loop import RolloutLoop
from nemo_rl.rollout.trajectory import RolloutGroup
from nemo_rl.run.stopwatch import Stopwatch
from nemo_rl.types.batch import Batch
from nemo_rl.types.context import RunContext
from nemo_rl.types.episode import Episode
from nemo_rl.types.sampler import CacheDemand, random_seeds


def build(path, device="cpu", dtype=torch.float32, max_tokens=4096, model=None, **options):
    spec = ModelSpec(PretrainedModel(path), ModelSettings(path=path, **model or {}), OptimSettings(), **options)
    return context(device, dtype, max_tokens).build_policy(spec)


def context(device="cpu", dtype=torch.float32, max_tokens=4096):
    device, backend = (torch.device("cpu"), "gloo") if device == "cpu" else (torch.device("cuda", 0), "nccl")
    os.environ["RANK"] = "0"
    if dist.is_initialized() and dist.get_backend() != backend:
        dist.destroy_process_group()
    if not dist.is_initialized():
        dist.init_process_group(backend, rank=0, world_size=1, store=dist.HashStore())
    topology, timer = start(Layout(), device), Stopwatch(device)

    def build_policy(spec):
        return MegatronPolicy(spec, topology, dtype, spec.fastest_choice(device.type, max_tokens), 0, timer)

    return RunContext(0, None, 0, 0, False, device, dtype, Layout(), topology.world, timer, build_policy)


def ranks_in_turn(size):
    """Does the work of that many ranks, one after the other."""
    return SimpleNamespace(size=size, map=lambda function, items: [function(x) for x in items], share_arrays=dict)


def generate(policy, prompts, sampling):
    seeds = random_seeds((0,), len(prompts))
    return decode(policy, prompts, seeds, sampling)[0]


def decode(policy, prompts, seeds, sampling, quota=None):
    """The trajectories, and the forward passes that they took."""
    groups = [RolloutGroup.of(Row("", "", prompt), [seed]) for prompt, seed in zip(prompts, seeds, strict=True)]
    longest = max(map(len, prompts)) + sampling.max_new_tokens
    with policy.decoding(sampling, CacheDemand(len(groups), longest, longest)) as sampler:
        loop = RolloutLoop(sampler, policy.stage.topology.world, policy.replicas, sampling.max_new_tokens)
        loop.add(groups)
        while loop.running:
            loop.run(quota)
        passes = loop.share()
    return [group.trajectories[0] for group in groups], passes


def ids(*tokens):
    return np.array(tokens, np.int32)


def ragged(vocabulary, longest=24, groups=4, prefix=0):
    """Groups of 1, 2, 3... completions to a prompt, all of uneven lengths. All start with the same `prefix` tokens."""
    rng = np.random.default_rng(0)
    episodes = []
    for size in range(1, groups + 1):
        prompt = np.append(np.arange(3, 3 + prefix), rng.integers(3, vocabulary, rng.integers(1, longest)))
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


def random_episodes(rng):
    system = rng.integers(0, 50, rng.choice([1, 40]))
    prompts = [np.r_[system, rng.integers(0, 50, rng.choice([0, rng.integers(30)]))] for _ in range(rng.integers(1, 6))]
    episodes = []
    for _ in range(rng.integers(1, 30)):
        episode = Episode.of(prompts[rng.integers(len(prompts))], rng.integers(0, 50, rng.integers(1, 40)))
        inner = episode.actions[1:-1]
        episode.loss_mask[inner] = rng.random(len(inner)) < 0.7  # further turns
        episodes.append(Episode(episode.tokens, episode.loss_mask))
    return episodes
