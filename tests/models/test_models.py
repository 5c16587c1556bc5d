"""Weight tables, and what is refused on the way in."""

import json
import shutil
from itertools import count, pairwise

import engines
import numpy as np
import pytest
import tiny
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from nemo_rl.errors import UserError
from nemo_rl.models.pretrained import PretrainedModel
from nemo_rl.models.table import stored_shapes, weights
from nemo_rl.models.tensors import TensorFiles, slice_key, write_tensors
from nemo_rl.models.weight import Weight


def random_weight(rng):
    padded = rng.random() < 0.3
    names = ["a"] if padded else [["a"], ["a", "b", "c"], ["a", "a", "a"]][rng.integers(3)]
    parts = tuple((name, int(rng.integers(1, 70) if padded else 6 * rng.integers(1, 4))) for name in names)
    columns = [None, 6, 12][rng.integers(3)]
    split = 0 if padded else [None, 0, 1][rng.integers(3 if columns else 2)]
    return Weight(parts, columns, split, bool(columns and rng.random() < 0.5), padded)


def share_by_hand(weight, stored, rank, ranks):
    upright = {name: x.T if weight.transposed else x for name, x in stored.items()}
    pieces = []
    for name, rows in weight.parts:
        piece, upright[name] = upright[name][:rows], upright[name][rows:]
        if weight.padded:
            piece = torch.cat([piece, torch.zeros(-rows % (8 * ranks), *piece.shape[1:])])
        pieces.append(piece if weight.split is None else piece.chunk(ranks, weight.split)[rank])
    return torch.cat(pieces)


@pytest.mark.parametrize("seed", range(60))
def test_slices_written_under_one_layout_fill_any_other(seed, tmp_path):
    rng = np.random.default_rng(seed)
    weight = random_weight(rng)
    stored = {
        name: torch.tensor(rng.normal(size=shape), dtype=torch.float32) for name, shape in weight.shapes().items()
    }
    writers, readers = (int(n) for n in rng.integers(1, 4, 2))
    slices = []
    for rank in range(1 if weight.split is None else writers):
        flat = share_by_hand(weight, stored, rank, writers).flatten()
        for first, end in pairwise([0, *sorted(rng.integers(0, len(flat), 3).tolist()), len(flat)]):
            slices += weight.slices(flat[first:end], first, rank, writers)
    paths = write_tensors(
        ((slice_key(tensor_slice), tensor_slice.view) for tensor_slice in slices), (tmp_path / str(n) for n in count())
    )
    files = TensorFiles(set(paths.values()))
    torch.testing.assert_close({name: files.read(name) for name in stored}, stored, atol=0, rtol=0)
    for rank in range(readers):
        local = torch.zeros(weight.local_shape(readers))
        for tensor_slice in weight.slices(local.view(-1), 0, rank, readers):
            files.fill(tensor_slice)
        assert torch.equal(local, share_by_hand(weight, stored, rank, readers))


