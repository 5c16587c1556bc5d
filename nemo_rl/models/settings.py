"""The `model.*` settings."""

from pathlib import Path
from typing import Annotated, Literal, Self

import torch
from pydantic import AfterValidator, BeforeValidator, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from nemo_rl.errors import UserError
from nemo_rl.settings import Location, Settings, listed


class LoraSettings(Settings):
    rank: NonNegativeInt | None = None
    """The rank of a LoRA adapter. If it is set, only the adapter is trained, and the model's own weights are frozen."""
    targets: Annotated[tuple[str, ...], BeforeValidator(listed)] = ()
    """The linear layers that LoRA adapts, such as `[q_proj,v_proj]`. By default all, except those of routed experts."""
    alpha: PositiveFloat | None = None
    """LoRA's alpha. The adapter's output is scaled by alpha / rank, and by default alpha is twice the rank."""
    path: Location | None = None
    """The folder of a PEFT adapter to start from."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha and self.rank else 2.0

    @model_validator(mode="after")
    def _has_rank(self) -> Self:
        if not self.rank and (self.alpha or self.path or self.targets):
            raise ValueError("LoRA is off until model.lora.rank is set")
        return self


def _template(given: str) -> str:
    """A file's text takes the place of its name, so that a checkpoint holds the template itself."""
    try:
        return given if "{{" in given else Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ValueError(f"cannot read it: {error}") from None


class ModelSettings(Settings):
    path: Location
    """The model to start from: a Hub id, a Hugging Face folder or a NeMo checkpoint."""
    revision: str | None = None
    """The branch, tag or commit of a model on the Hub. By default its main branch."""
    chat_template: Annotated[Location, AfterValidator(_template)] | None = None
    """A Jinja file that replaces the tokenizer's chat template, in training and in the export."""
    num_layers_unfrozen: NonNegativeInt | None = None
    """If it is set, only that many top layers are trained, with the final norm and an untied output layer."""
    lora: LoraSettings = LoraSettings()
    attention: Literal["auto", "flash", "sdpa"] = "auto"
    """The attention kernel: `flash` or `sdpa`. `auto` is `flash` in bf16 on an NVIDIA GPU from Ampere on."""
    recompute: Literal["auto"] | NonNegativeInt | bool = "auto"
    """Gradient checkpointing: the number of layers on each pipeline stage that are recomputed in the backward pass.

    `true` recomputes all of them, and `auto` only as many as the job needs to fit.
    """
    offload_reference: Literal["auto"] | bool = "auto"
    """Whether the reference model's weights are kept in host memory. `auto` does that if the job needs the room."""

    train_router: Literal["auto"] | bool = "auto"
    """Whether the router of a mixture of experts is trained. `auto` freezes it for online algorithms."""
    balancing_weight: NonNegativeFloat = 0.0
    """The weight of a mixture's load-balancing loss. Above 0, each update takes one more forward pass."""
    replay_routes: bool = True
    """Whether training sends a rollout's tokens to the experts that they went to when they were sampled."""

    def use_flash(self, device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
        able = (
            device.type == "cuda"
            and dtype == torch.bfloat16
            and head_size % 8 == 0
            and head_size <= 256
            and torch.cuda.get_device_capability(device) >= (8, 0)
        )
        if self.attention == "flash" and not able:
            raise UserError(
                "model.attention=flash needs an NVIDIA GPU from Ampere on, trainer.precision=bf16-mixed, and a "
                "head size that is a multiple of 8, up to 256. Use model.attention=auto."
            )
        return able and self.attention != "sdpa"

    def frozen_layers(self, layers: int) -> int:
        return 0 if self.num_layers_unfrozen is None else max(0, layers - self.num_layers_unfrozen)
