"""The `model.*` settings."""

from typing import Literal, Self

import torch
from pydantic import NonNegativeInt, PositiveFloat, model_validator

from nemo_rl.errors import UserError
from nemo_rl.settings import Location, Settings


class LoraSettings(Settings):
    rank: NonNegativeInt | None = None
    alpha: PositiveFloat | None = None
    path: Location | None = None

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha and self.rank else 2.0

    @model_validator(mode="after")
    def _has_rank(self) -> Self:
        if not self.rank and (self.alpha or self.path):
            raise ValueError("LoRA is off until model.lora.rank is set")
        return self


class ModelSettings(Settings):
    path: Location
    num_layers_unfrozen: NonNegativeInt | None = None
    lora: LoraSettings = LoraSettings()
    attention: Literal["auto", "flash", "sdpa"] = "auto"
    recompute: bool = False
    offload_reference: bool = False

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
