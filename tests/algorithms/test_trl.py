"""Our losses against those of TRL's own trainers, on the same model and rows, over three steps."""

import importlib

import datasets
import jobs
import pytest
import tiny
import torch
from pytorch_lightning import Callback
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

ROWS = tiny.answered(6)
ANSWERS, PAIRS = ("prompt", "completion"), ("prompt", "chosen", "rejected")
RATE = 3e-3
# Ours, our settings, TRL's trainer, its settings, the columns.
PEERS = {
    "sft": ("sft", {}, "trl.SFT", {}, ANSWERS),
    "reward": ("reward", {"center_weight": 0.1}, "trl.Reward", {"center_rewards_coefficient": 0.1}, PAIRS),
    "dpo": ("dpo", {"beta": 0.3}, "trl.DPO", {"beta": 0.3}, PAIRS),
    "ipo": ("ipo", {"beta": 0.5}, "trl.DPO", {"beta": 0.5, "loss_type": "ipo"}, PAIRS),
    "cpo": ("cpo", {"label_smoothing": 0.2}, "trl.experimental.cpo.CPO", {"label_smoothing": 0.2}, PAIRS),
    "simpo": (
        "simpo",
        {},
        "trl.experimental.cpo.CPO",
        {"loss_type": "simpo", "beta": 2.0, "simpo_gamma": 1.0, "cpo_alpha": 0.0},
        PAIRS,
    ),
    "kto": ("kto", {"undesirable_weight": 2}, "trl.KTO", {"undesirable_weight": 2.0}, (*ANSWERS, "label")),
    **{
        f"gkd_{beta}": (
            "gkd",
            {"beta": beta, "student_share": 0},
            "trl.experimental.gkd.GKD",
            {"beta": beta, "lmbda": 0},
            (),
        )
        for beta in (0.0, 0.5, 1.0)
    },
}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """With BOS before every text, as TRL's CPO and ORPO force it, and a template that ends at the end of a turn."""
    from tokenizers import processors

    home, tokenizer = tmp_path_factory.mktemp("peers"), tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.chat_template = tiny.TEMPLATE.replace("</s>\n", "</s>")
    tokenizer.pad_token = "9"
    made = {
        "policy": tiny.save_model(home / "policy", "llama"),
        "scorer": tiny.save_model(home / "scorer", "llama", classifier=True),
        "teacher": tiny.save_model(home / "teacher", "llama", seed=2, hidden_size=48),
    }
    for path in made.values():
        tokenizer.save_pretrained(path)
    return made


def ours(name, settings, path, rows, folder):
    optim = {"lr": RATE, "schedule": "constant", "eps": 1e-3, "clip": 1.0}
    job = {"name": name, "algorithm": settings, "model": path, "train": rows, "eval": None, "reward_fn": None}
    jobs.fit(job | {"optim": optim, "batch": {"size": len(rows), "max_tokens": 40}}, folder)
    return jobs.metrics(folder)


def trainer(where, settings, path, rows, folder, **more):
    home, _, name = where.rpartition(".")
    module = importlib.import_module(home)
    optimizer = {"learning_rate": RATE, "lr_scheduler_type": "constant", "adam_epsilon": 1e-3, "adam_beta2": 0.95}
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "output_dir": str(folder)}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "train_sampling_strategy": "sequential"}
    steps = {"per_device_train_batch_size": len(rows), "max_steps": 3, "logging_steps": 1}
    kind = AutoModelForSequenceClassification if name == "Reward" else AutoModelForCausalLM
    return getattr(module, f"{name}Trainer")(
        model=kind.from_pretrained(path),
        args=getattr(module, f"{name}Config")(**optimizer, **quiet, **plain, **steps, **settings),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(path),
        **more,
    )


def chats(row):
    return {"messages": [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["chosen"]}]}


@pytest.mark.parametrize("case", PEERS)
def test_losses_and_gradient_norms_agree(case, paths, tmp_path):
    name, settings, where, theirs, columns = PEERS[case]
    rows = [{column: row[column] for column in columns} or chats(row) for row in ROWS]
    path, more = paths["scorer" if name == "reward" else "policy"], {}
    if name == "gkd":
        settings, more = settings | {"teacher": paths["teacher"]}, {"teacher_model": paths["teacher"]}
    peer = trainer(where, theirs, path, rows, tmp_path / "trl", **more)
    peer.train()
    want = [(row["loss"], row["grad_norm"]) for row in peer.state.log_history[:3]]
    found = [(row["train/loss"], row["train/grad_norm"]) for row in ours(name, settings, path, rows, tmp_path / "ours")]
    torch.testing.assert_close(torch.tensor(found), torch.tensor(want), atol=1e-4, rtol=0)


