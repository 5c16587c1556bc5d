"""The engine: the only code that imports Megatron or knows how a model is spread over ranks."""

import logging
import warnings

from nemo_rl.console import hushed
from nemo_rl.imports import uncollected, uncompiled

# Megatron warns about each optional package that it lacks, on every rank, and has torch look for a CUDA compiler.
logging.getLogger("megatron").setLevel(logging.ERROR)
with warnings.catch_warnings(), hushed("torch.utils.cpp_extension"), uncollected(), uncompiled():
    warnings.simplefilter("ignore")
    import megatron.core.distributed
    import megatron.core.models.gpt
    import megatron.core.optimizer
    import megatron.core.pipeline_parallel  # noqa: F401
