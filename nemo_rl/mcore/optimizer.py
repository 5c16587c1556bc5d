"""Megatron's data-parallel wrapper and distributed AdamW, and the share of state that each rank owns."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import optimizer as megatron_optimizer
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from torch import Tensor

from nemo_rl.mcore.kernels import compiled_extension
from nemo_rl.mcore.model import Stage
from nemo_rl.models.weight import Weight

MOMENTS = ("exp_avg", "exp_avg_sq")
_FUSED_ADAM = megatron_optimizer.Adam, megatron_optimizer.USING_PYTORCH_OPTIMIZER


@dataclass(frozen=True)
class Shard:
    """The elements of a trained parameter, from number `first` on, that this data-parallel rank steps."""

    weight: Weight
    first: int
    values: Tensor  # a view of the model's parameter
    gradient: Tensor  # a view of the buffer, which is free between updates
    master: Tensor  # fp32; in an fp32 run, the same memory
    unique: bool  # false for the further copies that other tensor or pipeline ranks have too


class _Replicas(DistributedDataParallel):
    """With one replica there is nothing to exchange, and gloo would still copy every buffer."""

    def finish_grad_sync(self, *args: Any, **kwargs: Any) -> None:
        if self.dp_group.size() > 1:
            super().finish_grad_sync(*args, **kwargs)

    def start_param_sync(self, *args: Any, **kwargs: Any) -> None:
        if self.dp_group.size() > 1:
            super().start_param_sync(*args, **kwargs)


class Optimizer:
    def __init__(self, stage: Stage) -> None:
        self._topology, self._settings = stage.topology, stage.blueprint.optim
        layout = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
        self.model = _Replicas(stage.config, layout, stage)
        self._optimizer = self._build(stage.dtype)
        self._adam = self._optimizer.optimizer
        self.updates = 0
        self.shards = []
        places = self._optimizer.model_param_group_index_map if self._adam else {}
        for _, parameter, weight in stage.weights():
            if parameter in places:
                group, index = places[parameter]
                span = self._optimizer._get_model_param_range_map(parameter)["param"]
                repeated = weight.split is None and not self._topology.tensor.first
                self.shards.append(
                    Shard(
                        weight,
                        span.start,
                        parameter.detach().view(-1)[span.start : span.end],
                        parameter.main_grad.view(-1)[span.start : span.end],
                        self._adam.param_groups[group]["params"][index],
                        unique=not (repeated or getattr(parameter, "shared", False)),
                    )
                )
        for shard in self.shards:
            self._adam.state[shard.master] = {name: torch.zeros_like(shard.master) for name in MOMENTS}
        self.set_updates(0)

    def _build(self, dtype: torch.dtype) -> Any:
        # Megatron takes Transformer Engine's or Apex's Adam if it imports, even where its kernels cannot run.
        needs = "transformer_engine_torch" if "transformer_engine" in _FUSED_ADAM[0].__module__ else "amp_C"
        usable = compiled_extension(needs, self._topology.device)
        adam = _FUSED_ADAM if usable else (torch.optim.AdamW, True)
        megatron_optimizer.Adam, megatron_optimizer.USING_PYTORCH_OPTIMIZER = adam
        settings = self._settings
        config = megatron_optimizer.OptimizerConfig(
            lr=settings.lr,
            weight_decay=settings.weight_decay,
            adam_beta1=settings.betas[0],
            adam_beta2=settings.betas[1],
            adam_eps=settings.eps,
            params_dtype=dtype,
            bf16=dtype == torch.bfloat16,
            use_distributed_optimizer=True,
        )
        groups = megatron_optimizer.get_standard_config_overrides(config)
        groups[megatron_optimizer.ParamKey(name="*.heads.*")] = {"is_head": True}
        chain = megatron_optimizer.get_megatron_optimizer(config, [self.model], groups, use_gloo_process_groups=False)
        (optimizer,) = chain.chained_optimizers
        return optimizer

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return self._adam.param_groups if self._adam else []

    def moments(self, shard: Shard) -> dict[str, Tensor]:
        return {name: self._adam.state[shard.master][name] for name in MOMENTS}

    def set_updates(self, updates: int) -> None:
        """Adam's count of updates: PyTorch keeps one for each parameter, Apex one for each group."""
        self.updates = updates
        device = self._topology.device
        for group in self._groups:
            group["weight_decay"] = self._settings.weight_decay * group["wd_mult"]
            if not isinstance(self._adam, torch.optim.AdamW):
                group["step"] = updates
                continue
            group["fused"] = device.type != "hpu"
            for master in group["params"]:
                self._adam.state[master]["step"] = torch.full((), updates, dtype=torch.float32, device=device)

    def publish(self) -> None:
        """Make the model, on every replica, the rounding of the master weights."""
        self._assign([shard.master.detach() for shard in self.shards])

    @contextmanager
    def swapped(self, values: list[Tensor]) -> Iterator[None]:
        """Run the model on other values for each shard, in the memory that it already has."""
        ours = [shard.master.detach() for shard in self.shards]
        if ours and self.shards[0].values.dtype == torch.float32:  # the model is its own master, so it must step aside
            ours = [shard.gradient for shard in self.shards]
            torch._foreach_copy_(ours, [shard.values for shard in self.shards])
        self._assign(values)
        yield
        self._assign(ours)

    def _assign(self, values: list[Tensor]) -> None:
        if values:
            torch._foreach_copy_([shard.values for shard in self.shards], values, non_blocking=True)
        self.model.start_param_sync()

    def zero(self) -> None:
        self.model.zero_grad_buffer()

    def reduce(self) -> Tensor:
        """Sum the gradients over ranks. Returns this rank's share of their squared norm."""
        finalize_model_grads([self.model])
        self._optimizer.prepare_grads()
        grads = [shard.master.grad for shard in self.shards if shard.unique and shard.master.grad is not None]
        if not grads:
            return torch.zeros((), device=self._topology.device)
        if self._topology.device.type == "cpu":  # where one long sum in fp32 is off by whole percents
            grads = [part for grad in grads for part in grad.split(1 << 15)]
        return torch.stack(torch._foreach_norm(grads)).square().sum()

    def step(self, lr: float, head_lr: float, norm: float) -> None:
        assert math.isfinite(norm)
        clip = self._settings.clip
        if clip and norm > clip and self.shards:
            torch._foreach_mul_([shard.master.grad for shard in self.shards], clip / (norm + 1e-6))  # type: ignore[misc]
        for group in self._groups:
            group["lr"] = head_lr if group.get("is_head") else lr
        self._optimizer.step_with_ready_grads()
        self.updates += 1
