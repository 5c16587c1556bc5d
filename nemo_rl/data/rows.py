"""Records as rows: the prompt and the episodes that an algorithm needs, tokenized and within the length limit."""

import json
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np

from nemo_rl.data.drafts import Answer, Draft, Drafter
from nemo_rl.data.encoder import Span, UnusableRow
from nemo_rl.data.formats import Conversation, Values
from nemo_rl.data.messages import Chat
from nemo_rl.data.template import BREAK
from nemo_rl.data.text import Record
from nemo_rl.errors import UserError
from nemo_rl.types.episode import Episode


@dataclass(frozen=True)
class Row:
    prompt: str | Chat | None = None  # as it was given
    prompt_text: str = ""
    prompt_ids: np.ndarray | None = None
    episodes: tuple[Episode, ...] = ()
    extra: dict[str, Any] = field(default_factory=dict)  # the other columns, which reach reward functions
    chat: bool = False
    document: bool = False  # one text, with no prompt
    conversation: Conversation | None = None  # that its prompt was rendered from, if rollouts have several turns

    @property
    def content(self) -> bytes:
        """What training sees of it. Checkpoints hold a hash of these bytes, so their form is fixed."""
        parts = []
        for episode in self.episodes or [None]:
            arrays: Any = [self.prompt_ids] if episode is None else [episode.tokens, episode.loss_mask]
            arrays += [np.array(episode.starts)] if episode and episode.starts else []
            arrays += [episode.token_rewards] if episode and episode.token_rewards is not None else []
            about = [episode and episode.reward, self.extra, [len(x) for x in arrays]]
            parts += [_CONTENT.encode(about).encode(), *(x.tobytes() for x in arrays)]
        return b"".join(parts)


_CONTENT = json.JSONEncoder(sort_keys=True, default=str)


@dataclass
class Reading:
    """What became of a record: its rows, of which a long document has several, or the reason to leave it out."""

    draft: Draft
    rows: list[Row] = field(default_factory=list)
    dropped: str | None = None


