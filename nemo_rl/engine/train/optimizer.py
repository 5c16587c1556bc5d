"""Megatron's data-parallel wrapper and distributed AdamW, and the shard of state that each rank owns."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import optimizer as megatron_optimizer
from megatron.core.distributed import finalize_model_grads
from torch import Tensor

from nemo_rl.engine.model.stage import Stage
from nemo_rl.engine.train.reduction import DataParallelStage
from nemo_rl.models.weight import Weight
from nemo_rl.types.context import Timer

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
    moments: dict[str, Tensor]  # Adam's
    unique: bool  # false for the further copies that other tensor or pipeline ranks have too


class Optimizer:
    """Megatron builds a chain of optimizers, one for each group of ranks that parameters are replicated over."""

    def __init__(self, stage: Stage, timer: Timer, before_reduction: Callable[[], None]) -> None:
        self._topology, self._settings, self._kernels = stage.topology, stage.spec.optim, stage.kernels
        self.model = DataParallelStage(stage, before_reduction)

        def reduce_gradients(_chunks: list[Any], _tokens: Tensor, **options: Any) -> None:
            with timer("optimizer"):  # given no count of tokens, Megatron scales nothing and does not wait for the GPU
                finalize_model_grads([self.model], None, **options)

        stage.config.finalize_model_grads_func = reduce_gradients  # which the schedule calls after its last micro-batch
        self._chain = self._build(stage.dtype)
        self._links = [link for link in self._chain.chained_optimizers if link.optimizer]  # those with parameters
        self.shards = [
            self._shard(link, parameter, weight)
            for _, parameter, weight in stage.weights()
            for link in self._links
            if parameter in link.model_param_group_index_map
        ]
        self.set_updates(0)

    def _build(self, dtype: torch.dtype) -> Any:
        # Megatron takes Transformer Engine's or Apex's Adam if it imports, even where its kernels cannot run.
        needs = "transformer_engine_torch" if "transformer_engine" in _FUSED_ADAM[0].__module__ else "amp_C"
        adam = _FUSED_ADAM if self._kernels.has_extension(needs) else (torch.optim.AdamW, True)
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
        return megatron_optimizer.get_megatron_optimizer(config, [self.model], groups, use_gloo_process_groups=False)

    def _shard(self, link: Any, parameter: Any, weight: Weight) -> Shard:
        group, index = link.model_param_group_index_map[parameter]
        span = link._get_model_param_range_map(parameter)["param"]
        master = link.optimizer.param_groups[group]["params"][index]
        moments = {name: torch.zeros_like(master) for name in MOMENTS}
        link.optimizer.state[master] = dict(moments)
        values, gradient = (x.detach().view(-1)[span.start : span.end] for x in (parameter, parameter.main_grad))
        repeated = (weight.split is None and not self._topology.tensor.first) or getattr(parameter, "shared", False)
        return Shard(weight, span.start, values, gradient, master, moments, unique=not repeated)

    @property
    def _groups(self) -> list[tuple[Any, dict[str, Any]]]:
        """Each parameter group, after the Adam that has it."""
        return [(link.optimizer, group) for link in self._links for group in link.optimizer.param_groups]

    def set_updates(self, updates: int) -> None:
        """Adam's count of updates: PyTorch keeps one for each parameter, Apex one for each group."""
        self.updates = updates
        for adam, group in self._groups:
            group["weight_decay"] = self._settings.weight_decay * group["wd_mult"]
            if not isinstance(adam, torch.optim.AdamW):
                group["step"] = updates
                continue
            group["fused"] = self._kernels.has_fused_adam
            for master in group["params"]:
                adam.state[master]["step"] = torch.full((), updates, dtype=torch.float32, device=master.device)

    @property
    def gradient_buffers(self) -> list[Tensor]:
        """They hold nothing between two updates."""
        return [buffer.grad_data for buffer in (*self.model.buffers, *self.model.expert_parallel_buffers)]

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

    def squared_norm(self) -> Tensor:
        """After the backward pass: this rank's term of the squared norm of all gradients."""
        self._chain.prepare_grads()
        grads = [shard.master.grad for shard in self.shards if shard.unique and shard.master.grad is not None]
        return self._kernels.squared_norm(grads) if grads else torch.zeros((), device=self._topology.device)

    def step(self, lr: float, head_lr: float, norm: float) -> None:
        assert math.isfinite(norm)
        clip = self._settings.clip
        if clip and norm > clip and self.shards:
            torch._foreach_mul_([shard.master.grad for shard in self.shards], clip / (norm + 1e-6))  # type: ignore[misc]
        for _, group in self._groups:
            group["lr"] = head_lr if group.get("is_head") else lr
        self.updates += 1
        self._chain.step_with_ready_grads()
