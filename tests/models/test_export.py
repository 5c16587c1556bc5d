"""Exports, as other libraries read them."""

import importlib.util
import json

import engines
import jobs
import peft
import pytest
import tiny
import torch
from cases import case
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, pipeline

import nemo_rl
from nemo_rl import cli
from nemo_rl.data.rows import Row
from nemo_rl.errors import UserError
from nemo_rl.models import budgets
from nemo_rl.models.pretrained import PretrainedModel
from nemo_rl.rollout.rewards.arguments import Sample
from nemo_rl.rollout.rewards.classifier import Classifier

pytestmark = pytest.mark.usefixtures("elsewhere")


@pytest.mark.parametrize("name", ["ilql_frozen_recomputed", "ilql_full_lora", "ppo_frozen", "grpo_lora"])
def test_hugging_face_reads_the_export_as_the_trained_model(name, models, tmp_path, monkeypatch):
    monkeypatch.setattr(budgets, "FILE_BYTES", 100_000 if "ppo" in name else 1 << 30)
    job, batch = case(name, models, generation={"temperature": 1}), engines.ragged(len(tiny.TOKENS))
    want = jobs.fit(job, tmp_path).policy.score([batch])["logprobs"][batch.mask]
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(report.values())
    loaded = [model]
    if "lora" in name:
        import peft

        base = AutoModelForCausalLM.from_pretrained(job["model"]["path"])
        loaded.append(peft.PeftModel.from_pretrained(base, tmp_path / "export/adapter"))
    for model in loaded:
        torch.testing.assert_close(
            torch.cat([engines.logprobs(model, e) for e in batch.episodes]), want, atol=1e-5, rtol=0
        )


def test_an_ilql_export_decodes_as_the_run_did(models, tmp_path):
    job = case("ilql_full", models)
    jobs.fit(job, tmp_path / "run")
    cli.main(["export", f"checkpoint={tmp_path}/run/checkpoints/step_3", f"output={tmp_path}/again"])
    for name in ("model.safetensors", "heads.safetensors"):
        torch.testing.assert_close(load_file(tmp_path / "again" / name), load_file(tmp_path / "run/export" / name))
    settings = {
        "eval_prompts": job["eval"],
        "generation": job["generation"],
        "trainer": {"max_steps": 0},
        "logger": "none",
    }
    loaded = nemo_rl.train(tmp_path / "again", **settings, run={"dir": tmp_path / "eval"})
    want = [row["output"] for row in tiny.read_jsonl(tmp_path / "run/completions/step_3.jsonl")]
    assert loaded.policy.optimizer.shards == []
    assert (loaded.settings.beta, loaded.generate(job["eval"])) == (2, want)


@pytest.mark.parametrize("family", ["gpt_neox", "qwen3"])
def test_peft_loads_an_adapter_exported_alone(family, models, tmp_path):
    job, batch = case("dpo", models, model={"path": models[family], "lora": {"rank": 2}}), engines.ragged(40)
    want = jobs.fit(job, "run").policy.score([batch])["logprobs"][batch.mask]
    cli.main(["export", "checkpoint=run", "output=adapter", "merged=false"])
    model = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")
    torch.testing.assert_close(torch.cat([engines.logprobs(model, e) for e in batch.episodes]), want, atol=1e-5, rtol=0)
    assert not list(tmp_path.glob("adapter/model*"))
    with pytest.raises(UserError, match=r"is a LoRA adapter\. Use model\.path=.* model\.lora\.path=adapter"):
        PretrainedModel("adapter")


@pytest.mark.parametrize("name", ["ilql_full", "ilql_full_one_q", "ilql_full_lora"])
def test_the_exports_processor_makes_generate_follow_ilql(name, models):
    prompts = tiny.prompts()
    want = jobs.fit(case(name, models), "run").generate(prompts, temperature=0)
    spec = importlib.util.spec_from_file_location("steering", "run/export/steering.py")
    spec.loader.exec_module(steering := importlib.util.module_from_spec(spec))
    model, tokenizer = AutoModelForCausalLM.from_pretrained("run/export"), AutoTokenizer.from_pretrained("run/export")
    inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")

    def completions(**options):
        ids = model.generate(**inputs, max_new_tokens=10, eos_token_id=tiny.ENDS, pad_token_id=tiny.EOS, **options)
        texts = [text.replace("</s>", "") for text in tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :])]
        return [text.rstrip("6789") for text in texts]

    assert completions(logits_processor=[steering.Steering(model, "run/export")]) == want != completions()