@dataclass(frozen=True)
class Reader(Drafter):
    max_length: int = 2**31
    max_new_tokens: int = 0

    def read(self, records: Sequence[Record]) -> list[Reading]:
        """The records are tokenized together, so give it a few hundred at a time."""
        drafts = [_at(place, lambda: self._drafted(record)) for place, record in records]  # noqa: B023
        texts = (text for draft in drafts if not isinstance(draft, str) for text in draft[0].texts())
        with self.encoder.batched(texts):
            readings = [
                draft if isinstance(draft, str) else _at(place, lambda: self._tokenized(*draft))  # noqa: B023
                for (place, _), draft in zip(records, drafts, strict=True)
            ]
        return [Reading(Draft(), dropped=x) if isinstance(x, str) else x for x in readings]

    def all(self, records: Iterable[Record]) -> list[Row]:
        """For where no row may be left out."""
        records = list(records)
        readings = self.read(records)
        for (place, _), reading in zip(records, readings, strict=True):
            if reading.dropped:
                raise UserError(f"{place} is among the rows that {reading.dropped}")
        return [row for reading in readings for row in reading.rows]

    def extra(self, record: Values) -> dict[str, Any]:
        """The columns of a renamed record that reach reward functions."""
        return {name: value for name, value in record.items() if name != "prompt"}

    def _drafted(self, record: Any) -> tuple[Draft, Values]:
        renamed = self.renamed(record)
        return self.draft(renamed), renamed

    def _tokenized(self, draft: Draft, record: Values) -> Reading:
        episodes = [self._episode(answer) for answer in draft.answers]
        if self.answers in ("paired", "ranked") and episodes:
            episodes[1] = replace(episodes[1], rejected=True)
        if any(episode.starts for episode in episodes):
            draft.forms.add("that the template makes into several sequences")
        document = bool(episodes) and len(draft.answers[0].conversation.turns) == 1
        if (excess := max((episode.longest for episode in episodes), default=0) - self.max_length) > 0:
            if document and self.answers == "plain" and self.settings.split_documents and not self.settings.shorten:
                draft.notes.add(f"are documents longer than data.max_length={self.max_length}, and are split into rows")
                return Reading(draft, [Row(episodes=(piece,), document=True) for piece in self._split(episodes[0])])
            episodes = self._shortened(episodes, excess, document, draft)
        prompt = self._prompt_ids(draft, bool(episodes)) if draft.prompt is not None else None
        if prompt is None:
            return Reading(draft, [Row(episodes=tuple(episodes), chat=draft.chat, document=document)])
        text = "".join(draft.prompt_texts).replace(BREAK, "")
        row = Row(draft.prompt, text, prompt, tuple(episodes), self.extra(record), draft.chat)
        return Reading(draft, [replace(row, conversation=draft.conversation) if draft.conversation else row])

    def _episode(self, answer: Answer) -> Episode:
        (texts, _, given, *_), turns, reward = answer
        if turns:
            spans = self.encoder.chat(turns, closed=self.answers != "ranked")
        elif len(texts) == 1:
            spans = self.encoder.document(texts[0])
        else:
            spans = self.encoder.dialogue(texts, given, self.settings.end_every_answer)
        lengths = [len(span.ids) for span in spans]
        loss_mask = np.array([span.trained for span in spans]).repeat(lengths)
        starts = tuple(at for at, span in zip(accumulate(lengths), spans[1:], strict=False) if span.starts_sequence)
        if not isinstance(reward, list):
            return Episode(_ids(spans), loss_mask, reward, starts=starts)
        ends = np.cumsum([len(span.ids) for span in spans if span.trained])
        token_rewards = np.bincount(np.maximum(ends - 1, 0), reward)
        return Episode(_ids(spans), loss_mask, sum(reward), starts=starts, token_rewards=token_rewards)

    def _split(self, document: Episode) -> list[Episode]:
        """Every token is trained once. A piece begins with BOS if the model has one, or else with the token before."""
        if self.max_length < 2:
            raise UnusableRow(f"are longer than data.max_length={self.max_length} tokens")
        tokens, size = document.tokens, self.max_length - 1
        return [
            Episode.of([tokens[0 if self.encoder.adds_bos else start - 1]], tokens[start : start + size])
            for start in range(1, len(tokens), size)
        ]

    def _shortened(self, episodes: list[Episode], excess: int, document: bool, draft: Draft) -> list[Episode]:
        if self.settings.shorten and document and episodes[0].token_rewards is None:
            cut = slice(self.max_length, None)
            draft.notes.add(f"lose their end to data.max_length={self.max_length}")
        else:
            prompt = 0 if any(episode.starts for episode in episodes) else len(episodes[0].prompt)
            cut = self._start_of_prompt(excess, prompt, "", draft)
        return [replace(e, tokens=np.delete(e.tokens, cut), loss_mask=np.delete(e.loss_mask, cut)) for e in episodes]

    def _prompt_ids(self, draft: Draft, has_episodes: bool) -> np.ndarray | None:
        if draft.chat:
            ids = np.array(self.encoder.encode(draft.prompt_texts[0]), np.int32)
        else:
            ids = _ids(self.encoder.dialogue(draft.prompt_texts, end_every_answer=self.settings.end_every_answer))
        if (excess := len(ids) + self.max_new_tokens - self.max_length) <= 0:
            return ids
        try:
            completion = f", with generation.max_new_tokens={self.max_new_tokens}"
            return np.delete(ids, self._start_of_prompt(excess, len(ids), completion, draft))
        except UnusableRow as reason:
            if not (self.lenient and has_episodes):
                raise
            draft.notes.add(f"{reason}, and so give a loss but get no completion")
            return None

    def _start_of_prompt(self, excess: int, prompt: int, completion: str, draft: Draft) -> slice:
        """The tokens to cut. A prompt keeps its first token, which may be BOS, and at least its last."""
        if not self.settings.shorten or excess > prompt - 2:
            raise UnusableRow(f"are longer than data.max_length={self.max_length} tokens{completion}")
        draft.notes.add(f"lose the start of their prompt to data.max_length={self.max_length}")
        return slice(1, 1 + excess)


def _ids(spans: Sequence[Span]) -> np.ndarray:
    ids = array("i")
    for span in spans:
        ids.fromlist(span.ids)
    return np.frombuffer(ids, np.int32)


def _at[Result](place: str, work: Callable[[], Result]) -> Result | str:
    """The result, or the reason to leave the record out. An error names its place."""
    try:
        return work()
    except UnusableRow as reason:
        return str(reason)
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
