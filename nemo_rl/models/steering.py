"""Makes transformers' `generate` follow an ILQL policy. A copy goes into each ILQL export, and needs no more.

steering = Steering(model, FOLDER)
model.generate(**inputs, logits_processor=[steering])
"""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch.nn.functional import linear
from transformers import LogitsProcessor


class Steering(LogitsProcessor):
    """Turns logits into `log pi + beta (Q' - V)`, where Q' is the smaller target Q. `beta` defaults to the run's."""

    def __init__(self, model: Any, folder: str | Path, beta: float | None = None) -> None:
        settings = json.loads(Path(folder, "nemo_rl.json").read_bytes())["algorithm"]
        output = model.get_output_embeddings()
        self.beta = settings["beta"] if beta is None else beta
        self._targets = [f"q{number + 1}_target" for number in range(settings["q_heads"])]
        stored = load_file(Path(folder, "heads.safetensors"))
        used = [name for name in stored if name.split(".")[1] in ("v", *self._targets)]
        self._weights = {name: stored[name].to(output.weight.device) for name in used}
        output.register_forward_pre_hook(self._note)

    def _note(self, _: Any, inputs: tuple[torch.Tensor]) -> None:
        self._state = inputs[0][:, -1].detach().float()

    def _head(self, name: str) -> torch.Tensor:
        hidden, output = (
            [self._weights[f"heads.{name}.{layer}.{kind}"] for kind in ("weight", "bias")]
            for layer in ("hidden", "output")
        )
        return linear(linear(self._state, *hidden).relu(), *output)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        advantage = torch.stack([self._head(name) for name in self._targets]).amin(0) - self._head("v")
        return scores.log_softmax(1) + self.beta * advantage.to(scores.device)
