"""Tokenizing word by word gives the tokenizer's own ids, or is not done."""

import random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, Qwen2Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

from nemo_rl.data import word_cache

PIECES = [*"ab1'.,-_<>", *" " * 9, *"\n\r\t\xa0\x1c\x85\u180e\u2003\u200b\u3000\u0301\u1100\u1161\u4e2d\U0001f600"]
PIECES += ["'s", "'LL", "the", "123", "  ", "\n\n", "<|im_end|>", "<|endoftext|>"]


def texts(seed, count=1500):
    rng = random.Random(seed)
    return ["".join(rng.choices(PIECES, k=rng.randrange(40))) for _ in range(count)]


def trained(*steps, use_regex=False, add_prefix_space=False, added="<|im_end|>"):
    """Its merges are learned with no pre-tokenizer, so they span any boundary that one leaves open."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(
        texts(0), trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, show_progress=False)
    )
    last = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=use_regex)
    core.normalizer, core.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Sequence([*steps, last])
    core.add_special_tokens([added])
    return core


def same_ids(core):
    def tokenize(batch):
        return [encoding.ids for encoding in core.encode_batch(batch, add_special_tokens=False)]

    cache = word_cache.WordCache(tokenize)
    return all(cache(texts(seed)) == tokenize(texts(seed)) for seed in (1, 2, 3))


KINDS = {
    "gpt2": lambda: trained(use_regex=True, added="   "),
    "smollm": lambda: trained(pre_tokenizers.Digits(individual_digits=True), use_regex=True),
    "qwen": lambda: trained(Qwen2Tokenizer().backend_tokenizer.pre_tokenizer[0]),
    "llama3": lambda: trained(pre_tokenizers.Split(Regex(TikTokenConverter().pattern), "isolated")),
}
OTHERS = {
    "no splitting": trained,
    "a prefix space": lambda: trained(pre_tokenizers.Digits(), use_regex=False, add_prefix_space=True),
    "another pattern": lambda: trained(pre_tokenizers.Split(Regex(r"\S+ ?"), "isolated")),
    "a token that strips": lambda: trained(use_regex=True, added=AddedToken("<|im_end|>", rstrip=True)),
    "a token of two words": lambda: trained(use_regex=True, added="a b"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_ids_are_the_tokenizers_own(kind, monkeypatch):
    monkeypatch.setattr(word_cache, "_MAX_CHARACTERS", 40_000)  # so that it is emptied once
    assert word_cache.splits_at_words(core := KINDS[kind]()) and same_ids(core)


@pytest.mark.parametrize("kind", OTHERS)
def test_a_tokenizer_that_would_give_other_ids_is_left_alone(kind):
    assert not word_cache.splits_at_words(core := OTHERS[kind]()) and not same_ids(core)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_published_tokenizer(name):
    assert word_cache.splits_at_words(core := AutoTokenizer.from_pretrained(name).backend_tokenizer) and same_ids(core)
