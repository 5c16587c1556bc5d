"""Completions of rows, as ids and as text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from nemo_rl.data.encoder import ChatEncoder
from nemo_rl.data.rows import Row
from nemo_rl.rollout.rewards.arguments import Sample
from nemo_rl.rollout.settings import DecodingSettings
from nemo_rl.types.episode import Episode
from nemo_rl.types.policy import Policy
from nemo_rl.types.sampler import Completion, Request, Sampling, Steer, random_seeds


@dataclass(frozen=True)
class Rollouts:
    """Neighbouring completions of one row are a group. Every rank has their ids."""

    completions: list[Completion]
    samples: list[Sample]
    group_size: int = 1

    @classmethod
    def sample(
        cls,
        policy: Policy,
        encoder: ChatEncoder,
        rows: Sequence[Row],
        settings: DecodingSettings,
        key: Sequence[int],
        group_size: int = 1,
        steer: Steer | None = None,
    ) -> Self:
        """A request's seed is a function of `key`, of its row's number and of its own number in the group."""
        sampling = Sampling(
            settings.max_new_tokens,
            settings.temperature,
            settings.top_k,
            settings.top_p,
            eos=(encoder.chat_stop_ids if any(row.chat for row in rows) else encoder.eos_ids) | set(settings.eos_ids),
            stop=encoder.stopper(settings.stop),
            max_cache_tokens=settings.max_cache_tokens,
            steer=steer,
        )
        repeated = [row for row in rows for _ in range(group_size)]
        seeds = random_seeds(key, len(repeated))
        requests = [Request(np.asarray(row.prompt_ids), seed) for row, seed in zip(repeated, seeds, strict=True)]
        completions = policy.generate(requests, sampling)

        def decode(prompt: np.ndarray, completion: Completion) -> str:
            tokens = completion.tokens[:-1] if completion.finish == "eos" else completion.tokens
            return encoder.completion_text(prompt, tokens.tolist(), settings.stop, settings.skip_special_tokens)

        samples = [
            Sample(row, partial(decode, request.prompt, completion), completion.tokens)
            for row, request, completion in zip(repeated, requests, completions, strict=True)
        ]
        return cls(completions, samples, group_size)

    def groups(self, rewards: Sequence[float | None]) -> list[list[Episode]]:
        """The episodes of each row. They have the ids that were sampled, never decoded and encoded again."""
        size = self.group_size
        episodes = [
            Episode.of(
                np.asarray(sample.row.prompt_ids), x.tokens, reward=reward, row=n // size, sampler_logprobs=x.logprobs
            )
            for n, (sample, x, reward) in enumerate(zip(self.samples, self.completions, rewards, strict=True))
        ]
        return [episodes[start : start + size] for start in range(0, len(episodes), size)]

    def statistics(self) -> dict[str, float]:
        lengths = [len(completion.tokens) for completion in self.completions]
        return {
            "length": float(np.mean(lengths)),
            "length_max": max(lengths),
            "cut_share": float(np.mean([completion.finish == "length" for completion in self.completions])),
        }
