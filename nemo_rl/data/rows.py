"""Records as rows: each is recognised by its columns, checked, and encoded."""

import hashlib
import json
import math
import multiprocessing
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from nemo_rl.batch import Episode
from nemo_rl.data.codec import Chat, Codec, Turns
from nemo_rl.data.files import Record
from nemo_rl.errors import UserError


@dataclass(frozen=True)
class Row:
    prompt: str | Chat | None  # as it was given
    prompt_text: str
    prompt_ids: np.ndarray | None
    episode: Episode | None
    extra: dict[str, Any]  # the other columns, which reach reward functions


@dataclass(frozen=True)
class Reader:
    """Makes rows with a prompt to reply to, a scored episode, or whichever of the two a record has."""

    codec: Codec
    prompts: bool
    episodes: bool
    max_length: int
    reply_length: int
    columns: Mapping[str, str]  # from our name to the file's

    def read(self, records: Sequence[Record], processes: int = 1) -> list[Row | None]:
        """A row for each record, in order; None for one that is too long."""
        if processes == 1:
            return [self._row(record) for record in records]
        # Forked workers inherit the reader, so nothing but records and rows is pickled.
        with ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _inherit, (self,)) as pool:
            return list(pool.map(_inherited_row, records, chunksize=256))

    def _row(self, record: Record) -> Row | None:
        place, values = record
        try:
            return self._encode(self._columns(values))
        except UserError as error:
            raise UserError(f"{place}: {error}") from None

    def _columns(self, values: Any) -> dict[str, Any]:
        if isinstance(values, str | list):
            return {"prompt" if self.prompts else "text" if isinstance(values, str) else "messages": values}
        if not isinstance(values, Mapping):
            raise UserError(f"a row must be an object with columns, not {values!r:.60}")
        for ours, theirs in self.columns.items():
            if theirs not in values and not self.prompts & self.episodes:
                raise UserError(f"data.columns.{ours}={theirs}, but its columns are {list(values)}")
        return {**values, **{ours: values[theirs] for ours, theirs in self.columns.items() if theirs in values}}

    def _encode(self, values: dict[str, Any]) -> Row | None:
        turns = _turns(values)
        prompt = _prompt(values, turns) if self.prompts else None
        scored = turns and (values.get("reward") is not None or not self.prompts)
        episode = self._episode(turns, values) if self.episodes and scored else None
        if prompt is None and episode is None:
            needs = ["prompt"] if self.prompts else []
            needs += ["reward with text, messages, or prompt and completion"] if self.episodes else []
            raise UserError(
                f"it needs a value for {', or '.join(needs)}; its columns are {list(values)}. "
                "Rename one with data.columns.NAME=ITS_NAME."
            )
        prompt_text, prompt_ids = ("", None) if prompt is None else self.codec.prompt(prompt)
        if prompt_ids is not None and len(prompt_ids) + self.reply_length > self.max_length:
            return None
        if episode and len(episode.tokens) > self.max_length:
            return None
        extra = {name: value for name, value in values.items() if name != "prompt"} if self.prompts else {}
        return Row(prompt, prompt_text, prompt_ids, episode, extra)

    def _episode(self, turns: list[Any], values: dict[str, Any]) -> Episode:
        runs: Turns
        if isinstance(turns[0], dict):
            given = 1 if values.get("completion") is None else len(_messages(values["prompt"], "user"))
            if all(turn["role"] != "assistant" for turn in turns[given:]):
                raise UserError("its messages need an assistant turn, with something before it")
            runs = self.codec.chat(turns, given)
        elif len(turns) == 1:
            runs = self.codec.text(turns[0])
        elif len(turns) % 2:
            raise UserError(f"a dialogue of strings must end with an answer, but this has {len(turns)} turns")
        else:
            runs = self.codec.dialogue(turns)
        tokens = np.array([token for ids, _ in runs for token in ids], np.int32)
        chosen = np.repeat([chosen for _, chosen in runs], [len(ids) for ids, _ in runs])
        return Episode(tokens, chosen, _reward(values))


_reader: list[Reader] = []


def _inherit(reader: Reader) -> None:
    _reader.append(reader)


def _inherited_row(record: Record) -> Row | None:
    return _reader[0]._row(record)


def _content(values: Mapping[str, Any], column: str) -> Any:
    """A column's value, checked to be a string, chat messages, or for `messages` a list of strings."""
    value = values.get(column)
    if value is None or (isinstance(value, str) and column != "messages"):
        return value
    if isinstance(value, list | tuple) and value and column != "text":
        if column == "messages" and all(isinstance(turn, str) for turn in value):
            return list(value)
        if all(
            isinstance(turn, dict) and {type(turn.get("role")), type(turn.get("content"))} == {str} for turn in value
        ):
            return list(value)
    kinds = {"text": "a string", "messages": "a list of messages with a role and content"}
    raise UserError(f"{column} must be {kinds.get(column, 'a string or chat messages')}, not {value!r:.60}")


def _turns(values: Mapping[str, Any]) -> list[Any]:
    """What was said: chat messages, strings that alternate, or one document. Empty if there is no answer."""
    prompt, completion = _content(values, "prompt"), values.get("completion")
    if prompt is None or completion is None:
        if completion is not None:
            raise UserError("it has a completion but no prompt")
        if messages := _content(values, "messages"):
            return messages
        return [] if prompt is not None or values.get("text") is None else [_content(values, "text")]
    completion = _content(values, "completion")
    if isinstance(prompt, str) and isinstance(completion, str):
        return [prompt, completion]
    return [*_messages(prompt, "user"), *_messages(completion, "assistant")]


def _messages(value: str | Chat, role: str) -> Chat:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _prompt(values: Mapping[str, Any], turns: list[Any]) -> str | Chat | None:
    """All that comes before the last answer."""
    if values.get("prompt") is not None and values.get("completion") is None:
        return _content(values, "prompt")
    if turns and isinstance(turns[0], dict):
        return (turns[:-1] if turns[-1]["role"] == "assistant" else turns) or None
    return "".join(turns[: len(turns) - 1 + len(turns) % 2]) if len(turns) > 1 else None


def _reward(values: Mapping[str, Any]) -> float:
    if "reward" not in values:
        raise UserError(f"it has no reward; its columns are {list(values)}. Name one with data.columns.reward=...")
    try:
        reward = float(values["reward"])
    except (TypeError, ValueError):
        reward = math.nan
    if not math.isfinite(reward) or "_" in str(values["reward"]):
        raise UserError(f"reward must be a finite number such as 0.5, not {values['reward']!r:.60}")
    return reward


def fingerprint(rows: Sequence[Row]) -> str:
    """A hash of what training sees of the rows, wherever they came from."""
    digest = hashlib.sha256()
    for row in rows:
        episode = row.episode
        arrays = [row.prompt_ids] if episode is None else [episode.tokens, episode.chosen]
        about = [episode and episode.reward, row.extra, [len(x) for x in arrays if x is not None]]
        digest.update(json.dumps(about, sort_keys=True, default=str).encode())
        digest.update(b"".join(x.tobytes() for x in arrays if x is not None))
    return digest.hexdigest()
