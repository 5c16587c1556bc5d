"""Where experience comes from: rollouts, and the one `make_experience` that all episodes go through."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from nemo_rl.batch import Batch, Episode
from nemo_rl.data.codec import Codec
from nemo_rl.data.rows import Row
from nemo_rl.policy import Policy, Reply, Sampling, Steer
from nemo_rl.rewards.arguments import Sample
from nemo_rl.settings import Settings, listed


class DecodingSettings(Settings):
    max_new_tokens: PositiveInt = 2048
    """The most tokens in a completion. The default is also at most half of the model's context or `data.max_length`."""
    temperature: NonNegativeFloat = 1.0
    """0 is greedy, for evaluation only."""
    top_k: NonNegativeInt | None = None
    """0 or `null` is off."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Applied after top-k."""
    stop: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(listed)] = ()
    """Strings that end a reply. Their tokens are trained; the output text ends before them."""
    eos_ids: Annotated[tuple[NonNegativeInt, ...], BeforeValidator(listed)] = ()
    """Ids that end a reply, besides the model's own."""
    skip_special_tokens: bool = False
    """Whether special tokens are removed from a completion's text. The token that ends it always is."""
    max_cache_tokens: PositiveInt | None = None
    """For each replica; by default half a GPU's free memory, or 2 GiB. Rows that do not fit wait."""


class GenerationSettings(DecodingSettings):
    eval: DecodingSettings = DecodingSettings()

    def within(self, max_length: int) -> Self:
        """With a default length that leaves half of a row for its prompt."""
        if "max_new_tokens" in self.model_fields_set:
            return self
        return self.model_copy(update={"max_new_tokens": max(1, min(self.max_new_tokens, max_length // 2))})

    @property
    def evaluation(self) -> DecodingSettings:
        """These settings, with those that were given under `eval` in their place."""
        return DecodingSettings(**self.model_dump(exclude={"eval"}) | self.eval.model_dump(exclude_unset=True))


@dataclass(frozen=True)
class Rollouts:
    """Replies to rows, as ids and as text."""

    replies: list[Reply]
    samples: list[Sample]

    @classmethod
    def draw(
        cls,
        policy: Policy,
        codec: Codec,
        rows: Sequence[Row],
        settings: DecodingSettings,
        key: tuple[int, ...],
        steer: Steer | None = None,
    ) -> Self:
        """One reply for each row; a row that is repeated gets a group."""
        sampling = Sampling(
            **settings.model_dump(exclude={"stop", "eos_ids", "skip_special_tokens", "eval"}),
            eos=(codec.chat_stop_ids if any(row.chat for row in rows) else codec.eos_ids) | set(settings.eos_ids),
            stop=codec.stopper(settings.stop),
            key=key,
        )
        prompts = [np.asarray(row.prompt_ids) for row in rows]
        replies = policy.generate(prompts, sampling, steer)
        samples = []
        for row, prompt, reply in zip(rows, prompts, replies, strict=True):
            tokens = reply.tokens.tolist()
            said = tokens[:-1] if reply.finish == "eos" else tokens
            output = codec.reply(prompt, said, settings.stop, settings.skip_special_tokens)
            samples.append(Sample(row, output, row.prompt_text + output, tokens))
        return cls(replies, samples)

    def episodes(self, rewards: Sequence[float | None], group_size: int) -> list[Episode]:
        """The ids as they were sampled, never decoded and encoded again."""
        return [
            Episode.of(
                np.asarray(sample.row.prompt_ids),
                reply.tokens,
                reward=reward,
                row=n // group_size,
                sampled=reply.logprobs,
            )
            for n, (sample, reply, reward) in enumerate(zip(self.samples, self.replies, rewards, strict=True))
        ]

    def statistics(self) -> dict[str, float]:
        lengths = [len(reply.tokens) for reply in self.replies]
        return {
            "length": float(np.mean(lengths)),
            "length_max": max(lengths),
            "cut_share": float(np.mean([reply.finish == "length" for reply in self.replies])),
        }


def make_experience(
    episodes: Sequence[Episode], minibatches: int = 1, scorers: Sequence[Policy] = (), reference: Policy | None = None
) -> Batch:
    """A batch with the columns that losses need. Offline and online episodes both come through here.

    `rewards` and `group` are [B]; `sampled`, if the episodes are rollouts, is [B, A]. Each scorer's
    output is added as `old_<name>`, and the starting model's log-probs as `reference_logprobs`.
    Scoring runs on the minibatches that will be trained, so they can share their frozen layers.
    """
    batch = Batch.of(episodes).add(
        rewards=torch.tensor([episode.reward or 0.0 for episode in episodes], dtype=torch.float64, device="cpu"),
        group=torch.tensor([episode.row for episode in episodes], device="cpu"),
    )
    if sampled := [episode.sampled for episode in episodes if episode.sampled is not None]:
        batch = batch.add(sampled=batch.pad(torch.from_numpy(np.concatenate(sampled))))
    parts = batch.split(minibatches) if scorers or reference else []
    for scorer in scorers:
        batch = batch.add(**{f"old_{name}": values for name, values in scorer.score(parts).items()})
    if reference:
        batch = batch.add(reference_logprobs=reference.score(parts, reference=True)["logprobs"])
    return batch
