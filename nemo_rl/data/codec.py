"""Between text and token ids. Training, rollouts and evaluation all go through here."""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from nemo_rl.errors import UserError
from nemo_rl.models.source import Source

Chat = list[dict[str, Any]]
Turns = list[tuple[list[int], bool]]  # runs of ids, and whether the policy chose them

_CONTEXT_TOKENS = 4  # enough to decode the next token as it reads in place
MAX_CHARACTERS = 1 << 24  # of a row's text: several million tokens, and seconds to encode


class UnusableRow(Exception):
    """A row that is left out and counted. The message ends the sentence "3 of 9 rows ..."."""


class Codec:
    def __init__(self, source: Source) -> None:
        self.tokenizer = tokenizer = source.tokenizer
        self._path, self._vocabulary, self.eos_ids = (source.path, source.architecture.vocabulary, source.eos_ids)
        if not self.eos_ids:
            raise UserError(f"model.path={source.path} has no EOS token, so no reply could end")
        self._eos = min(self.eos_ids) if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        self._bos = self._eos if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        self._adds_bos = tokenizer("")["input_ids"][:1] == [tokenizer.bos_token_id]
        self._encode = lru_cache(8)(self._uncached)
        self.templated = bool(tokenizer.chat_template)

    @cached_property
    def digest(self) -> str:
        """Changes whenever the ids of a text or a chat might."""
        tokenizer = self.tokenizer
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else tokenizer.get_vocab()
        about = [rules, tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.split_special_tokens]
        about += [sorted(self.eos_ids), self._vocabulary, self._adds_bos]
        return hashlib.sha256(json.dumps(about, sort_keys=True, default=str).encode()).hexdigest()

    def _uncached(self, text: str) -> list[int]:
        if len(text) > MAX_CHARACTERS:
            raise UnusableRow(f"have more than {MAX_CHARACTERS:,} characters")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(f"its text has half a character, {text[error.start]!r}. Remove it.") from None
        ids = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if ids and max(ids) >= self._vocabulary:
            raise UserError(f"its token id {max(ids)} is beyond the model's vocabulary of {self._vocabulary}")
        return ids

    def _after(self, before: str, text: str) -> list[int]:
        """The ids of `text` where it follows `before`, whose own ids must not change.

        Where joining them would change those, the text is encoded as after a line break: encoded
        alone, it would get a leading space from some tokenizers.
        """
        for context in (before, "\n"):
            known, joined = self._encode(context), self._encode(context + text)
            if joined[: len(known)] == known:
                return joined[len(known) :]
        return self._encode(text)

    def _opening(self, text: str) -> list[int]:
        """Starts with BOS if the tokenizer adds one, or if there would be no token at all."""
        ids = self._encode(text)
        return [self._bos, *ids] if not ids or (self._adds_bos and ids[0] != self._bos) else ids

    def _render(self, chat: Chat, open_reply: bool) -> str:
        if not self.templated:
            raise UserError(
                f"it has chat messages, but model.path={self._path} has no chat template. "
                "Give it one with model.chat_template=FILE.jinja, or use plain strings."
            )
        try:
            return self.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=open_reply)
        except Exception as error:
            raise UserError(f"the chat template refused it: {error}") from error

    def prompt(self, prompt: str | Chat) -> tuple[str, np.ndarray]:
        """The text that the model reads, and its ids."""
        text = prompt if isinstance(prompt, str) else self._render(prompt, True)
        return text, np.array(self._opening(text) if isinstance(prompt, str) else self._encode(text), np.int32)

    def text(self, text: str) -> Turns:
        """A document: all of it is chosen but the first token."""
        ids = self._opening(text)
        return [(ids[:1], False), (self._closed(ids[1:]), True)]

    def dialogue(self, turns: Sequence[str]) -> Turns:
        """Plain strings, joined as they stand: a prompt, an answer, a prompt, an answer..."""
        runs = [(self._opening(turns[0]), False)]
        runs += [(self._after(turns[n - 1], turns[n]), n % 2 == 1) for n in range(1, len(turns))]
        return [*runs[:-1], (self._closed(runs[-1][0]), True)]

    def chat(self, chat: Chat, given: int = 0, whole: bool = False) -> Turns:
        """Each assistant turn after the `given` messages is chosen, up to its end-of-turn token.

        With `whole`, the last one goes on to the end of the template's text.
        """
        runs: Turns = []
        numbers = [n for n, message in enumerate(chat) if message["role"] == "assistant" and n >= given]
        done, final = "", self._render(chat[: numbers[-1] + 1], False)
        for number in numbers:
            before = self._render(chat[:number], True)
            after = final if number == numbers[-1] else self._as_earlier_turn(chat[: number + 1], before, final)
            if not (before.startswith(done) and after.startswith(before)):
                raise UserError("the chat template rewrites earlier turns, so the assistant's tokens cannot be found")
            gap, reply = before[len(done) :], after[len(before) :]
            runs.append((self._after(self._tail(runs), gap) if runs else self._encode(gap), False))
            ids = self._after(gap, reply)
            ends = [place + 1 for place, token in enumerate(ids) if token in self.eos_ids] or [len(ids)]
            runs += [(ids[: ends[-1]], True), (ids[ends[-1] :], False)]
            done = after
        return [*runs[:-2], (runs[-2][0] + runs[-1][0] if whole else self._closed(runs[-2][0]), True)]

    def _as_earlier_turn(self, chat: Chat, before: str, final: str) -> str:
        """The chat as `final` begins with it. Some templates show a turn's reasoning only while it is the last."""
        text = self._render(chat, False)
        if final.startswith(text):
            return text
        marks = [self.decode([token]) for token in self.eos_ids]
        ends = [final.index(mark, len(before)) + len(mark) for mark in marks if mark in final[len(before) :]]
        return final[: min(ends, default=0)]

    def _tail(self, runs: Turns) -> str:
        return self.decode([token for ids, _ in runs[-2:] for token in ids][-_CONTEXT_TOKENS:])

    def _closed(self, ids: list[int]) -> list[int]:
        return ids if ids and ids[-1] in self.eos_ids else [*ids, self._eos]

    def decode(self, ids: list[int], plain: bool = False) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=plain, clean_up_tokenization_spaces=False)

    def reply(self, prompt: np.ndarray, tokens: list[int], stops: Sequence[str]) -> str:
        """The text of sampled ids as it reads after the prompt, without special tokens, up to any stop string."""
        context = prompt[-_CONTEXT_TOKENS:].tolist()
        text = self.decode(context + tokens, plain=True)[len(self.decode(context, plain=True)) :]
        return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]

    def stopper(self, stops: Sequence[str]) -> Callable[[list[int]], bool] | None:
        """Tells whether a reply has just completed a stop string, which may span tokens."""
        if not stops:
            return None
        window = max(len(stop.encode()) for stop in stops) + 1  # a token has at least one byte

        def stopped(tokens: list[int]) -> bool:
            # A token goes first because some tokenizers drop the leading space of whatever does.
            text = self.decode([self._eos, *tokens[-window:]])[len(self.decode([self._eos])) :]
            return any(stop in text for stop in stops)

        return stopped
