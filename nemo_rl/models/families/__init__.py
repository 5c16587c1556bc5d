"""One small table for each `model_type`: its config fields, and the names of its tensors."""

from nemo_rl.models.families import gemma, glm, gpt2, gpt_oss, llama, neox, olmo, phi, qwen, qwen3_5, stablelm

FAMILIES = {
    "gpt2": gpt2.GPT2,
    "gpt_neox": neox.NEOX,
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_5": qwen3_5.WHOLE,
    "qwen3_5_text": qwen3_5.TEXT,
    "qwen3_5_moe": qwen3_5.MOE_WHOLE,
    "qwen3_5_moe_text": qwen3_5.MOE_TEXT,
    "mixtral": llama.MIXTRAL,
    "glm4_moe": glm.GLM4_MOE,
    "gpt_oss": gpt_oss.GPT_OSS,
    "gemma3": gemma.WHOLE,
    "gemma3_text": gemma.TEXT,
    "olmo3": olmo.OLMO3,
    "phi3": phi.PHI3,
    "smollm3": llama.SMOLLM3,
    "stablelm": stablelm.STABLELM,
}
