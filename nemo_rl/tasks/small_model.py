"""The built-in models, which are made on the spot."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from nemo_rl import storage


def make_model(
    folder: Path,
    fields: Mapping[str, Any],
    tokenizer: Callable[[], Any],
    seed: int | None,
    texts: Sequence[str],
    steps: int = 150,
) -> str:
    """A random model that has been taught to imitate any `texts`. With no `seed`, only its config and tokenizer."""
    from transformers import AutoConfig

    if not folder.exists():
        saved = AutoConfig.for_model(**fields)
        if seed is not None:
            from transformers import AutoModelForCausalLM

            torch.manual_seed(seed)
            saved = AutoModelForCausalLM.from_config(saved).eval()
            if texts:
                _imitate(saved, tokenizer()(list(texts), padding=True, return_tensors="pt"), steps)
        saved.save_pretrained(storage.scratch(folder))
        tokenizer().save_pretrained(storage.scratch(folder))
        storage.publish(folder)
    return str(folder)


def _imitate(model: Any, data: Any, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps)
    for rows in torch.randint(len(data.input_ids), (steps, 48), device="cpu"):
        tokens, real = data.input_ids[rows], data.attention_mask[rows, 1:].bool()
        torch.nn.functional.cross_entropy(model(tokens).logits[:, :-1][real], tokens[:, 1:][real]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
