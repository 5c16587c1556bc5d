"""A row as bytes: JSON, then its token ids, then its loss masks. Reading one runs no code."""

import base64
import json
from typing import Any

import numpy as np

from nemo_rl.data.formats import Conversation
from nemo_rl.data.rows import Row
from nemo_rl.errors import UserError
from nemo_rl.types.episode import Episode

_ARROW = "__arrow__"  # the key of a value that JSON has no type for, such as a date in a Parquet file


def dump(row: Row, with_extra: bool) -> bytes:
    prompt = np.empty(0, np.int32) if row.prompt_ids is None else row.prompt_ids
    episodes = [[len(e.tokens), e.reward, e.rejected, e.starts, _sparse(e.token_rewards)] for e in row.episodes]
    about = [
        row.prompt,
        row.prompt_text,
        len(prompt),
        row.extra if with_extra else {},
        row.chat,
        row.document,
        episodes,
        row.conversation,
    ]
    arrays = [prompt, *(e.tokens for e in row.episodes), *(np.packbits(e.loss_mask) for e in row.episodes)]
    return b"".join([_ENCODER.encode(about).encode(errors="surrogatepass"), b"\n", *(x.tobytes() for x in arrays)])


def load(data: bytes, number: int) -> Row:
    """`number` becomes the `row` of its episodes."""
    header, _, arrays = data.partition(b"\n")
    about = json.loads(header.decode(errors="surrogatepass"), object_hook=_from_json)
    prompt, text, prompt_length, extra, chat, document, described, conversation = about
    ends = np.cumsum([prompt_length, *(episode[0] for episode in described)])
    prompt_ids, *tokens, _ = np.split(np.frombuffer(arrays, np.int32, ends[-1]).copy(), ends)
    masks, episodes = np.frombuffer(arrays, np.uint8, offset=4 * ends[-1]), []
    for ids, (length, reward, rejected, starts, rewards) in zip(tokens, described, strict=True):
        loss_mask, masks = np.unpackbits(masks, count=length).astype(bool), masks[-(-length // 8) :]
        token_rewards = rewards and np.bincount(rewards[0], rewards[1])
        episodes.append(Episode(ids, loss_mask, reward, number, None, token_rewards, rejected, tuple(starts)))
    conversation = conversation and Conversation(*conversation)
    return Row(
        prompt, text, None if prompt is None else prompt_ids, tuple(episodes), extra, chat, document, conversation
    )


def _sparse(values: np.ndarray | None) -> list[list[Any]] | None:
    if values is None:
        return None
    places = np.union1d(np.flatnonzero(values), [len(values) - 1])
    return [places.tolist(), values[places].tolist()]


def _to_json(value: Any) -> dict[str, str]:
    import pyarrow as pa

    try:
        table = pa.table({"value": [value]})
    except (pa.ArrowException, TypeError) as error:
        raise UserError(f"it holds a {type(value).__name__}, which cannot be stored. Remove that column.") from error
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    return {_ARROW: base64.b64encode(sink.getvalue()).decode()}


def _from_json(values: dict[str, Any]) -> Any:
    if _ARROW not in values:
        return values
    import pyarrow as pa

    return pa.ipc.open_stream(base64.b64decode(values[_ARROW])).read_all()["value"][0].as_py()


_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_to_json)
