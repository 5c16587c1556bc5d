"""Value and Q heads, split over tensor-parallel ranks like the model."""

from collections.abc import Sequence

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn
from torch.nn.functional import linear

from nemo_rl.mcore.linear import Product
from nemo_rl.mcore.vocabulary import Vocabulary
from nemo_rl.parameters import TARGET, followed, head_weights
from nemo_rl.policy import Head


class _Network(nn.Module):
    hidden_weight: Tensor
    hidden_bias: Tensor
    output_weight: Tensor
    output_bias: Tensor

    def __init__(self, head: Head, target: bool, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.head, self.target, self._group = head, target, vocabulary.ranks.group

    def features(self, x: Tensor) -> Tensor:
        x = x.detach().float() if self.target else x
        x = tensor_parallel.copy_to_tensor_model_parallel_region(x, group=self._group)
        local = (Product.apply if x.is_cpu else linear)(x, self.hidden_weight, self.hidden_bias).relu()
        return tensor_parallel.gather_from_tensor_model_parallel_region(local, group=self._group)

    def scalar(self, x: Tensor) -> Tensor:
        if self.head.width is None:
            return linear(x.float(), self.output_weight.float())
        return linear(self.features(x).float(), self.output_weight.float(), self.output_bias.float())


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
        for name, weight in head_weights(heads, hidden, vocabulary.size).items():
            _, owner, attribute = name.split(".")
            target = owner.endswith(TARGET)
            data = torch.empty(weight.local_shape(ranks), dtype=torch.float32 if target else dtype, device=device)
            self[owner].register_parameter(attribute, nn.Parameter(data, requires_grad=not target))

    def _networks(self) -> list[tuple[str, _Network]]:
        return [(name, network) for name, network in self.items() if isinstance(network, _Network)]

    def read(self, x: Tensor, tokens: Tensor) -> dict[str, Tensor]:
        """Every head for each of N states, at the token chosen there."""
        values = {}
        for name, net in self._networks():
            if not net.head.vocabulary:
                values[name] = net.scalar(x)[:, 0]
                continue
            arguments = (net.features(x), net.output_weight, net.output_bias, tokens)
            if net.target:
                values[name] = self._vocabulary.pick(*arguments)
            else:
                values[name], values[f"{name}_logprobs"], _ = self._vocabulary.reduce(*arguments)
        return values

    def survey(self, x: Tensor) -> dict[str, Tensor]:
        """For steering: scalar heads [N, 1] and vocabulary heads [N, V]. A target stands in for its head."""
        return {
            name: self._vocabulary.logits(net.features(x), net.output_weight, net.output_bias)
            if net.head.vocabulary
            else net.scalar(x)
            for name, net in self._networks()
            if net.target or not net.head.target
        }

    def targets(self) -> list[tuple[Tensor, Tensor]]:
        """Each tensor of a target head, with the one that it follows."""
        named = dict(self.named_parameters())
        return [(tensor, named[followed(name)]) for name, tensor in named.items() if followed(name) != name]
