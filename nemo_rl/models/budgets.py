"""Bounds on temporary memory, which the engine keeps to and a plan counts on."""

from nemo_rl.models.architecture import Architecture

CHUNK_BYTES = 1 << 30  # of logits made at once
KEPT_BYTES = {"cpu": 1 << 30, "cuda": 4 << 30, "hpu": 4 << 30}  # of one LM head's logits, for the backward pass
HOST_CACHE_BYTES = 2 << 30  # of keys and values, on a CPU
BUCKET_ELEMENTS = 40_000_000  # of gradients that are reduced together, at least
MAX_DECODE_ROWS = 1024  # in one forward pass, which bounds their logits
BLOCK_TOKENS = 8  # in a block of the KV cache
HEADROOM = 0.9  # of a device's memory that is planned for, since activations are only estimated
FILE_BYTES = 2 << 30  # of a tensor file, which is held in host memory until it is written
HOST_CHECKPOINT_BYTES = 256 << 20  # the same, for a run whose state is in host memory too


def decoding_bytes(architecture: Architecture, rows: int, prefill_tokens: int, itemsize: int, tensor: int) -> int:
    """What decoding needs besides the KV cache: copies of the logits, and one layer's activations in a prefill."""
    a = architecture
    layer = (
        max(3 * a.mlp_width(n) + (2 + 4 * a.is_recurrent(n)) * a.mixer_widths(n)[0] for n in range(a.layers)) // tensor
    )
    layer += (4 + 3 * (a.experts.per_token if a.experts else 0)) * a.hidden
    return 3 * 4 * a.vocabulary * min(rows, MAX_DECODE_ROWS) + itemsize * layer * prefill_tokens