@pytest.mark.parametrize("name", [*tiny.CONFIGS, "llama_head", "llama_tied"])
def test_the_table_has_exactly_hugging_faces_parameters(name, models):
    theirs = {key: tuple(x.shape) for key, x in AutoModelForCausalLM.from_pretrained(models[name]).named_parameters()}
    if name == "gpt_neox":  # whose files have another name than its modules
        theirs["embed_out.weight"] = theirs.pop("lm_head.weight")
    assert stored_shapes(weights(PretrainedModel(models[name]).architecture)) == theirs


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {"activation_function": "relu", "n_inner": 24, "tie_word_embeddings": False}),
        ("gpt2", {"activation_function": "gelu", "layer_norm_epsilon": 0.1}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 100.0}}),
        ("llama", {"num_key_value_heads": 1, "rms_norm_eps": 0.1}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 3.0, "rope_theta": 100.0}}),
        (
            "llama",
            {"rope_scaling": {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32, "beta_fast": 4}},
        ),
        ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "hidden_act": "gelu_fast"}),
        (
            "gpt_neox",
            {"rope_scaling": {"type": "linear", "factor": 2.0}, "rotary_emb_base": 50, "tie_word_embeddings": True},
        ),
        ("mistral", {"sliding_window": None, "head_dim": 12}),
        ("qwen2", {"use_sliding_window": False}),
        ("qwen3", {"attention_bias": True, "use_sliding_window": True, "sliding_window": 3, "max_window_layers": 4}),
    ],
)
def test_each_understood_field_has_its_effect(family, changes, tmp_path):
    path, batch = tiny.save_model(tmp_path, family, **changes), engines.ragged(len(tiny.TOKENS))
    model = AutoModelForCausalLM.from_pretrained(path)
    want = torch.cat([engines.logprobs(model, episode) for episode in batch.episodes])
    torch.testing.assert_close(engines.build(path).score([batch])["logprobs"][batch.mask], want, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("gpt2", {"model_type": "mamba"}, "model_type 'mamba'"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx=True"),
        ("gpt2", {"activation_function": "quick_gelu"}, "quick_gelu"),
        ("llama", {"quantization_config": {"quant_method": "awq", "bits": 4}}, "quantization_config is for awq"),
        ("llama", {"rope_parameters": {"rope_type": "proportional", "rope_theta": 1e4}}, "'proportional'"),
        ("olmo3", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}, "which layers"),
        ("mistral", {"layer_types": ["full_attention"] * 5}, "'layer_types' is not understood"),
        ("stablelm", {"qk_layernorm": True}, "qk_layernorm=True"),
        ("llama", {"num_hidden_layers": 4}, "has the tensor model.layers.4"),
        ("llama", {"mlp_bias": True}, "lacks the tensor model.layers.0.mlp"),
        ("llama", {"intermediate_size": 40}, r"of shape \[48, 32\], not \[40, 32\]"),
        ("llama", {"tie_word_embeddings": True}, "lm_head.weight that differs"),
    ],
)
def test_what_is_not_understood_is_refused(family, change, message, models, tmp_path):
    config = shutil.copytree(models[family], tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match=message):
        _ = PretrainedModel(str(config.parent)).tensors


def test_sharded_files_and_names_without_the_trunk_read_alike(models, tmp_path):
    AutoModelForCausalLM.from_pretrained(models["gpt2"]).save_pretrained(tmp_path / "sharded", max_shard_size="40KB")
    bare = shutil.copytree(models["gpt2"], tmp_path / "bare") / "model.safetensors"
    want = load_file(bare)
    save_file({name.removeprefix("transformer."): x.clone() for name, x in want.items()}, bare)
    assert len(PretrainedModel(str(tmp_path / "sharded")).files) > 1
    for folder in ("sharded", "bare"):
        files = PretrainedModel(str(tmp_path / folder)).tensors
        torch.testing.assert_close({name: files.read(name) for name in files.shapes}, want)


def test_a_file_of_many_tensors_is_not_parsed_again_for_each(tmp_path, monkeypatch):
    """A mixture's checkpoint has tens of thousands, and each opening parses the keys of all."""
    want, opened = {f"expert.{n}": torch.full((4, 4), float(n)) for n in range(300)}, []
    save_file(want, tmp_path / "many.safetensors")
    monkeypatch.setattr("nemo_rl.models.tensors._BYTES_PER_KEY", 21)  # so that it is closed after 99 tensors
    files = TensorFiles([tmp_path / "many.safetensors"])
    monkeypatch.setattr("nemo_rl.models.tensors.safe_open", lambda *x: opened.append(x) or safe_open(*x))
    torch.testing.assert_close({name: files.read(name) for name in want}, want, atol=0, rtol=0)
    assert len(opened) == 4


def test_heads_of_another_algorithm_are_not_silently_dropped(models):
    with pytest.raises(UserError, match="heads are not this algorithm's"):
        engines.build(models["gpt2_heads"])


def test_an_adapter_of_another_rank_is_refused(models):
    with pytest.raises(UserError, match=r"needs model\.lora\.rank=3 model\.lora\.alpha=6"):
        engines.build(models["gpt2"], model={"lora": {"rank": 4, "path": models["gpt2_adapter"]}})
