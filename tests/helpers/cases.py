"""The training runs that are repeated under every layout. A new algorithm joins with one line."""

import dense
import tiny
from dense_ilql import ilql
from dense_offline import Offline

from nemo_rl.settings import merge

# Adam divides by the gradient's size, so with a tiny eps it would blow rounding noise up to a full step.
_BASE = {
    "optim": {"lr": 3e-3, "eps": 1e-3, "weight_decay": 0.1, "clip": 1.0},
    "generation": {"max_new_tokens": 10, "temperature": 0.8, "eos_ids": tiny.ENDS},
    "eval": tiny.prompts(5),
}
_ILQL = _BASE | {
    "name": "ilql",
    "algorithm": {"gamma": 0.9, "expectile": 0.7, "cql_weight": 0.1, "awac_weight": 0.5, "awac_beta": 0.3}
    | {"target_rate": 0.3, "target_every": 2, "beta": 2.0},
    "generation": {"max_new_tokens": 10, "top_k": 20, "eos_ids": tiny.ENDS},
    "train": tiny.dialogues(),
    "batch": {"size": 6, "max_tokens": 60},
}
_TIED = merge(
    _ILQL, {"algorithm": {"head_width": 12, "head_lr": 0.03, "target_every": 1, "cql_weight": 0, "beta": 4.0}}
)
_ONLINE = _BASE | {"train": tiny.prompts(), "batch": {"size": 3, "max_tokens": 60}}
_PPO = _ONLINE | {
    "name": "ppo",
    "algorithm": {"group_size": 2, "minibatches": 2, "epochs": 2, "head_width": 12, "gamma": 0.95, "gae_lambda": 0.9}
    | {"clip": 0.05, "value_clip": 0.01, "value_weight": 0.7, "entropy_weight": 0.05, "reward_clip": 1.5}
    | {"kl_weight": 0.1, "kl_target": 0.5, "kl_horizon": 20, "scale_rewards": True},
}
_GROUPS = {"group_size": 4, "minibatches": 1, "epochs": 1}
_GRPO = _ONLINE | {"name": "grpo", "algorithm": _GROUPS | {"clip": 0.05, "kl_weight": 0.1}}
_RELATIVE = _ONLINE | {"algorithm": {"group_size": 3, "minibatches": 1, "epochs": 2, "kl_weight": 0.0}}
_RELATIVE |= {"reward_fn": f"{tiny.__file__}:has_vowel", "eval": tiny.prompts(2)}
_OFFLINE = _BASE | {"train": tiny.answered(), "batch": {"size": 6, "max_tokens": 45}}  # step 3 starts an epoch


def _offline(name, **algorithm):
    return _OFFLINE | {"name": name, "algorithm": algorithm} | ({"eval": tiny.answered(3)} if name == "reward" else {})


def _system(base):
    """All prompts start alike, and one is no more than that start."""
    prompts = ["abcdefghijklmnopq" + prompt[: n % 4] for n, prompt in enumerate(tiny.prompts(12))]
    rows = [row | {"prompt": prompt} for row, prompt in zip(tiny.answered(), prompts, strict=True)]
    return {"train": rows if base is _OFFLINE else prompts, "eval": prompts[:4], "batch": {"max_tokens": 200}}


_GKD = _offline("gkd", teacher="teacher", beta=0.3, student_share=0.5, temperature=1.5)

