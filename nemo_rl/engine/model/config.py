"""A model and its layout, as Megatron's `TransformerConfig`."""

import torch
from megatron.core.transformer import TransformerConfig

from nemo_rl.engine import kernels
from nemo_rl.engine.kernels.activations import ACTIVATIONS
from nemo_rl.engine.parallel import megatron_on_cpu
from nemo_rl.engine.parallel.topology import Topology
from nemo_rl.imports import hidden, uncompiled
from nemo_rl.models.parameters import stage_layers
from nemo_rl.models.spec import ModelSpec


# Checking a config imports more of Megatron's layers, and they would load fla-core, which takes over a second.
@uncompiled()
@hidden("fla")
def megatron_config(spec: ModelSpec, topology: Topology, dtype: torch.dtype) -> TransformerConfig:
    a, device = spec.architecture, topology.device
    layout = [
        ["decoder"] * sum(map(len, stage_layers(spec, topology.layout, n))) for n in range(topology.pipeline.size)
    ]
    layout[0].insert(0, "embedding")
    layout[-1].append("loss")
    config = TransformerConfig(
        num_layers=a.layers,
        hidden_size=a.hidden,
        num_attention_heads=topology.tensor.size,  # until Megatron has checked it: see below
        kv_channels=a.head_size,
        ffn_hidden_size=a.mlp_width(0),
        gated_linear_unit=a.gated,
        activation_func=ACTIVATIONS[a.activation].function,
        add_bias_linear=a.mlp_bias,
        add_qkv_bias=a.qkv_bias,
        qk_layernorm=bool(a.qk_norm),
        layernorm_zero_centered_gamma=a.norm_offset,
        normalization="RMSNorm" if a.rms_norm else "LayerNorm",
        layernorm_epsilon=a.norm_eps,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=topology.tensor.size,
        pipeline_model_parallel_size=topology.pipeline.size,
        pipeline_model_parallel_layout=layout if len(layout) > 1 else None,
        sequence_parallel=topology.sequence_parallel,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        perform_initialization=False,
        gradient_accumulation_fusion=kernels.on(device).has_extension("fused_weight_gradient_mlp_cuda"),
        calculate_per_token_loss=True,  # so that Megatron scales nothing: a loss divides by the update's own counts
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # its experts are not used, but the default refuses variable lengths
        **megatron_on_cpu.config_options(device),
    )
    # Megatron's check refuses head counts that the tensor ranks do not divide, which our attention handles.
    config.num_attention_heads, config.num_query_groups = a.heads, a.kv_heads
    config.context_parallel_size = topology.context.size
    if topology.layout.virtual_pipeline > 1:
        # Between two stages, batched sends mix up the directions, and shapes that vary are not exchanged rightly.
        config.batch_p2p_comm = config.variable_seq_lengths = False
        config.microbatch_group_size_per_vp_stage = topology.pipeline.size
    return config
