"""Intel Gaudi. Experimental: this has never run on the device."""

import os
from importlib import import_module
from typing import Any

import torch
from pytorch_lightning.accelerators import Accelerator

from nemo_rl.errors import UserError


class HPUAccelerator(Accelerator):
    def __init__(self) -> None:
        # Intel's layer that turns Megatron's CUDA calls into its own reads this when it is imported.
        os.environ.setdefault("PT_HPU_GPU_MIGRATION", "1")
        try:
            import_module("habana_frameworks.torch.core")
            import_module("habana_frameworks.torch.distributed.hccl")
        except ImportError as error:
            raise UserError(
                f"trainer.accelerator=hpu needs Intel's Gaudi software, and {error.name} is not installed. "
                "Run in Intel's PyTorch container, or use trainer.accelerator=auto."
            ) from error

    def setup_device(self, device: torch.device) -> None:
        _runtime().set_device(device.index)

    def teardown(self) -> None:
        """Nothing is held."""

    @staticmethod
    def parse_devices(devices: Any) -> int:
        if not isinstance(devices, int) or not 0 < devices <= _runtime().device_count():
            raise UserError(f"trainer.devices={devices}: on Gaudi give a count up to {_runtime().device_count()}")
        return devices

    @staticmethod
    def get_parallel_devices(devices: int) -> list[torch.device]:
        return [torch.device("hpu", index) for index in range(devices)]

    @staticmethod
    def auto_device_count() -> int:
        return _runtime().device_count()

    @staticmethod
    def is_available() -> bool:
        return _runtime().is_available()

    @staticmethod
    def name() -> str:
        return "hpu"


def _runtime() -> Any:
    return import_module("habana_frameworks.torch.hpu")
