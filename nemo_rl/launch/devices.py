"""What a plan knows of each kind of device. The rates are the makers' rated ones."""

from typing import NamedTuple


class Device(NamedTuple):
    gib: float  # about what is usable
    tflops: float  # of dense bf16 matmuls
    memory_gbps: float
    link_gbps: float  # to the others on its node, in one direction
    network_gbps: float  # to other nodes, as clusters usually have it
    # The fraction of `tflops` that attention reaches on rows of 1,024, 4,096 and 16,384 tokens.
    attention: tuple[float, float, float] = (0.3, 0.45, 0.55)


# Measured on an H100: FlashAttention 2 on the short rows, and cuDNN on the others.
_HOPPER = (0.14, 0.37, 0.46)

DEVICES = {
    "a10": Device(22, 125, 600, 25, 12),
    "l4": Device(22, 121, 300, 25, 12),
    "a100-40": Device(39.4, 312, 1555, 300, 25),
    "l40s": Device(44.4, 362, 864, 25, 12),
    "a100-80": Device(79.2, 312, 2039, 300, 25),
    "h100": Device(79.2, 989, 3350, 450, 50, _HOPPER),
    "h200": Device(139.7, 989, 4800, 450, 50, _HOPPER),
    "b200": Device(178.3, 2250, 8000, 900, 50, _HOPPER),
}


def named(product: str) -> Device | None:
    """By the name that the driver gives, such as `NVIDIA A100-SXM4-80GB`."""
    words = set(product.lower().replace("-", " ").replace("gb", "").split())
    if words & {"pcie", "nvl"} and "a100" not in words:  # which have other rates
        return None
    return next((device for name, device in DEVICES.items() if set(name.split("-")) <= words), None)
