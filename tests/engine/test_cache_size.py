"""A KV cache little larger than the tokens that are alive costs hardly a step, under every layout."""

import itertools
import json
import os

import jobs
import numpy as np
import pytest
import tiny

LAYOUTS = {"dp2": {"tensor": 1}, "tp2": {"tensor": 2}, "pp2": {"pipeline": 2}}
PROMPTS, GROUP = ["".join(letters) for letters in itertools.permutations("abcd")], 8


def record(outputs, completion_ids, prompts, log):
    """As a reward, it writes down what was sampled."""
    with open(f"{log[0]}_{os.environ['RANK']}", "a") as file:
        file.write(json.dumps(list(zip(prompts, completion_ids, strict=True))) + "\n")
    return [len(output) for output in outputs]


@pytest.mark.exhaustive
def test_geometric_lengths_of_mean_50_in_a_cache_of_1_3_times_the_live_tokens(tmp_path):
    path = tiny.save_model(
        tmp_path / "model", "llama", num_hidden_layers=2, max_position_embeddings=4096, vocab_size=50
    )

    def job(name, cache_tokens):
        """At so high a temperature, each of the 50 ids is as likely as the EOS."""
        folder = tmp_path / f"{name}_{'bounded' if cache_tokens else 'free'}"
        rows = [{"prompt": prompt, "log": f"{folder}_samples"} for prompt in PROMPTS]
        made = {"name": "grpo", "model": path, "train": rows, "eval": None, "parallel": LAYOUTS.get(name, {})}
        made |= {"reward_fn": f"{__file__}:record", "batch": {"size": len(PROMPTS), "max_tokens": 4096}}
        made |= {"algorithm": {"group_size": GROUP}, "trainer": {"max_steps": 1}, "data": {"eval_replies": 1}}
        made["generation"] = {"max_new_tokens": 2000, "temperature": 1e3, "max_cache_tokens": cache_tokens}
        made["generation"]["eval"] = {"max_new_tokens": 1}
        return made, folder

    def outcome(name):
        calls = [call for file in sorted(tmp_path.glob(f"{name}_samples_*")) for call in tiny.read_jsonl(file)]
        samples = [sample for call in calls if len(call) > 1 for sample in call]
        return samples, jobs.metrics(tmp_path / name)[-1]["rollout/decode_steps"]

    jobs.fit(*job("one", None))
    want = outcome("one_free")[0]
    lengths = np.array([len(ids) for _, ids in want])
    assert len(lengths) == len(PROMPTS) * GROUP and 40 < lengths.mean() < 60

    def bound(replicas):
        """A prompt is counted for each of its rows, and a token is alive until its row finishes."""
        by_replica = lengths.reshape(-1, replicas, GROUP).swapaxes(0, 1)
        return int(1.3 * max(((own >= n) * (len(PROMPTS[0]) + n)).sum() for own in by_replica for n in range(2000)))

    jobs.fit(*job("one", bound(1)))
    work = [job(name, tokens) for name in LAYOUTS for tokens in (None, bound(2 if name == "dp2" else 1))]
    jobs.launch(work, 2, tmp_path)
    for name in ("one", *LAYOUTS):
        (free, free_steps), (bounded, steps) = outcome(f"{name}_free"), outcome(f"{name}_bounded")
        assert free == bounded == want
        assert steps <= 1.05 * free_steps, name
