"""The parity and decoding checks again, on CUDA.

In fp32 the tolerances are those of the CPU. In bf16 the yardstick is how far Hugging Face's own
bf16 model is from its fp32 one.
"""

import engines
import jobs
import numpy as np
import pytest
import tiny
import torch
from cases import CASES, MIXTURE_CASES, case, densely
from dense import as_stored
from lightning_fabric.plugins.environments.lightning import find_free_network_port
from test_layouts import LAYOUTS, assert_matches
from transformers import AutoModelForCausalLM

from nemo_rl.types.batch import Batch
from nemo_rl.types.episode import Episode
from nemo_rl.types.sampler import Sampling

pytestmark = pytest.mark.gpu
BF16 = {"accelerator": "cuda", "precision": "bf16-mixed"}
KERNELS = [(family, "flash") for family in tiny.CONFIGS] + [(family, "sdpa") for family in ("gpt2", "llama", "qwen2")]
KERNELS += [(family, "flash") for family in ("gemma3_text", "olmo3", "qwen3_moe", "gpt_oss", "qwen3_5_text")]
PREFIXES = dict.fromkeys(["mistral", "qwen3", "gpt_oss", "qwen3_5_text"], 150)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Heads of 64, a vocabulary of many blocks, and sequences longer than a flash tile."""
    home, shared = tmp_path_factory.mktemp("wide"), {"vocab_size": 5003}
    sizes = {"hidden_size": 256, "num_hidden_layers": 2, "max_position_embeddings": 1024}
    own = {
        "gpt2": {"n_embd": 256, "n_layer": 2, "n_positions": 1024},
        "mistral": sizes | {"sliding_window": 100},
        "qwen2": sizes | {"sliding_window": 37, "max_window_layers": 1},
        "qwen3": sizes | {"head_dim": 64},
    }
    two_kinds = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 100, "head_dim": 64}
    own |= {"gemma3_text": sizes | two_kinds, "olmo3": sizes | two_kinds}
    own["gpt_oss"] = sizes | two_kinds | {"intermediate_size": 64}
    own["qwen3_moe"] = sizes | {"head_dim": 64, "moe_intermediate_size": 64}
    own["qwen3_5_text"] = sizes | {"layer_types": ["linear_attention", "full_attention"]}
    own["qwen3_5_text"] |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    return {x: tiny.save_model(home / x, x, **own.get(x, sizes), **shared) for x in {name for name, _ in KERNELS}}


def peers(path):
    return [AutoModelForCausalLM.from_pretrained(path, dtype=x).cuda() for x in (torch.float32, torch.bfloat16)]


@pytest.mark.parametrize("name", CASES | MIXTURE_CASES)
def test_fp32_training_equals_the_dense_version(name, models, tmp_path):
    jobs.fit(case(name, models, trainer={"accelerator": "cuda"}), tmp_path)
    assert_matches(tmp_path, densely(case(name, models)))


@pytest.mark.parametrize("layout", ["dp2", "tp2_sp", "pp3", "tp2_pp2_dp2", "cp2_tp2", "interleaved_pp2_dp2", "ep2_dp2"])
def test_layouts_over_nccl_equal_the_dense_version(layout, models, tmp_path):
    """One GPU is enough: each rank poses as a node of its own, so NCCL joins them through local sockets."""
    ranks, parallel, _ = LAYOUTS[layout]
    names = list(MIXTURE_CASES) if "expert" in parallel else ["ilql", "ilql_full", "ppo_lora_top", "grpo_small_cache"]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port()), "OMP_NUM_THREADS": "1"}
    shared |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    nodes = [shared | {"NODE_RANK": str(rank), "NCCL_HOSTID": f"node{rank}"} for rank in range(ranks)]
    work = [(case(name, models, parallel=parallel, trainer={"accelerator": "cuda"}), tmp_path / name) for name in names]
    ppo = "ppo_experts" if "expert" in parallel else "ppo"
    work.append((case(ppo, models, parallel=parallel, trainer=BF16, optim={"lr": 0}), tmp_path / "bf16"))
    jobs.launch(work, 1, tmp_path, nodes)
    for name in names:
        assert_matches(tmp_path / name, densely(case(name, models)))
    for row in jobs.metrics(tmp_path / "bf16")[1:]:
        assert (row["train/ratio"], row["rollout/kl"]) == pytest.approx((1, 0), abs=1e-4)


@pytest.mark.parametrize(("family", "attention"), [pair for pair in KERNELS if pair[0] != "gpt_oss"])
def test_bf16_logprobs_and_gradients_are_as_close_as_hugging_faces(family, attention, wide):
    policy = engines.build(wide[family], "cuda", torch.bfloat16, 1500, {"attention": attention})
    batch, results = engines.ragged(5003, longest=300, prefix=PREFIXES.get(family, 0)), []
    for model in peers(wide[family]):
        logprobs = torch.cat([engines.logprobs(model, episode) for episode in batch.episodes])
        logprobs.mean().backward()
        results.append({"logprobs": logprobs.detach()} | {n: p.grad.float().cpu() for n, p in model.named_parameters()})
    exact, rounded = map(as_stored, results)
    ours = {name: torch.zeros_like(x) for name, x in exact.items()}
    ours["logprobs"] = policy.score([batch])["logprobs"][batch.mask]
    norm = policy.update(batch, lambda part, output: (part.token_mean(output["logprobs"]), {}), lr=0)["grad_norm"]
    for shard in policy.optimizer.shards:
        for piece in policy.state.slices(shard.weight, shard.master.grad, shard.first):
            name = piece.name.replace("embed_out", "lm_head")  # as transformers renames GPT-NeoX's on loading
            ours[name][piece.region] = piece.view.cpu() * max(1, norm)  # undoes the clipping
    for name, want in exact.items():
        assert (ours[name] - want).norm() <= 1.5 * (rounded[name] - want).norm(), name


@pytest.mark.parametrize(("family", "attention"), KERNELS)
def test_bf16_decoding_follows_hugging_faces_model(family, attention, wide):
    """Rows finish, move between slots and are replaced, under graphs of several sizes."""
    policy = engines.build(wide[family], "cuda", torch.bfloat16, model={"attention": attention})
    exact, rounded = peers(wide[family])
    prompts = [episode.prompt for episode in engines.ragged(5003, 200, 12, PREFIXES.get(family, 0)).episodes]
    sampling = Sampling(60, eos=frozenset(range(0, 5003, 30)), max_cache_tokens=40 * 260)
    completions = engines.generate(policy, prompts, sampling)
    assert {completion.finish for completion in completions} == {"eos", "length"}
    episodes = [Episode.of(prompt, completion.tokens) for prompt, completion in zip(prompts, completions, strict=True)]
    with torch.no_grad():
        want, theirs = (torch.cat([engines.logprobs(model, e) for e in episodes]) for model in (exact, rounded))
    ours = torch.from_numpy(np.concatenate([completion.logprobs for completion in completions]))
    assert (ours - want).norm() <= 1.5 * (theirs - want).norm()
    assert (ours - want).abs().max() <= 2 * (theirs - want).abs().max()


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_fp32_greedy_decoding_gives_hugging_faces_tokens(family, wide):
    prompts = [episode.prompt for episode in engines.ragged(5003).episodes]
    completions = engines.generate(engines.build(wide[family], "cuda"), prompts, Sampling(20, temperature=0))
    model = peers(wide[family])[0]
    assert [completion.tokens.tolist() for completion in completions] == [
        engines.greedy(model, prompt, 20) for prompt in prompts
    ]


def test_a_long_row_beside_short_ones_is_as_close_as_hugging_faces(tmp_path):
    """From Hopper on, it goes through cuDNN."""
    path = tiny.save_model(tmp_path, "llama", hidden_size=256, num_hidden_layers=2, max_position_embeddings=8192)
    episodes = [Episode.of([3], np.random.default_rng(0).integers(3, 41, length)) for length in (9, 5000, 70)]
    with torch.no_grad():
        want, theirs = (torch.cat([engines.logprobs(model, e) for e in episodes]) for model in peers(path))
    scored = engines.build(path, "cuda", torch.bfloat16, 8192).score([Batch.of(episodes)])
    assert (scored["logprobs"][scored.mask] - want).norm() <= 1.5 * (theirs - want).norm()


def test_decoding_again_and_again_holds_no_more_memory(wide):
    policy = engines.build(wide["llama"], "cuda", torch.bfloat16)
    prompts, reserved = [episode.prompt for episode in engines.ragged(5003, groups=12).episodes], []
    for _ in range(12):
        engines.generate(policy, prompts, Sampling(30, top_k=50, top_p=0.9, eos=frozenset(range(0, 5003, 10))))
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[3]


@pytest.mark.parametrize("name", ["ppo", "ppo_frozen", "ppo_lora_top"])
def test_bf16_with_a_rate_of_zero_has_ratio_one_and_no_kl(name, models, tmp_path):
    assert jobs.fit(case(name, models, trainer=BF16, optim={"lr": 0}), tmp_path).policy.stage.flash
    for row in jobs.metrics(tmp_path)[1:]:
        assert (row["train/ratio"], row["rollout/kl"]) == pytest.approx((1, 0), abs=1e-4)


@pytest.mark.parametrize("name", ["sft_system_prompt", "reward", "dpo", "ipo_lora", "simpo", "orpo", "kto", "gkd"])
def test_bf16_starts_with_the_dense_versions_loss(name, models, tmp_path):
    jobs.fit(case(name, models, trainer=BF16), tmp_path)
    want = densely(case(name, models))["steps"][0]["train/loss"]
    assert jobs.metrics(tmp_path)[1]["train/loss"] == pytest.approx(want, rel=0.03)


@pytest.mark.parametrize("name", ["ilql", "ilql_full", "ppo_lora_top", "dpo"])
def test_bf16_resumes_where_it_stopped(name, models, tmp_path):
    jobs.fit(case(name, models, trainer=BF16), tmp_path / "whole")
    jobs.fit(case(name, models, trainer=BF16, preempt=1), tmp_path / "broken")
    jobs.fit(case(name, models, trainer=BF16), tmp_path / "broken")
    torch.testing.assert_close(jobs.saved(tmp_path / "broken", 3), jobs.saved(tmp_path / "whole", 3), atol=1e-5, rtol=0)
