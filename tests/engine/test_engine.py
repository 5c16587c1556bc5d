"""Scoring and updating on one device."""

import math
import re
import sys
from pathlib import Path

import engines
import jobs
import pytest
import tiny
import torch
from cases import case
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from transformers import AutoConfig, AutoModelForCausalLM

import nemo_rl
from nemo_rl.engine import kernels
from nemo_rl.engine.kernels.cpu import CpuKernels
from nemo_rl.models import budgets
from nemo_rl.models.optim import OptimSettings
from nemo_rl.models.spec import Head
from nemo_rl.types.batch import Batch
from nemo_rl.types.episode import Episode
from nemo_rl.types.sampler import Sampling

BATCH = engines.ragged(len(tiny.TOKENS))


def likelihood(batch, output):
    return -batch.token_mean(output["logprobs"]), {}


def test_changing_one_row_leaves_its_neighbour_alone(models):
    policy, kept = engines.build(models["llama"]), Episode.of([4, 5], [6, 7, 8])
    scores = [
        policy.score([Batch.of([Episode.of(other, other), kept])])["logprobs"][1, :3] for other in ([9, 9], [3, 20])
    ]
    assert torch.equal(*scores)


def test_padding_rows_of_the_vocabulary_do_not_count(tmp_path):
    path = tiny.save_model(tmp_path, "llama", vocab_size=5)
    policy = engines.build(path, entropy=True, heads=(Head("q", 8, vocabulary=True),))
    policy.stage.output_weight.data.zero_()
    output = policy.score([Batch.of([Episode.of([3], [4])])])
    assert [output[name].item() for name in ("logprobs", "q_logprobs", "entropy")] == pytest.approx(
        [-math.log(5), -math.log(5), math.log(5)]
    )
    assert {
        token
        for completion in engines.generate(policy, [engines.ids(3)] * 20, Sampling(20))
        for token in completion.tokens
    } == {
        0,
        1,
        2,
        3,
        4,
    }


@pytest.mark.parametrize("kept_bytes", [0, 4000, 1 << 30])
@pytest.mark.parametrize("tile", [1, 7, 1024])  # with 1, some tiles are all padding
def test_logits_in_chunks_kept_or_recomputed_give_the_dense_gradient(tile, kept_bytes, models, monkeypatch):
    monkeypatch.setattr(budgets, "CHUNK_BYTES", 2000)
    monkeypatch.setattr(CpuKernels, "logit_tile", (512, tile))
    monkeypatch.setattr(kernels.on(torch.device("cpu")), "kept_logit_bytes", kept_bytes)
    words = engines.build(models["gpt2"]).stage.vocabulary
    torch.manual_seed(0)
    x, weight, bias = (
        torch.randn(shape, requires_grad=True) for shape in ((50, 8), (words.shard_size, 8), (words.shard_size,))
    )
    weight.main_grad, bias.main_grad = torch.zeros_like(weight), torch.zeros_like(bias)
    tokens, factors = torch.randint(words.size, (50,)), torch.randn(3, 50)
    ours = torch.stack(words.logprobs(x, weight, bias, tokens, temperature=0.7, entropy=True))
    (ours * factors).sum().backward()
    logits = (x @ weight.T + bias)[:, : words.size] / 0.7
    chances = torch.distributions.Categorical(logits=logits)
    want = torch.stack([logits[range(50), tokens], chances.log_prob(tokens), chances.entropy()])
    grads = torch.autograd.grad((want * factors).sum(), (x, weight, bias))
    torch.testing.assert_close((ours, x.grad, weight.main_grad, bias.main_grad), (want, *grads), atol=2e-5, rtol=1e-5)


