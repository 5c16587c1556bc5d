"""Between text and token ids. Training, rollouts and evaluation all go through here."""

import datetime
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from nemo_rl.data.template import BREAK, ChatTemplate
from nemo_rl.data.turns import Turn
from nemo_rl.data.word_cache import Tokenize, WordCache, splits_at_words
from nemo_rl.errors import UserError
from nemo_rl.models.pretrained import PretrainedModel

_CONTEXT_TOKENS = 4  # enough to decode the next token as it reads in place
_BATCH_CHARACTERS = 1 << 20  # that the tokenizer takes at once
MAX_CHARACTERS = 1 << 24  # of a row's text: several million tokens, and seconds to encode


class UnusableRow(Exception):
    """A row that is left out and counted. The message ends the sentence "3 of 9 rows ..."."""


class Span(NamedTuple):
    ids: list[int]
    trained: bool
    starts_sequence: bool = False  # it does not follow the spans before it


class Parts(NamedTuple):
    """A turn, in the texts that are tokenized."""

    context: str
    opening: str  # a start of the context that other rows may share. Empty if the turn goes on from the one before.
    joint: str  # the special token that ends the opening, or the turn before. Empty if the context is not cut.
    rest: str  # of the context, after that token
    header: str  # enough of the context's end to tokenize the answer as it would be after the whole
    answer: str

    @property
    def texts(self) -> tuple[str, ...]:
        return self.opening, self.joint, self.joint + self.rest, self.header, self.header + self.answer


