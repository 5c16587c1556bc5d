"""Checkpoints as their makers publish them: real configs, and quantized weights."""

import json
import shutil

import engines
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from nemo_rl.models.config import describe
from nemo_rl.models.pretrained import PretrainedModel


def rewritten(model, folder, quantization, change):
    folder = shutil.copytree(model, folder / "model")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(folder / "model.safetensors")
    want = change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return str(folder), want


def test_block_fp8_weights_are_their_values_times_their_blocks_scales(models, tmp_path):
    def quantize(tensors):
        want = {}
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            scales = 0.5 + torch.rand(tensors[name].shape[0] // 4, tensors[name].shape[1] // 4)
            tensors[name], tensors[f"{name}_scale_inv"] = tensors[name].to(torch.float8_e4m3fn), scales
            want[name] = tensors[name].float() * torch.kron(scales, torch.ones(4, 4))
        return want

    about = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [4, 4]}
    path, want = rewritten(models["qwen3_moe"], tmp_path, about, quantize)
    torch.testing.assert_close({name: PretrainedModel(path).tensors.read(name) for name in want}, want)


def test_mxfp4_experts_are_two_four_bit_numbers_a_byte_times_a_power_of_two(tmp_path):
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([values, -values])

    def quantize(tensors):
        want = {}
        for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            codes, powers = torch.randint(16, (experts, outputs, inputs)), torch.randint(-6, -3, (experts, outputs, 1))
            tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()[:, :, None]
            tensors[f"{name}_scales"] = (127 + powers).byte()
            want[name] = (values[codes] * 2.0**powers).mT
        return want

    plain = tiny.save_model(tmp_path / "plain", "gpt_oss", intermediate_size=32)
    path, want = rewritten(plain, tmp_path, {"quant_method": "mxfp4", "modules_to_not_convert": []}, quantize)
    model, batch = tiny.load_model(plain), engines.ragged(len(tiny.TOKENS))
    model.load_state_dict(want, strict=False)
    logprobs = torch.cat([engines.logprobs(model, episode) for episode in batch.episodes])
    torch.testing.assert_close(engines.build(path).score([batch])["logprobs"][batch.mask], logprobs, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", [name for name in tiny.FAMILIES if name not in tiny.CONFIGS])
def test_transformers_own_default_config_is_understood(family):
    config = AutoConfig.for_model(family, **{"head_dim": 128} if family == "glm4_moe" else {})
    assert describe(json.loads(config.to_json_string())).layers == config.get_text_config().num_hidden_layers
