"""Loading the large libraries."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected() -> Iterator[None]:
    """Pause the garbage collector during work that makes many objects and little garbage, such as an import."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def hidden(package: str) -> Iterator[None]:
    """Importing it fails meanwhile, unless it is loaded already, so a library that can do without it starts sooner."""
    hides = package not in sys.modules
    sys.modules.setdefault(package, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if hides:
            del sys.modules[package]


@contextmanager
def uncompiled() -> Iterator[None]:
    """Megatron wraps its fused layers, which we do not use, in `torch.compile`, and that loads the whole compiler."""
    ours = "TORCHDYNAMO_DISABLE" not in os.environ
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    try:
        yield
    finally:
        if ours:
            del os.environ["TORCHDYNAMO_DISABLE"]
