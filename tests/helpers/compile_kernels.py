"""python compile_kernels.py CAPABILITY: compile each Triton kernel as an 8B model would launch it, with no GPU."""

import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from nemo_rl.engine.kernels.activations import ACTIVATIONS
from nemo_rl.engine.kernels.attention import DecodeStep
from nemo_rl.engine.kernels.cuda.fused import TritonKernels
from nemo_rl.models.budgets import BLOCK_TOKENS

target, compiled = GPUTarget("cuda", int(sys.argv[1]), 32), []
run = triton.JITFunction.run


def compile_only(function, *args, **options):
    kernel = run(function, *args, **options | {"warmup": True})
    about = {"capability": kernel.metadata.target.arch, "shared": kernel.metadata.shared}
    about["wide_loads"] = bool(re.search(r"cp\.async\.cg|ld\.global\S*\.v4", kernel.asm["ptx"]))
    compiled.append(about | {"name": kernel.name, "bytes": len(kernel.asm["cubin"])})


triton.JITFunction.run = compile_only
triton.runtime.driver.set_active(
    SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
)
kernels, rows = TritonKernels(torch.device("cpu")), 3
integers, logits = torch.zeros(rows, dtype=torch.int64), torch.empty(rows, 151_936)
kernels.top_p_threshold(logits, 0.9)
kernels.sample(logits, 0.7, integers, integers)
for dtype in (torch.bfloat16, torch.float32):
    x = torch.empty(rows, 2 * 12288, dtype=dtype)
    kernels.glu_backward(kernels.glu(x, ACTIVATIONS["silu"]), x, ACTIVATIONS["silu"])
    heads, angles = torch.empty(rows, 40, 128, dtype=dtype), torch.empty(2, rows, 1, 128, dtype=dtype)
    kernels.rope(heads, *angles)
    gains = [torch.empty(128, dtype=dtype, requires_grad=True) for _ in range(2)]
    kernels.head_norms_and_rope(heads, gains, 32, 1e-6, *angles).backward(heads)
    step, channels = DecodeStep((), *[integers] * 6, 0, [None]), (16, 4 * 128)
    inputs, conv = torch.empty(rows, *channels, dtype=dtype), torch.empty(*channels, 4, dtype=dtype)
    kernels.decode_delta_net(step, 128)(0, inputs, conv, torch.empty(rows, 16, 2, 2))
    for bias in (None, logits[0].to(dtype)):
        kernels.logit_statistics(logits, bias, 0.7, integers, True)
        kernels.logit_gradient(logits, bias, 0.7, integers, torch.empty(rows, 5), True, dtype)
    for size, longest in ((64, 256), (128, 256), (128, 8192), (256, 8192)):
        table = torch.zeros(rows, longest // BLOCK_TOKENS, dtype=torch.int32)
        qkv = torch.empty(rows, 48, size, dtype=dtype).split([32, 8, 8], 1)
        sinks = torch.empty(32, dtype=dtype) if size == 64 else None
        kernels.decode_attention(DecodeStep((), integers, table, *[integers] * 4, 0, [None]))(0, *qkv, sinks)
print(json.dumps(compiled))
