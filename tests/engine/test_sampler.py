"""Drawing tokens, and the decoder around it."""

import json
import shutil

import engines
import numpy as np
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from nemo_rl.data.encoder import ChatEncoder
from nemo_rl.data.rows import Row
from nemo_rl.engine.generate import kv_cache
from nemo_rl.engine.generate.sampling import draw
from nemo_rl.errors import UserError
from nemo_rl.models.budgets import BLOCK_TOKENS
from nemo_rl.models.pretrained import PretrainedModel
from nemo_rl.rollout.settings import DecodingSettings
from nemo_rl.rollout.source import RolloutSource
from nemo_rl.types.batch import Batch
from nemo_rl.types.episode import Episode
from nemo_rl.types.sampler import CacheDemand, Request, Sampling, random_seeds

PROMPTS = [episode.prompt for episode in engines.ragged(len(tiny.TOKENS), groups=7).episodes]


def tokens(completions):
    return [completion.tokens.tolist() for completion in completions]


@pytest.mark.parametrize("size", [7, 512, 700])
@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1, None, 1), (0.7, 5, 1), (1.3, None, 0.8), (1, 40, 0.6)])
@pytest.mark.parametrize("varied", ["stream", "position"])
def test_draws_follow_hugging_faces_distribution(size, temperature, top_k, top_p, varied):
    torch.manual_seed(size)
    logits, count = 2 * torch.randn(1, size), 20_000
    warped = TemperatureLogitsWarper(float(temperature))(None, logits)
    for warper in (TopKLogitsWarper(top_k or size), TopPLogitsWarper(top_p)):
        warped = warper(None, warped)
    streams, positions = torch.tensor(random_seeds((1,), count)), torch.arange(count)
    streams, positions = (streams, 0 * positions) if varied == "stream" else (streams[:1].repeat(count), positions)
    drawn, logprobs = draw(logits.repeat(count, 1), streams, positions, Sampling(1, temperature, top_k, top_p))
    want, seen = count * warped.softmax(1)[0], drawn.bincount(minlength=size)
    assert not seen[want == 0].any()
    common = want > 5
    assert ((seen - want) ** 2 / want)[common].sum() < common.sum() + 5 * (2 * common.sum()).sqrt()  # chi-squared
    torch.testing.assert_close(logprobs, warped.log_softmax(1)[0, drawn], atol=1e-5, rtol=0)


def test_logits_one_and_zero_at_temperature_a_half():
    logits, seeds = torch.tensor([[1.0, 0.0, -1.0]] * 50), torch.arange(50)
    drawn, logprobs = draw(logits, seeds, 0 * seeds, Sampling(1, 0.5, 2))
    assert dict(zip(drawn.tolist(), logprobs.tolist(), strict=True)) == pytest.approx(
        {0: -0.1269, 1: -2.1269}, abs=1e-4
    )


@pytest.mark.parametrize("name", ["gpt2", "llama_tied"])
def test_greedy_decoding_gives_hugging_faces_tokens(name, models):
    model = AutoModelForCausalLM.from_pretrained(models[name])
    completions = engines.generate(engines.build(models[name]), PROMPTS[:6], Sampling(12, temperature=0))
    assert tokens(completions) == [engines.greedy(model, prompt, 12) for prompt in PROMPTS[:6]]


@pytest.mark.parametrize("bound", [45, 100, 400])
def test_the_cache_keeps_to_its_bound_and_changes_no_completion(bound, models, monkeypatch):
    policy, eos, made = engines.build(models["llama"], max_tokens=30), frozenset(tiny.ENDS), []
    want, allocate = engines.generate(policy, PROMPTS, Sampling(20, eos=eos)), kv_cache.allocate
    monkeypatch.setattr(kv_cache, "allocate", lambda *arguments: made.extend(allocate(*arguments)) or made)
    assert tokens(engines.generate(policy, PROMPTS, Sampling(20, eos=eos, max_cache_tokens=bound))) == tokens(want)
    assert bound <= len(made[0]) < bound + 2 * BLOCK_TOKENS
    for completion in want:
        ends = [token in eos for token in completion.tokens]
        assert not any(ends[:-1])
        assert (completion.finish, len(ends)) == (("eos", len(ends)) if ends[-1] else ("length", 20))
    assert len({completion.tokens[-1] for completion in want if completion.finish == "eos"}) > 1
    assert min(len(completion.tokens) for completion in want) == 1


