"""Tokenizing each distinct word once, for tokenizers whose tokens can never span the start of a word.

Half of the time to prepare a chat is the tokenizer's, and nearly all of that goes on words that it has seen before.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any

type Tokenize = Callable[[list[str]], list[list[int]]]

_WORD_START = re.compile(r" (?<=[\w!-~] )")  # a space after a character that no library takes for whitespace
_MAX_CHARACTERS = 1 << 20  # of the words that are kept

_AFTER_DIGITS = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_BEFORE_DIGITS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
# The pre-tokenizers of Qwen and Llama 3. Like GPT-2's, they end a match before such a space, and never look behind.
_PATTERNS = [{"Regex": _BEFORE_DIGITS + digits + _AFTER_DIGITS} for digits in (r"\p{N}", r"\p{N}{1,3}")]


class WordCache:
    def __init__(self, tokenize: Tokenize) -> None:
        self._tokenize, self._characters = tokenize, 0
        self._first: dict[str, list[int]] = {}  # the ids of a word that begins a text
        self._later: dict[str, list[int]] = {}  # those of a space and a word

    def __call__(self, texts: list[str]) -> list[list[int]]:
        if self._characters > _MAX_CHARACTERS:
            self._first, self._later, self._characters = {}, {}, 0
        later = [_WORD_START.split(text) for text in texts]
        first = [words.pop(0) for words in later]
        self._learn(self._first, first, "")
        self._learn(self._later, chain.from_iterable(later), " ")
        ids_of = self._later.__getitem__
        return [
            [*self._first[word], *chain.from_iterable(map(ids_of, rest))]
            for word, rest in zip(first, later, strict=True)
        ]

    def _learn(self, known: dict[str, list[int]], words: Iterable[str], before: str) -> None:
        if new := list(set(words).difference(known)):
            known.update(zip(new, self._tokenize([before + word for word in new]), strict=True))
            self._characters += sum(map(len, new))


def splits_at_words(backend: Any) -> bool:
    """Whether a `tokenizers.Tokenizer` gives a text the ids of its words, one after the other. If in doubt, no."""
    rules = json.loads(backend.to_str())
    steps = (rules["pre_tokenizer"] or {}).get("pretokenizers", [rules["pre_tokenizer"]])
    return (
        rules["normalizer"] in (None, {"type": "NFC"})
        and rules["model"]["type"] == "BPE"
        and not rules["model"]["dropout"]
        and all(step and _keeps_word_starts(step) for step in steps)
        and any(step["type"] == "Split" or step.get("use_regex") for step in steps)
        and not any(_reaches_across(token) for token in rules["added_tokens"])
    )


def _keeps_word_starts(step: Mapping[str, Any]) -> bool:
    if step["type"] == "Split":
        return step["pattern"] in _PATTERNS and step["behavior"] == "Isolated" and not step["invert"]
    return step["type"] == "Digits" or (step["type"] == "ByteLevel" and not step["add_prefix_space"])


def _reaches_across(token: Mapping[str, Any]) -> bool:
    return token["lstrip"] or token["rstrip"] or token["single_word"] or bool(_WORD_START.search(token["content"]))
