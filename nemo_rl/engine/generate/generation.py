"""A request in progress."""

from dataclasses import dataclass, field

import numpy as np

from nemo_rl.errors import UserError
from nemo_rl.types.sampler import Completion, Finish, Request, Sampling


@dataclass(eq=False)
class Generation:
    request: Request
    tokens: list[int] = field(default_factory=list)  # that have reached the host
    logprobs: list[float] = field(default_factory=list)
    finish: Finish | None = None
    queued: int = 0  # tokens that the device has been asked for, and that have not reached the host yet
    slot: int = 0  # while it is running: its line of the block table
    blocks: list[int] = field(default_factory=list)

    @property
    def length(self) -> int:
        """Of its prompt and its completion, once the queued tokens are sampled."""
        return len(self.request.prompt) + len(self.tokens) + self.queued

    @property
    def sequence(self) -> np.ndarray:
        return np.concatenate([self.request.prompt, np.array(self.tokens, np.int32)])

    def extend(self, tokens: list[float], logprobs: list[float], sampling: Sampling) -> None:
        """Take queued tokens, up to the one that ends the completion."""
        self.queued -= len(tokens)
        for token, logprob in zip(map(int, tokens), logprobs, strict=True):
            if logprob != logprob:
                raise UserError("the model's logits are not finite, so it cannot be sampled. Lower optim.lr.")
            self.tokens.append(token)
            self.logprobs.append(logprob)
            if token in sampling.eos:
                self.finish = "eos"
            elif sampling.stop and sampling.stop(self.tokens):
                self.finish = "stop"
            elif len(self.tokens) == sampling.max_new_tokens:
                self.finish = "length"
            if self.finish:
                return

    def completion(self) -> Completion:
        assert self.finish
        return Completion(np.array(self.tokens, np.int32), np.array(self.logprobs, np.float32), self.finish)
