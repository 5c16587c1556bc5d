"""Makes transformers' `generate` follow an ILQL policy. A copy goes into each ILQL export, and needs no more.

    steering = Steering(model, FOLDER, beta=8)
    model.generate(**inputs, logits_processor=[steering])

An export with the tied Q head is steered already, and needs this only to try another strength.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import linear
from transformers import LogitsProcessor

UNSTEERED = "heads.unsteered_output.weight"  # the language model's own output layer, unless that is its embedding


def steered_output(unsteered: Tensor, heads: Mapping[str, Tensor], beta: float) -> Tensor:
    """The output layer whose logits are `log pi + beta Q'` for tied Q heads, up to a constant for each state."""
    maps = [weight for name, weight in heads.items() if name.endswith("_target.direction.weight")]
    scale = beta * heads["heads.statistics.embedding_scale"] * heads["heads.statistics.hidden_scale"]
    centred = unsteered.float() - heads["heads.statistics.embedding_mean"]
    return (centred @ (torch.stack(maps).mean(0) * scale)).add_(unsteered)


class Steering(LogitsProcessor):
    """Turns logits into `log pi + beta (Q' - V)`, where Q' is the target Q. `beta` defaults to the export's."""

    def __init__(self, model: Any, folder: str | Path, beta: float | None = None) -> None:
        settings = json.loads(Path(folder, "nemo_rl.json").read_bytes())["algorithm"]
        self.beta = settings["beta"] if beta is None else beta
        self._tied, self._output = settings.get("q_head") == "tied", model.get_output_embeddings()
        self._targets = [f"q{number + 1}_target" for number in range(settings["q_heads"])]
        stored = load_file(Path(folder, "heads.safetensors"))
        used = [name for name in stored if name.split(".")[1] not in ("q1", "q2")]
        self._weights = {name: stored[name].to(self._output.weight.device) for name in used}
        self._embedding = model.get_input_embeddings()
        self._correction: tuple[float, Tensor] | None = None
        self._output.register_forward_pre_hook(self._note)

    def _note(self, _: Any, inputs: tuple[Tensor]) -> None:
        self._state = inputs[0][:, -1].detach().float()

    def _head(self, name: str) -> Tensor:
        hidden, output = (
            [self._weights[f"heads.{name}.{layer}.{kind}"] for kind in ("weight", "bias")]
            for layer in ("hidden", "output")
        )
        return linear(linear(self._state, *hidden).relu(), *output)

    @torch.no_grad()
    def _missing_weight(self) -> Tensor:
        """The wanted output layer less the model's own, so that whatever steering the model has is not added twice."""
        if self._correction is None or self._correction[0] != self.beta:
            unsteered = self._weights.get(UNSTEERED, self._embedding.weight).to(self._output.weight.device)
            self._correction = self.beta, steered_output(unsteered, self._weights, self.beta).sub_(self._output.weight)
        return self._correction[1]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._tied:
            return scores + linear(self._state, self._missing_weight()).to(scores.device)
        advantage = torch.stack([self._head(name) for name in self._targets]).amin(0) - self._head("v")
        return scores.log_softmax(1) + self.beta * advantage.to(scores.device)
