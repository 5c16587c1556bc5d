"""What a GPU runs, on a CPU: its kernels in Triton's interpreter, its bursts of decoding and its fixed buffers."""

import engines
import jobs
import numpy as np
import pytest
import tiny
import torch
from cases import case, densely
from test_layouts import assert_matches
from transformers import AutoModelForCausalLM

from nemo_rl.types.batch import Batch
from nemo_rl.types.episode import Episode
from nemo_rl.types.sampler import Sampling


@pytest.mark.parametrize(
    "family",
    ["qwen3_5_text", "gpt_oss", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("gpt2", "mistral", "qwen3"))],
)
def test_decoding_follows_hugging_faces_model(family, tmp_path, request):
    """Rows finish within a burst, move between slots and are replaced, under graphs of several sizes."""
    prompts = [episode.prompt for episode in engines.ragged(len(tiny.TOKENS), 12, 6, prefix=16).episodes]
    sampling = Sampling(12, eos=frozenset(tiny.ENDS), max_cache_tokens=300)
    shape = {name: kinds[:2] for name, kinds in tiny.FAMILIES[family].items() if name == "layer_types"}
    path = tiny.save_model(tmp_path, family, **shape, **{"n_layer" if family == "gpt2" else "num_hidden_layers": 2})
    plain = engines.generate(engines.build(path), prompts, sampling)
    kernels = request.getfixturevalue("as_on_a_gpu")
    completions, model = (
        engines.generate(engines.build(path), prompts, sampling),
        AutoModelForCausalLM.from_pretrained(path),
    )
    assert kernels.replays > 8 and {completion.finish for completion in completions} == {"eos", "length"}
    assert [x.tokens.tolist() for x in completions] == [x.tokens.tolist() for x in plain]
    for prompt, completion in zip(prompts, completions, strict=True):
        want = engines.logprobs(model, Episode.of(prompt, completion.tokens))
        torch.testing.assert_close(torch.from_numpy(completion.logprobs), want, atol=1e-5, rtol=0)


def test_a_graph_refuses_a_step_that_reads_on_the_host(as_on_a_gpu):
    replay = as_on_a_gpu.graph_recorder()(lambda: torch.ones(1).item())
    with pytest.raises(AssertionError):
        replay()


def test_graphs_are_recorded_once_and_follow_the_cache_and_the_adapter(as_on_a_gpu, tmp_path):
    path = tiny.save_model(tmp_path, "llama", num_hidden_layers=1)
    policy, prompts = engines.build(path, model={"lora": {"rank": 2}}), [engines.ids(5, 6), engines.ids(7)]
    engines.generate(policy, prompts, Sampling(5))
    policy.update(engines.ragged(9, 5), lambda part, output: (part.token_mean(output["logprobs"]), {}), 0.1)
    completions = engines.generate(policy, prompts * 2, Sampling(5))
    assert as_on_a_gpu.recorded == 1
    batch = Batch.of([Episode.of(prompt, x.tokens) for prompt, x in zip(prompts * 2, completions, strict=True)])
    found = torch.from_numpy(np.stack([x.logprobs for x in completions]))
    torch.testing.assert_close(found, policy.score([batch])["logprobs"], atol=1e-5, rtol=0)


@pytest.mark.exhaustive
def test_training_and_graphs_under_tensor_and_pipeline_parallelism_equal_the_dense_version(models, tmp_path):
    job = case("ilql", models, eval=tiny.prompts(3), generation={"max_new_tokens": 3})
    if torch.cuda.is_available():
        pytest.skip("the GPU itself is tested")
    jobs.launch(
        [(job | {"parallel": {"tensor": 2, "pipeline": 2}, "as_on_a_gpu": True}, tmp_path / "run")], 4, tmp_path
    )
    assert_matches(tmp_path / "run", densely(job))
