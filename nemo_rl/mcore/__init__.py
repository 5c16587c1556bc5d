"""The engine: the only code that imports Megatron or knows how a model is spread over ranks."""

import logging
import os
import warnings

from nemo_rl.imports import uncollected

# Megatron warns about each optional package that it lacks, on every rank.
logging.getLogger("megatron").setLevel(logging.ERROR)
# It also wraps its fused layers, which we do not use, in `torch.compile`, and that loads the whole compiler.
_ours = "TORCHDYNAMO_DISABLE" not in os.environ
os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
try:
    with warnings.catch_warnings(), uncollected():
        warnings.simplefilter("ignore")
        import megatron.core.distributed
        import megatron.core.models.gpt
        import megatron.core.optimizer
        import megatron.core.pipeline_parallel  # noqa: F401
finally:
    if _ours:
        del os.environ["TORCHDYNAMO_DISABLE"]
