"""Continue the opening of a film review so that a classifier finds it positive."""

import json
from pathlib import Path
from typing import Any

import torch

from nemo_rl import console, storage
from nemo_rl.algorithms.base import Algorithm
from nemo_rl.data.drafts import Answers
from nemo_rl.data.rows import Row
from nemo_rl.errors import UserError
from nemo_rl.rollout.rewards.arguments import Sample
from nemo_rl.rollout.rewards.classifier import Classifier
from nemo_rl.rollout.rewards.manager import RewardSettings
from nemo_rl.tasks import Task

_SUBJECTS = (
    "The film", "This movie", "The acting", "The plot", "The script", "The director", "The ending", "The cast",
    "The story", "The music", "The dialogue", "The sequel", "The first half", "The lead actor", "The photography",
    "The whole thing",
)  # fmt: skip
_VERBS = (
    "is",
    "was",
    "feels",
    "seems",
    "turns out to be",
    "has",
    "looks",
    "ends up",
    "makes",
    "becomes",
    "left me",
    "never",
)
_OPENINGS = [
    (f"{subject} {verb}", (row + column) % 3 == 0)
    for row, subject in enumerate(_SUBJECTS)
    for column, verb in enumerate(_VERBS)
]
_PROMPTS = [opening for opening, held_out in _OPENINGS if not held_out]
_HELD_OUT = [opening for opening, held_out in _OPENINGS if held_out]
_COMPLETIONS, _COMPLETION_TOKENS = 16, 24


class Sentiment(Task):
    def sample(self, answers: Answers | None) -> list[Any] | None:
        if answers not in (None, "scored"):
            raise UserError("task=sentiment has only prompts and scored samples: set data.train")
        return None if answers else list(_PROMPTS)

    def generate(self, home: Path, algorithm: Algorithm, device: torch.device) -> list[Any]:
        model, reward = algorithm.pretrained.path, algorithm.reward
        path = home / "scored-samples.json"
        if not path.exists():
            if not reward.model:
                raise UserError("task=sentiment needs data.train, or a reward.model to score the model's own samples")
            console.say(f"No data.train is given: scoring {_COMPLETIONS * len(_PROMPTS)} of the model's own samples.")
            storage.write_text(path, json.dumps(_scored_samples(model, reward, device), indent=0))
        return json.loads(path.read_bytes())

    def eval(self) -> list[Any]:
        return list(_HELD_OUT)


def _scored_samples(path: str, reward: RewardSettings, device: torch.device) -> list[dict[str, Any]]:
    """Made before the run has a policy, since ILQL standardises its rewards over all the data first."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(path)
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).to(device)
    options = {
        "do_sample": True,
        "top_k": 20,
        "max_new_tokens": _COMPLETION_TOKENS,
        "pad_token_id": tokenizer.eos_token_id,
    }
    torch.manual_seed(0)
    by_length: dict[int, list[str]] = {}
    for prompt in _PROMPTS:
        by_length.setdefault(len(tokenizer(prompt).input_ids), []).append(prompt)
    samples = []
    for length, prompts in by_length.items():
        for _ in range(_COMPLETIONS):
            completions = model.generate(**tokenizer(prompts, return_tensors="pt").to(device), **options)[:, length:]
            texts = tokenizer.batch_decode(completions, skip_special_tokens=True)
            for prompt, text in zip(prompts, texts, strict=True):
                samples.append(Sample(Row(prompt, prompt), text))
    classifier = Classifier(reward.model[0], reward.label)
    classifier.load_whole(device, torch.float32)
    scores = [score for score, _ in classifier.score_here(samples)]
    return [{"prompt": s.row.prompt, "completion": s.output, "reward": r} for s, r in zip(samples, scores, strict=True)]


TASK = Sentiment()