def test_a_group_and_a_shared_prefix_hold_their_blocks_once(models):
    """With a copy of its prompt for each row, the cache would hold three rows at a time."""
    policy, prompts = engines.build(models["gpt2"]), [engines.ids(*[5] * 48, 3 + n // 4) for n in range(8)]
    want = engines.generate(policy, prompts, Sampling(4))
    found, passes = engines.decode(policy, prompts, random_seeds((0,), 8), Sampling(4, max_cache_tokens=48 + 8 * 16))
    assert (tokens(found), passes) == (tokens(want), 4)


def test_the_cache_lies_in_the_gradient_buffer_whatever_that_holds(models, monkeypatch):
    policy, made, allocate = engines.build(models["llama"], dtype=torch.bfloat16), [], kv_cache.allocate
    want = engines.generate(policy, PROMPTS, Sampling(20))
    (buffer,) = policy.optimizer.gradient_buffers
    buffer.view(torch.bfloat16).fill_(torch.nan)
    monkeypatch.setattr(kv_cache, "allocate", lambda *arguments: made.extend(allocate(*arguments)) or made)
    assert tokens(engines.generate(policy, PROMPTS, Sampling(20))) == tokens(want)
    inside = [x.untyped_storage().data_ptr() == buffer.data_ptr() for x in made]
    assert 0 < sum(inside) == buffer.nbytes // made[0].nbytes < len(made)


def test_no_prefix_or_adapter_outlives_the_weights_that_made_it(models):
    policy = engines.build(models["llama"], model={"lora": {"rank": 2}})
    before, batch = engines.generate(policy, PROMPTS, Sampling(9)), engines.ragged(len(tiny.TOKENS))
    policy.update(batch, lambda part, output: (part.token_mean(output["logprobs"]), {}), 0.1)
    after = engines.generate(policy, PROMPTS, Sampling(9))
    batch = Batch.of([Episode.of(prompt, x.tokens) for prompt, x in zip(PROMPTS, after, strict=True)])
    want = policy.score([batch])["logprobs"]
    assert tokens(after) != tokens(before)
    torch.testing.assert_close(torch.from_numpy(np.stack([x.logprobs for x in after])), want, atol=1e-5, rtol=0)


def test_a_prompt_is_read_once_for_its_group_and_completions_differ(models):
    policy, seen = engines.build(models["gpt2"]), []
    policy.stage.decoder.layers[0].register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    completions = engines.generate(policy, [engines.ids(5, 6, 7, 8, 9)] * 32, Sampling(8))
    assert seen == [5] + [32] * 7
    assert len(set(map(tuple, tokens(completions)))) == 32


def rollouts(path, **settings):
    rows = [Row("", "", prompt) for prompt in PROMPTS]
    source = RolloutSource(engines.context(), None, engines.build(path), ChatEncoder.of(PretrainedModel(path)), None)
    return source.for_evaluation(rows, DecodingSettings(max_new_tokens=20, **settings), None)


def test_a_stop_string_that_spans_tokens_ends_the_completion(models):
    free = rollouts(models["gpt2"])
    index = next(
        n
        for n, completion in enumerate(free.trajectories)
        if len(completion.tokens) > 8 and min(completion.tokens) > tiny.EOS
    )
    text, stop = free.samples[index].output, free.samples[index].output[4:7]
    stopped, end = rollouts(models["gpt2"], stop=["never", stop]), text.index(stop)
    assert (stopped.trajectories[index].finish, stopped.samples[index].output) == ("stop", text[:end])
    assert stopped.samples[index].tokens == free.samples[index].tokens[: end + 3]


def test_the_models_generation_config_gives_its_eos_ids_and_nothing_else(models, tmp_path):
    path = shutil.copytree(models["gpt2"], tmp_path / "model")
    (path / "generation_config.json").write_text(
        json.dumps({"top_p": 0.1, "do_sample": True, "eos_token_id": tiny.ENDS})
    )
    assert tokens(rollouts(str(path)).trajectories) == tokens(rollouts(models["gpt2"], eos_ids=tiny.ENDS).trajectories)


def test_sampled_ids_are_trained_even_if_their_text_would_encode_otherwise(models, tmp_path):
    path = shutil.copytree(models["gpt2"], tmp_path / "model")
    pair = next(x.output[:2] for x in rollouts(str(path)).samples if x.text[:2].isalpha() and min(x.tokens[:2]) > 2)
    tokenizer = tiny.tokenizer([*tiny.TOKENS[:-1], pair], [tuple(pair)])
    tokenizer.save_pretrained(path)
    drawn = rollouts(str(path))
    trained = [e.tokens[e.loss_mask].tolist() for (e,) in drawn.episodes([0] * len(PROMPTS))]
    assert trained == tokens(drawn.trajectories)
    assert any(len(tokenizer(tokenizer.decode(ids[:2])).input_ids) < len(ids[:2]) for ids in trained)


@pytest.mark.parametrize(
    ("sampling", "message"), [(Sampling(60), "64 positions"), (Sampling(9, max_cache_tokens=9), "Raise it")]
)
def test_what_cannot_fit_is_refused(sampling, message, models):
    with pytest.raises(UserError, match=message):
        engines.generate(engines.build(models["gpt2"]), PROMPTS, sampling)


def test_a_completion_depends_on_its_request_and_not_on_its_place_or_company(models):
    policy, sampling = engines.build(models["llama"]), Sampling(20, eos=frozenset(tiny.ENDS))
    seeds = list(range(len(PROMPTS)))
    some, every = (engines.decode(policy, PROMPTS[::step], seeds[::step], sampling)[0] for step in (-3, 1))
    assert tokens(some) == tokens(every)[::-3]


def test_pausing_changes_no_completion_and_reads_no_token_twice(models):
    policy, sampling, seen = engines.build(models["llama"]), Sampling(20, eos=frozenset(tiny.ENDS)), []
    policy.stage.decoder.layers[0].register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    want, _ = engines.decode(policy, PROMPTS, range(len(PROMPTS)), sampling)
    read = sum(seen)
    assert tokens(engines.decode(policy, PROMPTS, range(len(PROMPTS)), sampling, quota=3)[0]) == tokens(want)
    assert sum(seen) == 2 * read


def test_the_sampler_gives_completions_as_they_finish(models):
    delays = []
    with engines.build(models["llama"]).decoding(
        Sampling(20, eos=frozenset(tiny.ENDS)), CacheDemand(20, 21, 21)
    ) as sampler:
        for number in range(20):
            sampler.submit(Request(number, engines.ids(5), number, 20))
        while sampler.busy:
            delays += [sampler.passes - len(completion.tokens) for _, completion in sampler.advance()]
    assert len(delays) == 20 and set(delays) <= {0, 1}
