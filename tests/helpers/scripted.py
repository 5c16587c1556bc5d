"""A stand-in for a policy, which says what a script tells it to, so that tools can be tested with no model."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import engines
import numpy as np

from nemo_rl.data.rows import Reader
from nemo_rl.data.text import numbered
from nemo_rl.rollout.agent.dialect import Dialect
from nemo_rl.rollout.agent.toolbox import Toolbox
from nemo_rl.rollout.agent.turns import Agent
from nemo_rl.rollout.rewards.manager import RewardManager, RewardSettings
from nemo_rl.rollout.settings import DecodingSettings, RolloutSettings
from nemo_rl.rollout.source import RolloutSource, StepPlan
from nemo_rl.types.ranks import Replicas
from nemo_rl.types.sampler import Completion


class Sampler:
    """Each pass gives every request one token of its turn's text."""

    def __init__(self, encoder, script):
        self.encoder, self.script, self.rows, self.turns, self.passes = encoder, script, {}, {}, 0

    @property
    def busy(self):
        return bool(self.rows)

    def submit(self, request):
        turn = self.turns[request.episode] = self.turns.get(request.episode, -1) + 1
        ids = self.encoder.encode(self.script(request.episode, turn))
        self.rows[request.episode] = self.passes + len(ids), ids, request.max_new_tokens

    def advance(self):
        self.passes += 1
        done = {episode: self.rows.pop(episode) for episode, row in list(self.rows.items()) if row[0] <= self.passes}
        return [
            (
                episode,
                Completion(
                    np.int32(ids[:most]), np.zeros(len(ids[:most]), np.float32), "length" if len(ids) > most else "eos"
                ),
            )
            for episode, (_, ids, most) in done.items()
        ]

    @property
    def idle(self):
        return not self.rows

    def finish(self):
        assert not self.rows

    def release(self, episode):
        assert episode not in self.rows


def step(encoder, script, prompts=("Weather?",), group_size=1, reward=None, max_new_tokens=2000, **rollout):
    """`script` takes an episode's number and its turn's, and gives that turn's text with the token that ends it."""
    settings, run = RolloutSettings(**rollout), replace(engines.context(), steps=1)
    toolbox = Toolbox(settings)
    Dialect(encoder, toolbox.schemas).check()

    @contextmanager
    def decoding(*_):
        yield Sampler(encoder, script)

    policy = SimpleNamespace(decoding=decoding, replicas=Replicas([[0]], 0, run.ranks, True))
    rewards, agent = RewardManager(RewardSettings(fn=reward), toolbox), Agent(toolbox, settings, encoder, 10_000)
    rows = Reader(encoder, prompts=True, interaction=toolbox.interaction).all(numbered(prompts, "prompts"))
    source = RolloutSource(run, None, policy, encoder, rewards, agent)
    return source.for_step(1, rows, StepPlan(DecodingSettings(max_new_tokens=max_new_tokens), group_size))
