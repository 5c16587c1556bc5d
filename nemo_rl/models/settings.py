"""The `model.*` settings."""

from pathlib import Path
from typing import Annotated, Literal, Self

import torch
from pydantic import AfterValidator, NonNegativeInt, PositiveFloat, model_validator

from nemo_rl.errors import UserError
from nemo_rl.settings import Location, Settings


class LoraSettings(Settings):
    rank: NonNegativeInt | None = None
    """Trains LoRA on every linear of the unfrozen layers, and nothing else of the model."""
    alpha: PositiveFloat | None = None
    """An adapter is scaled by alpha / rank. By default alpha is twice the rank."""
    path: Location | None = None
    """A PEFT adapter to start from."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha and self.rank else 2.0

    @model_validator(mode="after")
    def _has_rank(self) -> Self:
        if not self.rank and (self.alpha or self.path):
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
    """A Hub id, a Hugging Face folder or a NeMo checkpoint."""
    chat_template: Annotated[Location, AfterValidator(_template)] | None = None
    """A Jinja file, to take the place of the tokenizer's template. It goes into the export."""
    num_layers_unfrozen: NonNegativeInt | None = None
    """Trains only that many top layers, the final norm and an untied output layer."""
    lora: LoraSettings = LoraSettings()
    attention: Literal["auto", "flash", "sdpa"] = "auto"
    """`auto` is `flash` on an NVIDIA GPU from Ampere on in bf16, and otherwise `sdpa`."""
    recompute: Literal["auto"] | NonNegativeInt | bool = "auto"
    """How many layers of each stage are recomputed in the backward pass: `true` is all, `auto` as few as fit."""
    offload_reference: Literal["auto"] | bool = "auto"
    """Whether the reference model's weights are kept in host memory. `auto` does that if the job needs the room."""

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
