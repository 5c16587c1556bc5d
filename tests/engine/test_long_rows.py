"""Context parallelism, interleaved pipelines, and reducing gradients during the backward pass."""

import json

import jobs
import pytest
import tiny
import torch
from cases import case, densely
from test_layouts import assert_matches

# Of the answer `b`, one rank has the trained token's state and the next rank the token itself.
ROWS = {
    "one_row": [{"prompt": "abcdefg", "completion": ""}],
    "two_rows": [{"prompt": "abc", "completion": "b"}, {"prompt": "defg", "completion": "hi"}],
}
LEGS = [
    {"context": 2, "tensor": 2},
    {"pipeline": 2, "virtual_pipeline": 2},
    {"context": 2, "pipeline": 2},
    {"context": 4},
]
FIVE_STEPS = {"trainer": {"max_steps": 5}}


def short(models, name, **more):
    return case("sft", models, train=ROWS[name] * 3, batch={"size": len(ROWS[name])}, **more)


def long_row(path, **more):
    job = {"name": "sft", "model": path, "train": [{"prompt": "a", "completion": "bc" * 1000}], "eval": None}
    return job | {"reward_fn": None, "batch": {"size": 1}, "trainer": {"max_steps": 1}, "trace": True} | more


@pytest.fixture(scope="module")
def on_four(models, tmp_path_factory):
    home = tmp_path_factory.mktemp("long_rows")
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 2048}
    work = [(short(models, name, parallel={"context": 4}), home / name) for name in ROWS]
    work.append((long_row(tiny.save_model(home / "model", "llama", **heads), parallel={"context": 4}), home / "long"))
    work.append((case("sft", models, eval=None, trace=True, batch={"max_tokens": 20}), home / "buckets"))
    for name in ("ppo", "ilql_two_q"):
        work += [(case(name, models, **FIVE_STEPS, parallel=x, preempt=n), home / name) for n, x in enumerate(LEGS, 1)]
    jobs.launch(work, 4, home)
    return home


def trace(folder, rank=0):
    return json.loads((folder / f"trace_{rank}.json").read_text())


@pytest.mark.parametrize("name", ROWS)
def test_rows_so_short_that_some_context_ranks_have_no_trained_token(name, models, on_four):
    assert_matches(on_four / name, densely(short(models, name)))


def test_four_context_ranks_each_keep_about_a_quarter_of_the_activations(on_four, tmp_path):
    jobs.fit(long_row(str(on_four / "model")), tmp_path)
    shares = [trace(on_four / "long", rank)[0] / trace(tmp_path)[0] for rank in range(4)]
    assert min(shares) > 0.2 and max(shares) <= 0.3, shares


def test_buckets_are_reduced_before_the_backward_pass_ends_with_the_same_result(models, on_four, tmp_path):
    events = [event for event in trace(on_four / "buckets") if isinstance(event, str)]
    last = len(events) - events[::-1].index("the first layer's backward pass")
    assert events[last - 3 : last - 1] == ["bucket"] * 2 and "bucket" in events[last:]
    jobs.fit(case("sft", models, eval=None), tmp_path)
    torch.testing.assert_close(jobs.saved(on_four / "buckets", 3), jobs.saved(tmp_path, 3), atol=1e-5, rtol=0)


def test_an_export_that_several_ranks_wrote_has_the_checkpoints_weights(on_four):
    assert len(list(on_four.glob("buckets/export/model-*.safetensors"))) >= 4
    exported = {
        f"policy/weight/{name}": x for name, x in tiny.load_model(on_four / "buckets/export").named_parameters()
    }
    torch.testing.assert_close(exported, jobs.saved(on_four / "buckets", 3, "/weight/"), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["ppo", "ilql_two_q"])
def test_a_run_resumes_across_context_and_interleaved_layouts(name, models, on_four, tmp_path):
    for folder in (on_four / name, tmp_path):
        jobs.fit(case(name, models, **FIVE_STEPS), folder)
    torch.testing.assert_close(jobs.saved(on_four / name, 5), jobs.saved(tmp_path, 5), atol=1e-5, rtol=0)
