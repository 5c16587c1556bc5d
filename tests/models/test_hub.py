"""Real models against Hugging Face's own code."""

import engines
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from nemo_rl.data.encoder import ChatEncoder
from nemo_rl.data.rows import Reader
from nemo_rl.data.settings import DataSettings
from nemo_rl.data.text import numbered
from nemo_rl.errors import UserError
from nemo_rl.models.pretrained import PretrainedModel
from nemo_rl.types.batch import Batch
from nemo_rl.types.sampler import Sampling

pytestmark = pytest.mark.hub
GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS = [
    ("The capital of France is", " Paris, which lies on the Seine."),
    ("The capital of France is", " not Lyon."),
    ("def add(a, b):\n", "    return a + b  # naïve, but 正しい"),
    ("I", " think so"),
]


def test_a_revision_chooses_the_snapshot():
    commit = PretrainedModel(GPT2).folder.name
    assert PretrainedModel(GPT2, revision="main").folder.name == commit
    with pytest.raises(UserError, match="the Hub did not give it"):
        PretrainedModel(GPT2, revision="no-such-branch")


def episodes(path, records):
    reader = Reader(ChatEncoder.of(PretrainedModel(path)), answers="plain", settings=DataSettings(format="raw"))
    return [row.episodes[0] for row in reader.all(numbered(records, "rows"))]


@pytest.mark.parametrize("path", [GPT2, SMOL])
def test_logprobs_and_greedy_tokens_match(path):
    policy, model = engines.build(path), AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    batch = Batch.of(episodes(path, [{"prompt": prompt, "completion": answer} for prompt, answer in PAIRS]))
    with torch.no_grad():
        want = torch.cat([engines.logprobs(model, episode) for episode in batch.episodes])
    torch.testing.assert_close(policy.score([batch])["logprobs"][batch.mask], want, atol=1e-3, rtol=0)
    prompts = [episode.prompt for episode in batch.episodes[1:]]
    completions = engines.generate(policy, prompts, Sampling(12, temperature=0))
    assert [completion.tokens.tolist() for completion in completions] == [
        engines.greedy(model, prompt, 12) for prompt in prompts
    ]


def test_a_stock_template_trains_both_assistant_turns_and_nothing_else():
    texts = ["Hi", "Hello there.", "What is 2 + 2?", "4"]
    chat = [{"role": ["user", "assistant"][n % 2], "content": text} for n, text in enumerate(texts)]
    (episode,), tokenizer = episodes(SMOL, [{"messages": chat}]), AutoTokenizer.from_pretrained(SMOL)
    assert tokenizer.decode(episode.tokens[episode.loss_mask]) == "Hello there.<|im_end|>4<|im_end|>"
    assert episode.tokens.tolist() == tokenizer.apply_chat_template(chat, return_dict=False)[:-1]  # a last line break


def test_a_prompt_that_ends_in_a_space_keeps_its_ids_and_loses_no_text():
    answers, tokenizer = ["Paris", " 1"], AutoTokenizer.from_pretrained(GPT2)
    made = episodes(GPT2, [{"prompt": "It is ", "completion": answer} for answer in answers])
    for episode, answer in zip(made, answers, strict=True):
        assert episode.prompt.tolist() == tokenizer("It is ").input_ids
        assert tokenizer.decode(episode.tokens) == f"It is {answer}<|endoftext|>"