def test_frozen_layers_run_once_a_step_and_have_no_backward_pass(models):
    policy, calls = engines.build(models["gpt2"], model={"num_layers_unfrozen": 2}, reference=True), []
    for number, layer in enumerate(policy.stage.decoder.layers):
        layer.register_forward_hook(lambda _, __, output, number=number: calls.append((number, output.requires_grad)))
    with policy.reusing():
        policy.update(BATCH, likelihood, 0.01)
        policy.score([BATCH], reference=True)
    assert calls == [(0, False), (1, False), (2, False), (3, True), (4, True), (3, False), (4, False)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_reference_stays_the_starting_model_and_the_policy_comes_back(dtype, models):
    policy = engines.build(models["llama"], dtype=dtype, reference=True)
    start = policy.score([BATCH])["logprobs"]
    policy.update(BATCH, likelihood, 0.01)
    moved = policy.score([BATCH])["logprobs"]
    assert torch.equal(policy.score([BATCH], reference=True)["logprobs"], start)
    assert torch.equal(policy.score([BATCH])["logprobs"], moved)
    assert moved.sum() > start.sum()


def test_bf16_keeps_fp32_masters_and_is_as_close_as_hugging_faces(models):
    policy = engines.build(models["llama"], dtype=torch.bfloat16)
    exact, rounded = (
        torch.cat(
            [
                engines.logprobs(AutoModelForCausalLM.from_pretrained(models["llama"], dtype=x), e)
                for e in BATCH.episodes
            ]
        )
        for x in (torch.float32, torch.bfloat16)
    )
    assert (policy.score([BATCH])["logprobs"][BATCH.mask] - exact).norm() < 1.5 * (rounded - exact).norm()
    policy.update(BATCH, likelihood, 1e-6)  # far too small a step for bf16 to hold
    (norm,) = (piece for piece in policy.state.owned() if piece.name == "weight/model.norm.weight")
    moved = (norm.view - policy.stage.spec.pretrained.tensors.read("model.norm.weight")).abs()
    torch.testing.assert_close(moved, torch.full_like(moved, 1e-6), atol=2e-7, rtol=0)


def test_targets_move_at_a_rate_too_small_for_bf16(models):
    policy = engines.build(models["gpt2"], dtype=torch.bfloat16, heads=(Head("q", 8, vocabulary=True, target=True),))
    for target, head in policy.stage.heads.targets():
        target.data.fill_(1)
        head.data.fill_(2)
    policy.move_targets(0.001)
    assert [target.unique().item() for target, _ in policy.stage.heads.targets()] == pytest.approx([1.001] * 4)


def test_a_step_that_is_not_finite_changes_nothing(models):
    policy = engines.build(models["gpt2"])
    before = [piece.view.clone() for piece in policy.state.owned()]
    metrics = policy.update(BATCH, lambda batch, output: (likelihood(batch, output)[0] * torch.inf, {}), 0.1)
    assert not math.isfinite(metrics["loss"])
    assert policy.optimizer.updates == 0
    torch.testing.assert_close([piece.view for piece in policy.state.owned()], before, atol=0, rtol=0)


def test_warm_up_then_decay():
    rates = {
        schedule: [
            OptimSettings(lr=1, warmup_steps=2, final_ratio=0, schedule=schedule).learning_rate(step, 5)
            for step in range(1, 6)
        ]
        for schedule in ("cosine", "linear", "constant")
    }
    assert rates["cosine"] == pytest.approx([0.5, 1, 1, 0.75, 0.25])
    assert rates["linear"] == pytest.approx([0.5, 1, 1, 2 / 3, 1 / 3])
    assert rates["constant"] == [0.5, 1, 1, 1, 1]


class Unplaced(TorchFunctionMode):
    """Notes each line under `root` that makes a tensor with no device: on a GPU it would land on the host."""

    def __init__(self, root):
        super().__init__()
        self.root, self.lines = str(root), set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        caller = sys._getframe(1)
        ours = caller.f_code.co_filename.startswith(self.root)
        # safetensors calls `asarray` from native code, so that call seems to come from our line.
        if (
            ours
            and function is not torch.asarray
            and function in _device_constructors()
            and "device" not in (kwargs or {})
        ):
            self.lines.add(f"{caller.f_code.co_filename}:{caller.f_lineno}")
        return function(*args, **kwargs or {})


def test_the_watch_for_unplaced_tensors_sees_one():
    with Unplaced(__file__) as watch:
        torch.arange(3)
        torch.zeros(3, device="cpu")
    assert len(watch.lines) == 1


@pytest.mark.parametrize(
    "name",
    [
        "ilql_two_q",
        "ilql_full_lora",
        "ppo_critic",
        "grpo_reward_model",
        "grpo_small_cache",
        "gkd",
        "kto",
        "orpo",
        "grpo_hybrid_experts",
    ],
)
def test_every_tensor_is_made_with_a_device(name, models, tmp_path):
    with Unplaced(Path(nemo_rl.__file__).parent) as watch:
        jobs.fit(case(name, models, generation={"top_p": 0.9}), tmp_path)
    assert watch.lines == set()


def test_only_the_kernels_interface_asks_which_device_it_is_on():
    question = re.compile(r"\.is_(cpu|cuda)\b|device\.type (==|!=|in)|\[\w*\.?device\.type\]|torch\.cuda\.")
    engine = Path(nemo_rl.__file__).parent / "engine"
    asking = {path.relative_to(engine).parts[0] for path in engine.rglob("*.py") if question.search(path.read_text())}
    assert asking == {"kernels", "parallel"}


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_megatrons_config_describes_the_model(family, models):
    config, theirs = engines.build(models[family]).stage.config, AutoConfig.from_pretrained(models[family])
    heads = theirs.num_attention_heads
    assert (config.num_layers, config.hidden_size) == (theirs.num_hidden_layers, theirs.hidden_size)
    assert (config.num_attention_heads, config.num_query_groups) == (
        heads,
        getattr(theirs, "num_key_value_heads", heads),
    )
    assert config.gated_linear_unit == (family not in ("gpt2", "gpt_neox"))
