"""Value and Q heads, split over tensor-parallel ranks like the model. Shapes: N states, H features, V tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn
from torch.nn.functional import linear

from nemo_rl.engine.model.linear import MainGradLinear
from nemo_rl.engine.model.lm_head import Vocabulary
from nemo_rl.models.parameters import STATISTICS, TARGET, followed, head_weights, is_head_state
from nemo_rl.models.spec import Head

_SMALLEST_FEATURE = 0.1  # of the median size. A feature that is silent at the start may not stay so.


class _Network(nn.Module):
    hidden_weight: Tensor
    hidden_bias: Tensor
    output_weight: Tensor
    output_bias: Tensor
    direction_weight: Tensor

    def __init__(self, head: Head, target: bool, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.head, self.target, self._group = head, target, vocabulary.ranks.group

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x = x.detach() if self.target else x
        return MainGradLinear.apply(x.to(weight.dtype), weight, bias)

    def features(self, x: Tensor) -> Tensor:
        x = tensor_parallel.copy_to_tensor_model_parallel_region(x, group=self._group)
        local = self._linear(x, self.hidden_weight, self.hidden_bias).relu()
        return tensor_parallel.gather_from_tensor_model_parallel_region(local, group=self._group)

    def scalar(self, x: Tensor) -> Tensor:
        if self.head.width is None:
            return linear(x.float(), self.output_weight.float())
        return linear(self.features(x).float(), self.output_weight.float(), self.output_bias.float())

    def direction(self, x: Tensor) -> Tensor:
        """It has no bias, so that an export can fold it into an output layer that has none."""
        return self._linear(x, self.direction_weight, None).float()


class _Statistics(nn.Module):
    """Models differ a hundredfold in the size of their features and embeddings, and one learning rate serves all."""

    hidden_scale: Tensor
    embedding_mean: Tensor
    embedding_scale: Tensor

    def fit(self, hidden_square: Tensor, embedding_mean: Tensor, embedding_square: Tensor) -> None:
        """Takes means over many states, each [H]."""
        sizes = hidden_square.sqrt()
        self.hidden_scale.copy_(1 / sizes.clamp(min=_SMALLEST_FEATURE * sizes.median().item()))
        self.embedding_mean.copy_(embedding_mean)
        # The variance is that of rounding alone if every label is the same.
        variance = (embedding_square - embedding_mean**2).sum().clamp(min=1e-4 * embedding_square.sum().item())
        self.embedding_scale.copy_((len(sizes) * variance).rsqrt())


class Heads(nn.ModuleDict):
    def __init__(
        self, heads: Sequence[Head], hidden: int, vocabulary: Vocabulary, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__()
        self._vocabulary, ranks = vocabulary, vocabulary.ranks.size
        for head in heads:
            self[head.name] = _Network(head, False, vocabulary)
            if head.target:
                self[head.name + TARGET] = _Network(head, True, vocabulary)
        if any(head.scaled for head in heads):
            self[STATISTICS] = _Statistics()
        for name, weight in head_weights(heads, hidden, vocabulary.size).items():
            _, owner, attribute = name.split(".")
            fixed = is_head_state(name)
            data = torch.empty(weight.local_shape(ranks), dtype=torch.float32 if fixed else dtype, device=device)
            self[owner].register_parameter(attribute, nn.Parameter(data, requires_grad=not fixed))

    @property
    def scales(self) -> Any:
        return self[STATISTICS]

    def read(self, x: Tensor, labels: Tensor, output_weight: Tensor | None) -> dict[str, Tensor]:
        """Every head for each of N states, at its label."""
        networks = {name: net for name, net in self.items() if isinstance(net, _Network)}
        scaled = x * self.scales.hidden_scale if STATISTICS in self else x
        if output_weight is not None and any(net.head.tied for net in networks.values()):
            output_weight = output_weight.detach()  # only the language model trains it
            embeddings = self._vocabulary.embed(labels, output_weight) - self.scales.embedding_mean
        values = {}
        for name, net in networks.items():
            inputs = scaled if net.head.scaled else x
            if net.head.vocabulary:
                arguments = (net.features(inputs), net.output_weight, net.output_bias, labels)
                if net.target:
                    values[name] = self._vocabulary.pick(*arguments)
                else:
                    values[name], values[f"{name}_logprobs"], _ = self._vocabulary.logprobs(*arguments)
                continue
            values[name] = net.scalar(inputs)[:, 0]
            if net.head.tied and output_weight is not None:
                direction = net.direction(inputs) * self.scales.embedding_scale
                values[name] = values[name] + (direction * embeddings).sum(1)
                if net.head.logprobs and not net.target:
                    _, logprobs, _ = self._vocabulary.logprobs(direction.to(x.dtype), output_weight, None, labels)
                    values[f"{name}_logprobs"] = logprobs
        return values

    def over_tokens(self, x: Tensor, name: str) -> Tensor:
        """For steering, as `FinalStates.head` describes it."""
        net: Any = self[name]
        x = x * self.scales.hidden_scale if net.head.scaled else x
        if net.head.vocabulary:
            return self._vocabulary.logits(net.features(x), net.output_weight, net.output_bias)
        return net.direction(x) * self.scales.embedding_scale if net.head.tied else net.scalar(x)

    def targets(self) -> list[tuple[Tensor, Tensor]]:
        """Each tensor of a target head, with the one that it follows."""
        named = dict(self.named_parameters())
        return [(tensor, named[followed(name)]) for name, tensor in named.items() if followed(name) != name]
