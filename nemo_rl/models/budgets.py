"""Bounds on temporary memory, which the engine keeps to and a plan counts on."""

CHUNK_BYTES = 1 << 30  # of logits made at once
KEPT_BYTES = {"cpu": 1 << 30, "cuda": 4 << 30, "hpu": 4 << 30}  # of one LM head's logits, for the backward pass
HOST_CACHE_BYTES = 2 << 30  # of keys and values, on a CPU
MAX_SLOTS = 1024  # rows decoded together, which bounds their logits
FILE_BYTES = 2 << 30  # of a tensor file, which is held in host memory until it is written
HOST_CHECKPOINT_BYTES = 256 << 20  # the same, for a run whose state is in host memory too
