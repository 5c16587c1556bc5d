"""One small table for each `model_type`: its config fields, and the names of its tensors."""

from nemo_rl.models.families import gpt2, llama, neox, qwen, stablelm

FAMILIES = {
    "gpt2": gpt2.GPT2,
    "gpt_neox": neox.NEOX,
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "stablelm": stablelm.STABLELM,
}
