"""A KV cache little larger than the tokens that are alive costs hardly a step, under every layout."""

import itertools
import json
import os

import jobs
import numpy as np
import tiny

LAYOUTS = {"one": (1, {}), "dp2": (2, {"tensor": 1}), "tp2": (2, {"tensor": 2}), "pp2": (2, {"pipeline": 2})}
PROMPTS, GROUP = ["".join(letters) for letters in itertools.permutations("abcd")], 8


def record(outputs, completion_ids, prompts):
    """As a reward, it writes down what was sampled."""
    with open(f"{os.environ['SAMPLES']}_{os.environ['RANK']}", "a") as file:
        file.write(json.dumps(list(zip(prompts, completion_ids, strict=True))) + "\n")
    return [len(output) for output in outputs]


def test_geometric_lengths_of_mean_50_in_a_cache_of_1_3_times_the_live_tokens(tmp_path, monkeypatch):
    path = tiny.save_model(
        tmp_path / "model", "llama", num_hidden_layers=2, max_position_embeddings=4096, vocab_size=50
    )

    def step(name, cache_tokens):
        """At so high a temperature, each of the 50 ids is as likely as the EOS."""
        (devices, parallel), folder = LAYOUTS[name], tmp_path / f"{name}_{cache_tokens}"
        monkeypatch.setenv("SAMPLES", f"{folder}_samples")
        job = {"name": "grpo", "model": path, "train": PROMPTS, "eval": None, "parallel": parallel}
        job |= {"reward_fn": f"{__file__}:record", "batch": {"size": len(PROMPTS), "max_tokens": 4096}}
        job |= {"algorithm": {"group_size": GROUP}, "trainer": {"max_steps": 1}, "data": {"eval_replies": 1}}
        job["generation"] = {"max_new_tokens": 2000, "temperature": 1e3, "max_cache_tokens": cache_tokens}
        job["generation"]["eval"] = {"max_new_tokens": 1}
        jobs.launch([(job, folder)], devices, tmp_path) if devices > 1 else jobs.fit(job, folder)
        calls = [call for file in sorted(tmp_path.glob(f"{folder.name}_samples_*")) for call in tiny.read_jsonl(file)]
        samples = [sample for call in calls if len(call) > 1 for sample in call]
        return samples, jobs.metrics(folder)[-1]["rollout/decode_steps"]

    want = step("one", None)[0]
    assert len(want) == len(PROMPTS) * GROUP and 40 < np.mean([len(ids) for _, ids in want]) < 60
    for name, (_, parallel) in LAYOUTS.items():
        replicas = 2 if parallel == {"tensor": 1} else 1
        own = np.array([len(ids) for _, ids in want]).reshape(-1, replicas, GROUP).swapaxes(0, 1)
        # A prompt is counted for each of its rows, and a token is alive until its row finishes.
        live = max(((lengths >= n) * (len(PROMPTS[0]) + n)).sum() for lengths in own for n in range(2000))
        (free, free_steps), (bounded, steps) = step(name, None), step(name, max(2004, int(1.3 * live)))
        assert free == bounded == want
        assert steps <= 1.05 * free_steps, name