class ChatEncoder:
    """`date` is the one that a chat template is told is today's."""

    def __init__(
        self, tokenizer: Any, eos_ids: frozenset[int], vocabulary: int, owner: str, date: datetime.date | None = None
    ) -> None:
        self.tokenizer, self._vocabulary, self.eos_ids = tokenizer, vocabulary, eos_ids
        if not self.eos_ids:
            raise UserError(f"{owner} has no EOS token, so no completion could end")
        self.eos = min(self.eos_ids) if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        self.bos = self.eos if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        self.adds_bos = tokenizer("")["input_ids"][:1] == [tokenizer.bos_token_id]
        self._date = date or datetime.date.today()
        self.template = ChatTemplate(tokenizer, self.eos_ids, self._date, owner)
        self._known: dict[str, list[int]] = {}

    @classmethod
    def of(cls, pretrained: PretrainedModel, date: datetime.date | None = None) -> Self:
        return cls(pretrained.tokenizer, pretrained.eos_ids, pretrained.architecture.vocabulary, pretrained.label, date)

    @cached_property
    def digest(self) -> str:
        """Changes whenever the ids of a text or a chat might."""
        tokenizer = self.tokenizer
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else tokenizer.get_vocab()
        about = [rules, tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.split_special_tokens]
        about += [sorted(self.eos_ids), self._vocabulary, self.adds_bos]
        about += [self._date] if self.template.mentions("strftime_now") else []
        return hashlib.sha256(json.dumps(about, sort_keys=True, default=str).encode()).hexdigest()

    @cached_property
    def chat_stop_ids(self) -> frozenset[int]:
        """A base model's EOS ids lack the token with which its template ends a turn."""
        end = self.template.end_of_turn_id
        return self.eos_ids if end is None or end >= self._vocabulary else self.eos_ids | {end}

    @contextmanager
    def batched(self, texts: Iterable[str]) -> Iterator[None]:
        """Tokenize together the texts that the block is about to ask for, which is faster than one by one."""
        batches: list[list[str]] = [[]]
        size = 0
        for text in dict.fromkeys(texts):
            if len(text) < min(_BATCH_CHARACTERS // 8, MAX_CHARACTERS) and BREAK not in text:
                size += len(text)
                batches += [[]] if size > _BATCH_CHARACTERS * len(batches) else []
                batches[-1].append(text)
        try:
            for batch in filter(None, batches):
                self._known.update(zip(batch, self._tokenize_batch(batch), strict=True))
        except (UserError, TypeError, UnicodeError):
            pass  # the row at fault is named when its turn comes
        try:
            yield
        finally:
            self._known = {}

    @cached_property
    def _tokenize_batch(self) -> Tokenize:
        cacheable = self.tokenizer.is_fast and splits_at_words(self.tokenizer.backend_tokenizer)
        return WordCache(self._tokenize) if cacheable else self._tokenize

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        if self.tokenizer.is_fast:
            backend = self.tokenizer.backend_tokenizer
            backend.no_truncation()  # which a reward function's call of the tokenizer may have left on
            backend.no_padding()
            rows = [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
        else:
            rows = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        if self._has_unknown_ids and (largest := max(max(ids, default=0) for ids in rows)) >= self._vocabulary:
            raise UserError(f"its token id {largest} is beyond the model's vocabulary of {self._vocabulary}")
        return rows

    @cached_property
    def _has_unknown_ids(self) -> bool:
        return max(self.tokenizer.get_vocab().values()) >= self._vocabulary

    def encode(self, text: str) -> list[int]:
        if (ids := self._known.get(text)) is not None:
            return ids
        if len(text) > MAX_CHARACTERS:
            raise UnusableRow(f"have more than {MAX_CHARACTERS:,} characters")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(f"its text has half a character, {text[error.start]!r}. Remove it.") from None
        first, *rest = text.split(BREAK)
        return self._tokenize([first])[0] + [token for part in rest for token in self.after("\n", part)]

    def _joined(self, before: str, text: str) -> list[int] | None:
        """The ids of `text` where it follows `before`, or None if joining them would change the ids of `before`."""
        known, joined = self.encode(before), self.encode(before + text)
        return joined[len(known) :] if joined[: len(known)] == known else None

    def after(self, before: str, text: str) -> list[int]:
        """The ids of `text` where it follows `before`. If it cannot be joined on, it is encoded as after a line break.

        Encoded alone, it would get a leading space from some tokenizers.
        """
        for context in dict.fromkeys((before, "\n")):
            if (ids := self._joined(context, text)) is not None:
                return ids
        return self.encode(text)

    def _opening(self, text: str) -> list[int]:
        """Starts with BOS if the tokenizer adds one, or if there would be no token at all."""
        ids = self.encode(text)
        return [self.bos, *ids] if not ids or (self.adds_bos and ids[0] != self.bos) else ids

    def _closed(self, ids: list[int], stops: frozenset[int]) -> list[int]:
        return ids if ids and ids[-1] in stops else [*ids, self.eos]

    def document(self, text: str) -> list[Span]:
        """All of it is trained but the first token."""
        ids = self._opening(text)
        return [Span(ids[:1], False), Span(self._closed(ids[1:], self.eos_ids), True)]

    def dialogue(self, texts: Sequence[str], given: int = 1, end_every_answer: bool = True) -> list[Span]:
        """Plain strings, joined as they stand: a prompt, an answer, a prompt... The first `given` are not trained."""
        spans, before = [Span(self._opening(texts[0]), False)], texts[0]
        for number, text in enumerate(texts[1:], 1):
            ids, before = self.after(before, text), text
            if number % 2 and (end_every_answer or number == len(texts) - 1):
                ids = self._closed(ids, self.eos_ids)
                before = self.decode(ids[-1:]) if number + 1 < len(texts) else before
            spans.append(Span(ids, number % 2 == 1 and number >= given))
        return spans

    def parts(self, turns: Sequence[Turn]) -> list[Parts]:
        """A tokenizer starts anew at a special token, so a chat can be encoded in parts that each begin with one.

        Then no text is encoded again for each later turn, and a batch encodes a system prompt that rows share once.
        """
        made: list[Parts] = []
        done, marker = "", self.template.before_question
        for context, answer in turns:
            header = self.template.from_last_marker(context)
            opening, end = "", ""
            if done and context.startswith(done) and (stop := self.template.stops.search(made[-1].answer)):
                end, rest = stop[0], context[len(done) :]
            elif marker and (cut := context.rfind(marker, 0, len(context) - len(header))) > 0:
                opening, end, rest = context[: cut + len(marker)], marker, context[cut + len(marker) :]
            else:
                rest = context
            made.append(Parts(context, opening, end, rest, header, answer))
            done = context + answer
        return made

    def chat(self, turns: Sequence[Parts], closed: bool = True) -> list[Span]:
        """A turn goes on with the sequence so far if its context does, token for token, or else starts another."""
        spans, exact = [], False
        for turn in turns:
            ids = self._joined(turn.joint, turn.rest) if turn.joint and (turn.opening or exact) else None
            if ids is None or turn.opening:
                whole = self.encode(turn.context) if ids is None else self.encode(turn.opening) + ids
                spans.append(Span(whole, False, starts_sequence=True))
            else:
                spans.append(Span(ids, False))
            ids = self._joined(turn.header, turn.answer)
            answer = self.after("\n", turn.answer) if ids is None else ids
            spans.append(Span(self._closed(answer, self.chat_stop_ids) if closed else answer, True))
            exact = spans[-1].ids is ids
        return spans

    def decode(self, ids: list[int], skip_special: bool = False) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False)

    def completion_text(
        self, prompt: np.ndarray, tokens: list[int], stops: Sequence[str], skip_special: bool = False
    ) -> str:
        """The text of sampled ids as it reads after the prompt, up to any stop string."""
        context = prompt[-_CONTEXT_TOKENS:].tolist()
        text = self.decode(context + tokens, skip_special)[len(self.decode(context, skip_special)) :]
        return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]

    def stopper(self, stops: Sequence[str]) -> Callable[[list[int]], bool] | None:
        """Tells whether a completion has just completed a stop string, which may span tokens."""
        if not stops:
            return None
        window = max(len(stop.encode()) for stop in stops) + 1  # a token has at least one byte
        # A token that holds only part of a character decodes to the replacement character.
        endings = {stop[-1] for stop in stops} | {"\N{REPLACEMENT CHARACTER}"}

        def text_of(tokens: list[int]) -> str:
            # A token goes first because some tokenizers drop the leading space of whatever does.
            return self.decode([self.eos, *tokens])[len(self.decode([self.eos])) :]

        @cache
        def may_end_one(token: int) -> bool:
            """Decoding after every token of a thousand rows would take longer than a GPU's pass over them."""
            return not endings.isdisjoint(text_of([token]))

        def stopped(tokens: list[int]) -> bool:
            text = text_of(tokens[-window:]) if may_end_one(tokens[-1]) else ""
            return any(stop in text for stop in stops)

        return stopped
