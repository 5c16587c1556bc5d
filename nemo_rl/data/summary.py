"""What the user is told of the data before a run starts."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import groupby, pairwise

from nemo_rl import console
from nemo_rl.data.encoder import ChatEncoder
from nemo_rl.data.files import Records
from nemo_rl.data.rows import Row
from nemo_rl.data.store import Store
from nemo_rl.errors import UserError
from nemo_rl.types.episode import Episode

_SPAN_CHARACTERS = 400
_MAX_SPANS, _MAX_SEQUENCES, _MAX_NAMES = 8, 3, 30
_STRINGS = {
    "of strings made into a chat": "go through the chat template, as user and assistant turns",
    "of rendered text": "have the chat template's markers already, and stay raw text",
    "of raw strings": "stay raw text, with no chat template",
}


def account(store: Store, records: Records, key: str, rewarded: Collection[str] = ()) -> None:
    """Count the rows that were left out or changed, and name all that is not used.

    `rewarded` has the names of the reward functions' arguments, with `**` if one takes any.
    """
    dropped, notes, total = store.tally["dropped"], store.tally["notes"], store.records
    if not len(store):
        advice = ". Raise that limit if the model allows, or set data.shorten=true" * ("max_length" in str(dropped))
        raise UserError(f"all {total} rows of {key} {', or '.join(dropped)}{advice}")
    if rewarded:
        _check_spelling(store, key)
    lines = [f"{key}: {len(store)} rows" + ("" if dropped or notes else ", none shortened or left out")]
    for remarks, fate in ((dropped, ", and are left out"), (notes, "")):
        for reason, (count, place, _) in remarks.items():
            lines.append(f"warning: {count} of {total} rows of {key} {reason}{fate}. The first is {place}.")
    for form, fate in _STRINGS.items():
        if form in store.tally["forms"]:
            lines.append(f"{key}: the plain strings of {store.tally['forms'][form][0]} rows {fate} (data.format).")
    passed = {f"the column {name}" for name in store.tally["columns"] if name in rewarded}
    unused = [name for name in store.tally["unused"] if name not in passed]
    if "**" in rewarded and (offered := [f"the column {name}" for name in store.tally["columns"]]):
        if only := [name for name in unused if name in offered]:
            lines.append(f"{key}: only the reward functions' keyword arguments get {_listed(only)}.")
        unused = [name for name in unused if name not in offered]
    lines += [f"{key}: nothing uses {_listed(unused)}."] if unused else []
    lines += [f"{key}: these files of its folder are not read: {_listed(records.unread)}."] if records.unread else []
    console.say("\n".join(map(console.printable, lines)))


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_MAX_NAMES]) + (f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else "")


def _check_spelling(store: Store, key: str) -> None:
    """A reward function would get None for each row that has the other spelling."""
    spellings = defaultdict(list)
    for name, (count, place, _) in store.tally["columns"].items():
        if count < len(store):
            spellings[name.strip().lower()].append(f"{name!r} in {place}")
    for found in spellings.values():
        if len(found) > 1:
            raise UserError(f"{key} spells one column in several ways: {', and '.join(found)}. Use one spelling.")


def preview(store: Store, first: int, encoder: ChatEncoder) -> None:
    """The row numbered `first`, and the first row of each other form that the data has."""
    forms = defaultdict(list)
    for form, (count, _, number) in store.tally["forms"].items():
        if number != first and count < store.records:
            forms[number].append(form)
    _show("The first row, with [[its trained tokens]] marked:", store[first], encoder)
    for number in sorted(forms):
        _show(f"The first row {', and the first '.join(forms[number])}:", store[number], encoder)


def _show(title: str, row: Row, encoder: ChatEncoder) -> None:
    lines = [line for episode in row.episodes for line in _marked(episode, encoder)]
    if row.prompt_ids is not None and not lines:
        lines.append(f"{_text(row.prompt_ids.tolist(), encoder)}[[the sampled completion]]")
    console.say("\n  ".join([title, *lines]))


def _marked(episode: Episode, encoder: ChatEncoder) -> list[str]:
    """A line for each sequence."""
    lines = []
    for start, end in pairwise([0, *episode.starts, len(episode.tokens)][: _MAX_SEQUENCES + 1]):
        marked = zip(episode.tokens[start:end].tolist(), episode.loss_mask[start:end], strict=True)
        spans = [([token for token, _ in span], trained) for trained, span in groupby(marked, lambda x: x[1])]
        shown = [
            f"[[{_text(ids, encoder)}]]" if trained else _text(ids, encoder) for ids, trained in spans[:_MAX_SPANS]
        ]
        lines.append("".join(shown) + "…" * (len(spans) > _MAX_SPANS))
    return lines + ["…"] * (len(episode.starts) >= _MAX_SEQUENCES)


def _text(ids: list[int], encoder: ChatEncoder) -> str:
    whole, half = encoder.decode(ids), _SPAN_CHARACTERS // 2
    return console.printable(whole if len(whole) <= _SPAN_CHARACTERS else f"{whole[:half]}…{whole[-half:]}")
