"""Find shortest paths from random walks: the task of Decision Transformer (Chen et al. 2021), on trlx's graph."""

import random
from pathlib import Path
from typing import Any

from nemo_rl.data.drafts import Answers
from nemo_rl.tasks import Task
from nemo_rl.tasks.small_model import make_model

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


def _best_walks() -> list[str]:
    data = walks()
    scores = dict(zip(data, optimality(data), strict=True))
    best = {start: max(score for walk, score in scores.items() if walk[0] == start) for start in STARTS}
    return [walk for walk in data if scores[walk] == best[walk[0]]]


def _pairs() -> list[dict[str, str]]:
    """A best walk against each worse one from its start, and against itself with one wrong step."""
    best, rng = _best_walks(), random.Random(0)
    best_from = {start: [walk for walk in best if walk[0] == start] for start in STARTS}
    pairs = []
    for walk in (walk for walk in walks() if walk not in best):
        chosen = rng.choice(best_from[walk[0]])
        place = rng.randrange(1, len(chosen))
        wrong = rng.choice([node for node in GRAPH if node not in GRAPH[chosen[place - 1]]])
        pairs += [(chosen, walk), (chosen, chosen[:place] + wrong + chosen[place + 1 :])]
    return [{"prompt": chosen[0], "chosen": chosen[1:], "rejected": rejected[1:]} for chosen, rejected in pairs]


class RandomWalks(Task):
    def sample(self, answers: Answers | None) -> list[Any]:
        if answers not in ("scored", "plain"):
            return _pairs() if answers else self.eval()
        data = walks() if answers == "scored" else _best_walks()
        return [
            {"prompt": walk[0], "completion": walk[1:], "reward": r}
            for walk, r in zip(data, optimality(data), strict=True)
        ]

    def eval(self) -> list[Any]:
        return [{"prompt": node} for node in STARTS]

    def model(self, home: Path, seed: int, role: str, weights: bool) -> str:
        """A small GPT-2: random, or taught to walk at random, or a wider one taught the best walks."""
        name, imitated = {
            "learner": ("untrained", None),
            "improver": ("walker", walks),
            "teacher": ("teacher", _best_walks),
        }[role]
        config = _CONFIG | {"n_embd": 144} if role == "teacher" else _CONFIG
        texts = [walk + _END for walk in imitated()] if imitated else []
        return make_model(home / f"{name}-{seed}", config, _tokenizer, seed if weights else None, texts)


def _tokenizer() -> Any:
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    letters = Tokenizer(models.BPE({token: number for number, token in enumerate([*GRAPH, _END])}, merges=[]))
    letters.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=letters, bos_token=_END, eos_token=_END, pad_token=_END)


TASK = RandomWalks()
