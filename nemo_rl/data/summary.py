"""What the user is told of the data before a run starts."""

from itertools import groupby

from nemo_rl import console
from nemo_rl.data.codec import Codec
from nemo_rl.data.rows import Row
from nemo_rl.data.store import Store
from nemo_rl.errors import UserError

_RUN_CHARACTERS = 400
_MAX_RUNS = 8


def account(store: Store, key: str) -> None:
    """Count the rows that were left out or changed, by reason."""
    total = len(store) + sum(count for count, _ in store.dropped.values())
    if not len(store):
        advice = ". Raise that limit if the model allows, or set data.shorten=true" * (
            "max_length" in str(store.dropped)
        )
        raise UserError(f"all {total} rows of {key} {', or '.join(store.dropped)}{advice}")
    console.say(f"{key}: {len(store)} rows" + ("" if store.dropped or store.notes else ", none shortened or left out"))
    for remarks, fate in ((store.dropped, ", and are left out"), (store.notes, "")):
        for reason, (count, place) in remarks.items():
            console.say(f"warning: {count} of {total} rows of {key} {reason}{fate}. The first is {place}.")


def show_row(row: Row, codec: Codec) -> None:
    def text(ids: list[int]) -> str:
        whole, half = codec.decode(ids), _RUN_CHARACTERS // 2
        return console.printable(whole if len(whole) <= _RUN_CHARACTERS else f"{whole[:half]}…{whole[-half:]}")

    lines = []
    for episode in row.episodes:
        marked = zip(episode.tokens.tolist(), episode.chosen, strict=True)
        runs = [(text([token for token, _ in run]), chosen) for chosen, run in groupby(marked, lambda x: x[1])]
        lines.append("".join(f"[[{x}]]" if chosen else x for x, chosen in runs[:_MAX_RUNS]))
        lines[-1] += "…" * (len(runs) > _MAX_RUNS)
    if row.prompt_ids is not None and not lines:
        lines.append(f"{text(row.prompt_ids.tolist())}[[the sampled reply]]")
    console.say("\n  ".join(["The first row, with [[its trained tokens]] marked:", *lines]))
