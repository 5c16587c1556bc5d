"""A request in progress."""

import numpy as np

from nemo_rl.errors import UserError
from nemo_rl.models.budgets import BLOCK_TOKENS
from nemo_rl.types.sampler import Completion, Finish, Request, Sampling


class Generation:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens: list[int] = request.continuation[request.turn_start :].tolist()  # of the turn, on the host
        self.logprobs: list[float] = []  # of those that this request has sampled
        self.finish: Finish | None = None
        self.queued = 0  # tokens that the device has been asked for, and that have not reached the host yet
        self.overran = False  # whether passes were queued beyond its last token
        self.slot = 0  # while it has blocks: its line of the block table
        self.blocks: list[int] = []
        self.cached = 0  # while it waits with blocks: the tokens whose keys and values they hold

    @property
    def length(self) -> int:
        """Of its prompt and all that follows, once the queued tokens are sampled."""
        return len(self.request.prompt) + self.request.turn_start + len(self.tokens) + self.queued

    @property
    def tokens_left(self) -> int:
        return self.request.max_new_tokens - len(self.logprobs) - self.queued

    @property
    def sequence(self) -> np.ndarray:
        request = self.request
        earlier = request.continuation[: request.turn_start]
        return np.concatenate([request.prompt, earlier, np.array(self.tokens, np.int32)])

    @property
    def places(self) -> np.ndarray:
        """Of the tokens of its blocks, in the cache."""
        return (np.array(self.blocks)[:, None] * BLOCK_TOKENS + np.arange(BLOCK_TOKENS)).ravel()

    def extend(self, tokens: list[float], logprobs: list[float], sampling: Sampling) -> None:
        """Take queued tokens, up to the one that ends the completion."""
        self.queued, wanted = self.queued - len(tokens), len(self.logprobs) + len(tokens)
        for token, logprob in zip(map(int, tokens), logprobs, strict=True):
            if logprob != logprob:
                raise UserError("the model's logits are not finite, so it cannot be sampled. Lower optim.lr.")
            self.tokens.append(token)
            self.logprobs.append(logprob)
            if token in sampling.eos:
                self.finish = "eos"
            elif sampling.stop and sampling.stop(self.tokens):
                self.finish = "stop"
            elif len(self.logprobs) == self.request.max_new_tokens:
                self.finish = "length"
            if self.finish:
                self.overran = self.queued > 0 or len(self.logprobs) < wanted
                return

    def completion(self) -> Completion:
        assert self.finish
        tokens = np.array(self.tokens[-len(self.logprobs) :], np.int32)
        return Completion(tokens, np.array(self.logprobs, np.float32), self.finish)