# Name: the algorithm, the model, and what differs.
CASES = {
    "ilql": (_TIED, "llama", {"algorithm": {"gamma": 1.0}}),
    "ilql_two_q": (
        _TIED,
        "gpt2",
        {"algorithm": {"q_heads": 2, "cql_weight": 0.1, "td_lambda": 0.6, "target_rate": 0.4}},
    ),
    "ilql_lora": (_TIED, "gpt2", {"model": {"lora": "gpt2_adapter", "recompute": True}, "batch": {"max_tokens": 7}}),
    "ilql_full": (_ILQL, "gpt2_heads", {}),
    "ilql_full_one_q": (_ILQL, "llama_head", {"batch": {"max_tokens": 7}}),
    "ilql_frozen_recomputed": (_ILQL, "gpt2_heads", {"model": {"num_layers_unfrozen": 2, "recompute": True}}),
    "ilql_full_lora": (_ILQL, "gpt2_heads", {"model": {"lora": "gpt2_adapter", "recompute": 2}}),
    "ilql_one_row": (_ILQL, "llama_head", {"batch": {"size": 1}}),
    "ppo": (_PPO, "gpt2", {"model": {"offload_reference": True}, "batch": {"max_tokens": 1000}}),
    "ppo_frozen": (_PPO, "llama", {"generation": {"top_k": 25}, "model": {"num_layers_unfrozen": 1}}),
    "ppo_lora_top": (_PPO, "llama", {"model": {"lora": "llama_top_adapter", "num_layers_unfrozen": 3}}),
    "ppo_critic": (_PPO, "llama", {"algorithm": {"critic": "separate"}, "model": {"num_layers_unfrozen": 4}}),
    "grpo_small_cache": (_GRPO, "llama_tied", {"generation": {"max_cache_tokens": 90}}),
    "grpo_lora": (_GRPO, "llama", {"model": {"lora": "llama_adapter"}, "algorithm": {"minibatches": 2}}),
    "rloo": (_GRPO, "gpt2", {"name": "rloo", "algorithm": {"kl_weight": 0.0}}),
    "dapo": (
        _RELATIVE,
        "llama",
        {"name": "dapo", "algorithm": {"clip": 0.02, "clip_high": 0.05, "overlong_tokens": 4}},
    ),
    "dr_grpo": (_RELATIVE, "gpt2", {"name": "dr_grpo", "algorithm": {"clip": 0.02, "scale_rewards": "none"}}),
    "gspo": (
        _RELATIVE,
        "llama",
        {
            "name": "gspo",
            "algorithm": {"clip": 0.03, "clip_high": 0.06, "scale_rewards": "batch"},
            "generation": {"top_k": 30},
        },
    ),
    "cispo": (_RELATIVE, "llama", {"name": "cispo", "algorithm": {"clip_high": 0.05, "mask_truncated": True}}),
    "rft": (_ONLINE, "llama", {"name": "rft", "algorithm": _GROUPS}),
    "grpo_reward_model": (_GRPO, "stablelm", {"reward": {"model": "scorer"}}),
    "grpo_system_prompt": (_GRPO, "mistral", _system(_GRPO)),
    "sft_system_prompt": (_offline("sft"), "gpt2", _system(_OFFLINE)),
    "sft": (_offline("sft"), "qwen3", {}),
    "reward": (_offline("reward", center_weight=0.1, label_smoothing=0.1), "llama_tied", {}),
    "dpo": (_offline("dpo", beta=0.5, label_smoothing=0.2), "mistral", {}),
    "ipo_lora": (_offline("ipo", beta=2.0), "llama", {"model": {"lora": "llama_adapter"}}),
    "dpo_one_row": (_offline("dpo", beta=0.5), "gpt2", {"batch": {"size": 1}}),
    "cpo": (_offline("cpo", beta=0.1, nll_weight=0.7), "gpt_neox", {}),
    "simpo": (_offline("simpo", beta=2.0, margin=0.5, nll_weight=0.0), "gpt2", {"batch": {"max_tokens": 5}}),
    "orpo": (_offline("orpo", beta=0.4), "qwen2", {}),
    "kto": (_offline("kto", beta=0.3, desirable_weight=1.2, undesirable_weight=0.7), "llama", {}),
    "gkd": (_GKD, "llama_tied", {}),
    "gkd_forward": (
        _GKD,
        "gpt2",
        {"algorithm": {"beta": 0.0, "student_share": 0.0}, "model": {"num_layers_unfrozen": 2}},
    ),
    "grpo_hybrid": (_GRPO, "qwen3_5_text", _system(_GRPO) | {"generation": {"max_cache_tokens": 200}}),
}
# One for each algorithm, which the rarer layouts run.
EACH_ALGORITHM = ["ilql_two_q", "ppo", "grpo_system_prompt", "grpo_hybrid", "rloo", "dapo", "dr_grpo", "gspo", "cispo"]
EACH_ALGORITHM += ["rft", "sft", "reward", "dpo", "ipo_lora", "cpo", "simpo", "orpo", "kto", "gkd"]

MIXTURE_CASES = {
    "ilql_experts": (_TIED, "qwen3_moe", {"model": {"train_router": True, "recompute": True}}),
    # PPO makes several updates on its rollouts, and Hugging Face's model chooses its routes afresh in each.
    "ppo_experts": (
        _PPO,
        "glm4_moe",
        {"model": {"train_router": False, "replay_routes": False, "num_layers_unfrozen": 3}},
    ),
    "grpo_hybrid_experts": (_GRPO, "qwen3_5_moe_text", {"model": {"train_router": False}}),
    "grpo_experts_lora": (_GRPO, "qwen3_moe", {"model": {"lora": "attention_adapter"}}),
    "dpo_experts_one_row": (_offline("dpo", beta=0.5), "glm4_moe", {"batch": {"size": 1}}),
}


def case(name, models, /, **changes):
    base, model, differences = (CASES | MIXTURE_CASES)[name]
    made = merge(merge(base, {"model": {"path": models[model]}}), differences)
    if adapter := made["model"].get("lora"):
        made = merge(made, {"model": {"lora": {"rank": 3, "alpha": 6, "path": models[adapter]}}})
        made["model"]["lora"] |= {"targets": ["q_proj", "v_proj"]} if adapter == "attention_adapter" else {}
    for group, key in (("algorithm", "teacher"), ("reward", "model")):
        made = merge(made, {group: {key: models[other]}}) if (other := made.get(group, {}).get(key)) else made
    return merge(made, changes)


def densely(job):
    online = {"ppo": dense.PPO, "grpo": dense.GRPO, "rloo": dense.RLOO, "rft": dense.RFT}
    online |= {"dapo": dense.DAPO, "dr_grpo": dense.DrGRPO, "gspo": dense.GSPO, "cispo": dense.CISPO}
    return ilql(job) if job["name"] == "ilql" else online.get(job["name"], Offline)(job)()
