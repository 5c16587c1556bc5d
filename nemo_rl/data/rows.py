"""Records as rows: the prompt and the episodes that an algorithm needs, within the length limit."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from nemo_rl.batch import Episode
from nemo_rl.data import shapes
from nemo_rl.data.codec import Chat, Codec, UnusableRow
from nemo_rl.data.shapes import Said, Values
from nemo_rl.data.text import Record
from nemo_rl.errors import UserError

Answers = Literal["plain", "scored", "labelled", "paired", "ranked"]
"""What an algorithm learns from. `ranked` is `paired` with all that the template puts after an answer."""

_ONE = "text, messages, or prompt and completion"
_COLUMNS = {"plain": _ONE, "scored": f"reward with {_ONE}", "labelled": f"label with {_ONE}"}


@dataclass(frozen=True)
class Row:
    prompt: str | Chat | None = None  # as it was given
    prompt_text: str = ""
    prompt_ids: np.ndarray | None = None
    episodes: tuple[Episode, ...] = ()
    extra: dict[str, Any] = field(default_factory=dict)  # the other columns, which reach reward functions
    chat: bool = False
    document: bool = False  # one text, with no prompt
    notes: tuple[str, ...] = ()  # what the user should hear of, counted over all rows

    @property
    def content(self) -> bytes:
        """What training sees of it. Checkpoints hold a hash of these bytes, so their form is fixed."""
        parts = []
        for episode in self.episodes or [None]:
            arrays: Any = [self.prompt_ids] if episode is None else [episode.tokens, episode.chosen]
            about = [episode and episode.reward, self.extra, [len(x) for x in arrays]]
            parts += [json.dumps(about, sort_keys=True, default=str).encode(), *(x.tobytes() for x in arrays)]
        return b"".join(parts)


@dataclass(frozen=True)
class Reader:
    """Makes rows with a prompt to reply to, with `answers` as episodes, or both. `lenient` takes either."""

    codec: Codec
    prompts: bool = False
    answers: Answers | None = None
    lenient: bool = False
    max_length: int = 2**31
    reply_length: int = 0
    shorten: bool = False
    as_chat: bool = False  # a prompt that is a string becomes a user's message
    columns: Mapping[str, str] = field(default_factory=dict)  # from our name to the file's

    def read(self, record: Record) -> Row | str:
        """The row, or the reason to leave it out."""
        place, values = record
        try:
            return self._row(self._renamed(values))
        except UnusableRow as reason:
            return str(reason)
        except UserError as error:
            raise UserError(f"{place}: {error}") from None

    def all(self, records: Iterable[Record]) -> list[Row]:
        """For where no row may be left out."""
        rows = []
        for record in records:
            if isinstance(row := self.read(record), str):
                raise UserError(f"{record[0]} is among the rows that {row}")
            rows.append(row)
        return rows

    def _renamed(self, values: Any) -> Values:
        if isinstance(values, str | list):
            column = "text" if isinstance(values, str) else "messages"
            return {"prompt" if self.lenient or not self.answers else column: values}
        if not isinstance(values, Mapping):
            raise UserError(f"a row must be an object with columns, not {values!r:.60}")
        for ours, theirs in self.columns.items():
            if theirs not in values and not (self.lenient and self.answers):
                raise UserError(f"data.columns.{ours}={theirs}, but its columns are {list(values)}")
        return {**values, **{ours: values[theirs] for ours, theirs in self.columns.items() if theirs in values}}

    def _row(self, given: Values) -> Row:
        values, templated = shapes.with_plain_names(given), self.codec.templated
        if "text" in self.columns and values.get("text") is not None:
            values = {name: value for name, value in values.items() if name != "instruction"}
        answers = self._answers(values)
        prompt = None
        if self.prompts and answers:
            prompt = answers[0][0].prompt
        elif self.prompts:
            prompt = shapes.prompt(values, templated) if values.get("completion") is None else None
            if prompt is None and (said := shapes.answer(values, templated)):
                prompt = said.prompt
        found = [prompt is not None] * self.prompts + [bool(answers)] * bool(self.answers)
        if not (any if self.lenient else all)(found):
            needs = ["prompt"] * (self.prompts and prompt is None)
            needs += [_COLUMNS.get(self.answers, "chosen and rejected")] if self.answers and not answers else []
            raise UserError(
                f"it needs a value for {', or '.join(needs)}; its columns are {list(given)}. "
                "Rename one with data.columns.NAME=ITS_NAME."
            )
        row = Row(chat=answers[0][0].is_chat if answers else isinstance(prompt, list))
        if answers:
            row = self._with_episodes(row, answers)
        if prompt is not None:
            row = self._with_prompt(row, prompt, {name: value for name, value in given.items() if name != "prompt"})
        return row

    def _answers(self, values: Values) -> list[tuple[Said, float | None]]:
        kind, templated = self.answers, self.codec.templated
        if kind in ("paired", "ranked") or (kind == "labelled" and values.get("label") is None):
            if pair := shapes.pair(values, templated):
                if pair[0] == pair[1]:
                    raise UnusableRow("have two equal answers")
                return [(pair[0], 1.0), (pair[1], 0.0)]
            if kind != "labelled":
                return []
        if not (kind and (said := shapes.answer(values, templated))):
            return []
        if kind == "plain":
            answered = not said.is_chat or any(turn["role"] == "assistant" for turn in said.turns)
            return [(said, None)] if answered or not self.lenient else []
        column, read = ("reward", shapes.reward) if kind == "scored" else ("label", shapes.label)
        return [] if self.lenient and values.get(column) is None else [(said, read(values))]

    def _with_episodes(self, row: Row, answers: list[tuple[Said, float | None]]) -> Row:
        episodes = [self._episode(said, reward) for said, reward in answers]
        if self.answers in ("paired", "ranked"):
            episodes[1] = replace(episodes[1], rival=True)
        lasts = [said.turns[-1]["content"] if said.is_chat else said.turns[-1] for said, _ in answers]
        notes: tuple[str, ...] = () if all(text.strip() for text in lasts) else ("have an empty answer",)
        notes += ("have an empty prompt",) * (answers[0][0].turns[:-1] == [""])
        document = len(answers[0][0].turns) == 1
        if (excess := max(len(episode.tokens) for episode in episodes) - self.max_length) > 0:
            if self.shorten and document:
                cut, note = slice(self.max_length, None), f"lose their end to data.max_length={self.max_length}"
            else:
                cut, note = slice(1, 1 + excess), self._shortening(excess, len(episodes[0].prompt), "")
            episodes = [replace(e, tokens=np.delete(e.tokens, cut), chosen=np.delete(e.chosen, cut)) for e in episodes]
            notes += (note,)
        return replace(row, episodes=tuple(episodes), document=document, notes=notes)

    def _with_prompt(self, row: Row, prompt: str | Chat, extra: dict[str, Any]) -> Row:
        chat = [{"role": "user", "content": prompt}] if self.as_chat and isinstance(prompt, str) else prompt
        text, ids = self.codec.prompt(chat)
        notes = set(row.notes)
        if (excess := len(ids) + self.reply_length - self.max_length) > 0:
            reply = f", with generation.max_new_tokens={self.reply_length}"
            try:
                notes.add(self._shortening(excess, len(ids), reply))
            except UnusableRow as reason:
                if not (self.lenient and row.episodes):
                    raise
                return replace(row, notes=(*row.notes, f"{reason}, and so give a loss but get no reply"))
            ids = np.delete(ids, slice(1, 1 + excess))
        return replace(row, prompt=prompt, prompt_text=text, prompt_ids=ids, extra=extra, notes=tuple(sorted(notes)))

    def _shortening(self, excess: int, prompt: int, reply: str) -> str:
        """A prompt keeps its first token, which may be BOS, and at least its last."""
        if not self.shorten or excess > prompt - 2:
            raise UnusableRow(f"are longer than data.max_length={self.max_length} tokens{reply}")
        return f"lose the start of their prompt to data.max_length={self.max_length}"

    def _episode(self, said: Said, reward: float | None) -> Episode:
        turns = said.turns
        if said.is_chat:
            if all(turn["role"] != "assistant" for turn in turns[said.given :]):
                raise UserError("its messages need an assistant turn, with something before it")
            runs = self.codec.chat(turns, said.given, whole=self.answers == "ranked")
        elif len(turns) == 1:
            runs = self.codec.text(turns[0])
        elif len(turns) % 2:
            raise UserError(f"a dialogue of strings must end with an answer, but this has {len(turns)} turns")
        else:
            runs = self.codec.dialogue(turns)
        tokens = np.array([token for ids, _ in runs for token in ids], np.int32)
        return Episode(tokens, np.repeat([chosen for _, chosen in runs], [len(ids) for ids, _ in runs]), reward)