def test_orpo_agrees_but_for_the_prompt_in_its_cross_entropy(paths, tmp_path):
    rows = [{column: row[column] for column in PAIRS} for row in ROWS]
    peer = trainer("trl.experimental.orpo.ORPO", {"beta": 0.4}, paths["policy"], rows, tmp_path / "trl")
    peer.train()
    want, found = peer.state.log_history[0], ours("orpo", {"beta": 0.4}, paths["policy"], rows, tmp_path / "ours")[0]
    assert found["train/loss"] - found["train/nll"] == pytest.approx(want["loss"] - want["nll_loss"], abs=1e-4)
    answers = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
    peer = trainer("trl.SFT", {}, paths["policy"], answers, tmp_path / "sft")
    peer.train()
    assert found["train/nll"] == pytest.approx(peer.state.log_history[0]["loss"], abs=1e-4)


_CLIP = {"clip": 0.02, "clip_high": 0.04}
ONLINE = {
    "grpo": (_CLIP | {"mask_truncated": True}, {"loss_type": "dapo", "mask_truncated_completions": True}),
    "dapo": (_CLIP | {"overlong_penalty": 0}, {"loss_type": "dapo"}),
    "dr_grpo": (_CLIP, {"loss_type": "dr_grpo"}),
    "gspo": (_CLIP, {"loss_type": "grpo", "importance_sampling_level": "sequence"}),
    "cispo": ({"clip_high": 0.04}, {"loss_type": "cispo", "epsilon_high": 1.04}),
}


@pytest.mark.parametrize("name", ONLINE)
def test_online_losses_and_gradient_norms_agree_over_three_updates_on_the_same_completions(name, paths, tmp_path):
    """Advantages are not scaled, as TRL's standard deviation has Bessel's correction and ours does not."""
    (settings, theirs), seen, found = ONLINE[name], [], []

    def reward(completion_ids, **_):
        seen.append(completion_ids)
        return [sum(ids) % 7 / 3 + n % 2 / 10 for n, ids in enumerate(completion_ids)]

    class Spy(Callback):
        def on_train_start(self, trainer, algorithm):
            update = algorithm.update
            algorithm.update = lambda *arguments: found.append(update(*arguments)) or found[-1]

    job = {"name": name, "model": paths["policy"], "train": ["ab", "cde"], "eval": None, "reward_fn": reward}
    job |= {"algorithm": settings | {"group_size": 4, "epochs": 3, "scale_rewards": "none"}, "batch": {"size": 2}}
    job |= {"optim": {"lr": RATE, "schedule": "constant", "eps": 1e-3}, "generation": {"max_new_tokens": 30}}
    jobs.fit(job | {"trainer": {"max_steps": 1}, "data": {"eval_replies": 0}}, tmp_path / "ours", callbacks=[Spy()])
    options = {"num_generations": 4, "num_iterations": 3, "max_completion_length": 30, "scale_rewards": "none"}
    options |= {"epsilon": 0.02, "epsilon_high": 0.04, "shuffle_dataset": False} | theirs
    rows = [{"prompt": prompt} for prompt in job["train"]] * 4
    peer = trainer("trl.GRPO", options, paths["policy"], rows, tmp_path / "trl", reward_funcs=reward)
    generate = peer._generate_single_turn
    peer._generate_single_turn = lambda *arguments, **more: (seen[0], *generate(*arguments, **more)[1:])
    peer.train()
    want = [(row["loss"], row["grad_norm"]) for row in peer.state.log_history[:3]]
    assert found[-1]["clip_share"] > 0 and {len(ids) == 30 for ids in seen[0]} == {True, False}
    ours = [(row["loss"], row["grad_norm"]) for row in found]
    torch.testing.assert_close(torch.tensor(ours), torch.tensor(want), atol=1e-4, rtol=0)
