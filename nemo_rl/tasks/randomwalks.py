"""Find shortest paths from random walks: the task of Decision Transformer (Chen et al. 2021), on trlx's graph."""

import random
from pathlib import Path
from typing import Any

import torch

from nemo_rl import storage
from nemo_rl.models.architecture import Architecture
from nemo_rl.models.config import describe
from nemo_rl.tasks import Task

_EDGES = (
    "a:a b:dju c:ekor d:alt e:bs f:dhim g:cqru h:c i:dh j:n k:bgjn l:b m:befghs n:ab o:r p:ju q:fj r:gjo s:du t:k u:bis"
)
GRAPH = dict(entry.split(":") for entry in _EDGES.split())
GOAL, LONGEST = "a", 10
STARTS = [node for node in GRAPH if node != GOAL]

_END = "<end>"
_CONFIG = {
    "model_type": "gpt2",
    "vocab_size": len(GRAPH) + 1,
    "n_positions": 16,
    "n_embd": 96,
    "n_layer": 4,
    "n_head": 12,
    "bos_token_id": len(GRAPH),
    "eos_token_id": len(GRAPH),
}


def _shortest() -> dict[str, int]:
    """Nodes on the shortest path from each node, both ends counted."""
    lengths = {GOAL: 1}
    for length in range(2, len(GRAPH)):
        lengths |= {node: length for node in GRAPH if node not in lengths and lengths.keys() & set(GRAPH[node])}
    return lengths


_SHORTEST = _shortest()


def optimality(samples: list[str]) -> list[float]:
    """1 for a shortest path, down to 0 for a walk that leaves the graph or does not arrive in time."""
    scores = []
    for walk in samples:
        length = walk.find(GOAL) + 1
        valid = 0 < length <= LONGEST and all(walk[n + 1] in GRAPH[walk[n]] for n in range(length - 1))
        scores.append((LONGEST - length) / (LONGEST - _SHORTEST[walk[0]]) if valid else 0.0)
    return scores


def walks(count: int = 1000) -> list[str]:
    choose = random.Random(0).choice
    made = []
    for _ in range(count):
        walk = choose(STARTS)
        while walk[-1] != GOAL and len(walk) < LONGEST:
            walk += choose(GRAPH[walk[-1]])
        made.append(walk)
    return made


class RandomWalks(Task):
    def train(self, home: Path, model: str, reward: Any, online: bool, device: torch.device) -> list[Any]:
        if online:
            return self.eval()
        data = walks()
        return [
            {"prompt": walk[0], "completion": walk[1:], "reward": r}
            for walk, r in zip(data, optimality(data), strict=True)
        ]

    def eval(self) -> list[Any]:
        return [{"prompt": node} for node in STARTS]

    def architecture(self) -> Architecture:
        return describe(_CONFIG)

    def model(self, home: Path, seed: int, online: bool) -> str:
        """A small GPT-2: random for offline training, and for online training first taught to walk at random."""
        folder = home / f"{'walker' if online else 'untrained'}-{seed}"
        if not folder.exists():
            from transformers import AutoConfig, AutoModelForCausalLM

            torch.manual_seed(seed)
            model, tokenizer = (AutoModelForCausalLM.from_config(AutoConfig.for_model(**_CONFIG)).eval(), _tokenizer())
            if online:
                _imitate(model, tokenizer([walk + _END for walk in walks()], padding=True, return_tensors="pt"))
            model.save_pretrained(storage.scratch(folder))
            tokenizer.save_pretrained(storage.scratch(folder))
            storage.publish(folder)
        return str(folder)


def _tokenizer() -> Any:
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    letters = Tokenizer(models.BPE({token: number for number, token in enumerate([*GRAPH, _END])}, merges=[]))
    letters.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=letters, bos_token=_END, eos_token=_END, pad_token=_END)


def _imitate(model: Any, data: Any, steps: int = 150) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps)
    for rows in torch.randint(len(data.input_ids), (steps, 48), device="cpu"):
        tokens, real = data.input_ids[rows], data.attention_mask[rows, 1:].bool()
        torch.nn.functional.cross_entropy(model(tokens).logits[:, :-1][real], tokens[:, 1:][real]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


TASK = RandomWalks()