@pytest.mark.parametrize(("family", "chat", "lora"), [("gpt2", False, 0), ("llama", True, 0), ("gpt_neox", True, 2)])
def test_a_reward_model_gives_the_same_scores_to_transformers_and_as_a_reward(family, chat, lora, models):
    """The base model pads with the id that ends each of these texts."""
    template = tiny.TEMPLATE.replace("</s>\n", "</s>")
    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} if chat else row for row in tiny.answered()]
    model = {"path": models[family], "chat_template": template, "lora": {"rank": lora}}
    algorithm = jobs.fit(case("reward", models, model=model, train=rows, eval=rows), "run")
    batch = algorithm.experience([e for row in algorithm.trainer.datamodule.eval_rows for e in row.episodes])
    want = algorithm.policy.score([batch])["score"][batch.last]
    assert want.std() > 0.01

    samples = [Sample(Row(row["prompt"]), row[side]) for row in rows for side in ("chosen", "rejected")]
    tokenizer = AutoTokenizer.from_pretrained("run/export")
    texts = [
        tokenizer.apply_chat_template([*s.row.prompt, {"role": "assistant", "content": s.output}], tokenize=False)
        if chat
        else s.row.prompt + s.output + tokenizer.eos_token
        for s in samples
    ]
    loaded = [AutoModelForSequenceClassification.from_pretrained("run/export")]
    if lora:
        options = {"num_labels": 1, "pad_token_id": tokenizer.pad_token_id}
        base = AutoModelForSequenceClassification.from_pretrained(models[family], **options)
        loaded.append(peft.PeftModel.from_pretrained(base, "run/export/adapter"))
    for model in loaded:
        logits = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits
        torch.testing.assert_close(logits, want[:, None], atol=1e-5, rtol=0)
    (reward := Classifier("run/export", None)).load(engines.context())
    assert reward.score(engines.ranks_in_turn(1), samples)["export"] == pytest.approx(want.tolist(), abs=1e-5)

    jobs.fit(case("reward", models, model={"path": "run/export"}, train=rows, eval=rows), "again")
    assert jobs.metrics(algorithm.trainer.strategy.folder.path)[-1]["eval/loss"] == pytest.approx(
        jobs.metrics(algorithm.trainer.strategy.folder.path.with_name("again"))[0]["eval/loss"], abs=1e-5
    )
    with pytest.raises(UserError, match="is a classifier"):
        jobs.fit(case("sft", models, model={"path": "run/export"}), "language")


def test_the_generation_config_is_kept_and_stops_where_training_did(tmp_path):
    path = tiny.save_model(tmp_path / "model", "llama")
    (tmp_path / "model/generation_config.json").write_text('{"do_sample": true, "top_p": 0.7, "eos_token_id": 1}')
    nemo_rl.train(path, samples=["ab"], algorithm="sft", run={"dir": "run"}, logger="none")
    want = {"bos_token_id": 0, "do_sample": True, "top_p": 0.7, "eos_token_id": [1, 2]}
    assert json.loads((tmp_path / "run/export/generation_config.json").read_text()) == want
    assert AutoTokenizer.from_pretrained("run/export").chat_template == tiny.TEMPLATE


def test_the_export_stops_at_the_ids_and_strings_that_ended_rollouts(models):
    algorithm = jobs.fit(case("rloo", models, generation={"stop": ["a", "e", "y"]}), "run")
    generate = pipeline("text-generation", "run/export", do_sample=False, max_new_tokens=30, return_full_text=False)
    for prompt, want in zip(
        tiny.prompts(),
        algorithm.generate(tiny.prompts(), temperature=0, max_new_tokens=30, skip_special_tokens=True),
        strict=True,
    ):
        assert generate(prompt, tokenizer=generate.tokenizer)[0]["generated_text"].rstrip("aey6789") == want
