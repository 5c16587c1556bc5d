"""NeMo checkpoints: transformers, on the converted folder, against NeMo's forward pass written out."""

import json
import os
import pickle
import tarfile
from concurrent.futures import ThreadPoolExecutor

import nemo_files
import pytest
import sentencepiece
import tiny
import torch
from nemo_files import Checkpoint
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from nemo_rl.errors import UserError
from nemo_rl.models import nemo
from nemo_rl.models.nemo import Converted, is_nemo

LLAMA3 = {"scale_positional_embedding": True, "old_context_len": 32}
TEXTS = [*nemo_files.TEXT[:2], "two  spaces ", "a\nb", "café ﬁn 你", "a <extra_id_1> b<extra_id_1>c", ""]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("nemo_rl.storage.cache", lambda kind: tmp_path / "cache")
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache"


def convert(path):
    converted = Converted(path)
    converted.write_weights()
    return converted.folder


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def assert_same_model(checkpoint, folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    size = len(AutoTokenizer.from_pretrained(folder))
    assert model.config.vocab_size == size < nemo_files.ROWS
    ids = torch.randint(size, (24,), generator=torch.Generator().manual_seed(0))
    expected = nemo_files.logits(checkpoint.config, checkpoint.weights, ids)[:, :size]
    torch.testing.assert_close(model(ids[None]).logits[0].double(), expected, rtol=0, atol=3e-5)


@pytest.mark.parametrize(
    ("family", "packing", "options"),
    [
        ("gpt2", "w:gz", {"dtype": torch.float16}),
        ("gpt2", "w", {"tp": 2, "pp": 2, "megatron_legacy": True}),
        ("gpt2", "folder", {"tp": 4, "pp": 4, "mcore_gpt": True, "bias_activation_fusion": False}),
        ("gpt2", "folder", {"form": "nemo2", "tp": 2, "share_embeddings_and_output_weights": False}),
        ("gpt_neox", "w", {"tp": 2, "seq_len_interpolation_factor": 2}),
        ("gpt_neox", "w", {"form": "zarr", "bias": False}),
        ("stablelm", "w", {"tp": 2, "pp": 2, "dtype": torch.bfloat16}),
        ("stablelm", "folder", {"form": "nemo2", "num_query_groups": 2, "qkv_bias": True}),
        ("llama", "w", {"tp": 2, "pp": 2, "bias": True, "activation": "fast-geglu"}),
        ("llama", "w", {"tp": 2, "mcore_gpt": False, "num_query_groups": 4, "activation": "swiglu"}),
        ("llama", "w", {"form": "torch_dist", "tp": 2, **LLAMA3}),
        ("llama", "w:gz", {"form": "zarr", "tp": 2, "dtype": torch.bfloat16}),
        ("llama", "w", {"form": "nemo2", "share_embeddings_and_output_weights": True, **LLAMA3}),
        ("mistral", "folder", {"form": "torch_dist", "kv_channels": 16}),
        ("qwen2", "w:gz", {"form": "nemo2", "tp": 2}),
        ("qwen3", "folder", {"form": "nemo2", "tp": 2}),
    ],
    ids=str,
)
def test_the_converted_model_computes_what_nemo_does(tmp_path, cache, family, packing, options):
    checkpoint = Checkpoint(family, **options)
    path = checkpoint.unpacked(tmp_path / "m") if packing == "folder" else checkpoint.pack(tmp_path / "m.nemo", packing)
    assert is_nemo(path)
    folder = convert(path)
    assert not is_nemo(folder)
    fields = json.loads((folder / "config.json").read_text())
    assert fields["model_type"] == family
    assert fields.keys() <= AutoConfig.for_model(family).to_dict().keys()
    assert_same_model(checkpoint, folder)
    assert [item for item in cache.iterdir() if item.is_dir()] == [folder]


def test_the_result_does_not_depend_on_the_form(tmp_path):
    forms = [{}, {"tp": 2, "pp": 2}, {"form": "torch_dist", "tp": 2}, {"form": "zarr"}]
    paths = [Checkpoint("llama", **form).pack(tmp_path / f"{number}.nemo") for number, form in enumerate(forms)]
    first, *others = (contents(convert(path)) for path in paths)
    assert all(other == first for other in others)


def test_weights_are_written_once_late_and_in_shards(tmp_path, monkeypatch):
    checkpoint, write, calls = Checkpoint(tp=2), nemo.write_model, []
    path = checkpoint.pack(tmp_path / "m.nemo")
    monkeypatch.setattr(nemo, "_FILE_BYTES", 50_000)
    monkeypatch.setattr(nemo, "write_model", lambda *arguments: calls.append(write(*arguments)))
    with ThreadPoolExecutor() as pool:
        (folder,) = {converted.folder for converted in pool.map(Converted, [path] * 3)}
        assert not list(folder.glob("model*"))
        assert set(pool.map(convert, [path] * 3)) == {folder}
    assert len(calls) == 1
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert_same_model(checkpoint, folder)


def test_a_failed_conversion_leaves_no_weights_and_can_be_repeated(tmp_path, cache, monkeypatch):
    def fill_the_disk(tensors, folder, file_bytes):
        (folder / "model.safetensors").write_text("half")
        raise OSError("No space left on device")

    checkpoint = Checkpoint()
    converted = Converted(checkpoint.pack(tmp_path / "m.nemo"))
    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        patch.setattr(nemo, "write_model", fill_the_disk)
        converted.write_weights()
    assert not list(cache.rglob("model*"))
    converted.write_weights()
    assert_same_model(checkpoint, converted.folder)


def test_a_changed_file_is_converted_again(tmp_path):
    path = Checkpoint().pack(tmp_path / "m.nemo")
    before, about = Converted(path).folder, path.stat()
    Checkpoint(layernorm_epsilon=0.002).pack(path)
    os.utime(path, ns=(about.st_atime_ns, about.st_mtime_ns))
    assert path.stat().st_size == about.st_size
    assert Converted(path).folder != before


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"normalization_rule_name": "identity", "remove_extra_whitespaces": False},
        {"model_type": "unigram"},
        {"add_dummy_prefix": False, "byte_fallback": False, "vocab_size": 80},
    ],
    ids=str,
)
def test_sentencepiece_gives_the_same_tokens(tmp_path, options):
    checkpoint = Checkpoint("llama")
    checkpoint.files["0a1b_tokenizer.model"] = data = nemo_files.sentencepiece_model(**options)
    ours = AutoTokenizer.from_pretrained(Converted(checkpoint.pack(tmp_path / "m.nemo")).folder)
    theirs = sentencepiece.SentencePieceProcessor(model_proto=data)
    assert (len(ours), ours.bos_token_id, ours.eos_token_id) == (len(theirs), theirs.bos_id(), theirs.eos_id())
    for text in TEXTS:
        assert (ids := ours.encode(text)) == theirs.encode(text)
        assert theirs.unk_id() in ids or ours.decode(ids) == theirs.decode(ids)


def test_byte_pairs_give_the_same_tokens(tmp_path):
    ours = AutoTokenizer.from_pretrained(Converted(Checkpoint().pack(tmp_path / "m.nemo")).folder)
    assert ours.eos_token == "<|endoftext|>"
    for text in TEXTS:
        assert ours.encode(text) == nemo_files.byte_pairs().encode(text).ids
        assert ours.decode(ours.encode(text)) == text


def test_a_named_tokenizer_gains_the_configs_special_tokens(tmp_path):
    tiny.tokenizer().save_pretrained(tmp_path / "named")
    named = {"library": "huggingface", "type": str(tmp_path / "named"), "additional_special_tokens": ["<new>"]}
    ours = AutoTokenizer.from_pretrained(Converted(Checkpoint(tokenizer=named).pack(tmp_path / "m.nemo")).folder)
    assert ours.encode("a<new>") == [tiny.TOKENS.index("a"), len(tiny.TOKENS)]


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gpt2", {"position_embedding_type": "alibi"}, "position_embedding_type='alibi'"),
        ("gpt2", {"transformer_block_type": "post_ln"}, "transformer_block_type"),
        ("gpt2", {"headscale": True}, "headscale"),
        ("gpt2", {"activation": "squared-relu"}, "activation='squared-relu'"),
        ("gpt2", {"activation": "swiglu"}, "a gated activation"),
        ("gpt2", {"normalization": "rmsnorm"}, "normalization"),
        ("gpt2", {"tokenizer": {"library": "tiktoken"}}, "tiktoken"),
        ("gpt2", {"extra": {"rm_head.weight": torch.ones(1)}}, r"rm_head\.weight is not understood"),
        ("gpt2", {"extra": {"output_layer.weight": torch.ones(nemo_files.ROWS, 32)}}, "share_embeddings"),
        ("gpt2", {"extra": {"encoder.final_layernorm.bias": torch.ones(3)}}, r"final_layernorm\.bias has shape"),
        ("gpt2", {"dtype": torch.float8_e4m3fn}, "float8"),
        ("gpt_neox", {"num_query_groups": 2}, "num_query_groups"),
        ("stablelm", {"bias": True}, "bias"),
        ("stablelm", {"qk_layernorm": True}, "k_layernorm"),
        ("llama", {"qkv_bias": True}, "Qwen2Tokenizer"),
        ("llama", {"name": "megatron_falcon_gpt"}, "falcon"),
        ("llama", {"num_moe_experts": 8}, "num_moe_experts"),
        ("llama", {"rotary_interleaved": True}, "rotary_interleaved"),
        ("llama", {"rotary_percentage": 0.5}, "rotary_percentage"),
        ("llama", {"form": "nemo2", "_target_": "nemo.collections.llm.gpt.model.gemma.GemmaConfig2B"}, "Gemma"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_mapped_is_refused_by_name(tmp_path, family, options, message):
    with pytest.raises(UserError, match=message):
        convert(Checkpoint(family, **options).pack(tmp_path / "m.nemo"))


@pytest.mark.parametrize(
    ("options", "lost", "message"),
    [
        ({"tp": 2, "pp": 2}, "tp_rank_01_pp_rank_000/model_weights.ckpt", "3 weight files"),
        ({"tp": 2}, "mp_rank_01/model_weights.ckpt", "embeddings only 192"),
        ({"pp": 2}, "tp_rank_00_pp_rank_001/model_weights.ckpt", "is missing"),
        ({"form": "torch_dist"}, "model_weights/__0_0.distcp", "distcp is missing"),
        ({}, "2c_vocab.json", "vocab.json is missing"),
    ],
)
def test_a_missing_file_is_noticed(tmp_path, options, lost, message):
    checkpoint = Checkpoint(**options)
    del checkpoint.files[lost]
    with pytest.raises(UserError, match=message):
        convert(checkpoint.pack(tmp_path / "m.nemo"))


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_cut_archive_is_refused(tmp_path, mode):
    path = Checkpoint().pack(tmp_path / "m.nemo", mode)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(UserError, match="was not converted"):
        convert(path)


class Planted:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("place", ["model_weights.ckpt", ".metadata", "__0_0.distcp", "model_config.yaml"])
def test_no_code_from_a_checkpoint_runs(tmp_path, place):
    planted = Planted(tmp_path / "ran")
    checkpoint = Checkpoint(form="ranks" if place.startswith("model") else "torch_dist")
    files = checkpoint.files
    if place == "model_weights.ckpt":
        files[place] = nemo_files.saved({"model.weight": planted})
    elif place == "model_config.yaml":
        files[place] += f"x: !!python/object/apply:os.mkdir [{planted.path}]".encode()
    elif place == ".metadata":
        files["model_weights/.metadata"] = pickle.dumps(planted)
    else:
        files[f"model_weights/{place}"] = blob = nemo_files.saved(planted)
        about = pickle.loads(files["model_weights/.metadata"])
        for chunk in about.storage_data.values():
            chunk.offset, chunk.length = 0, len(blob)
        files["model_weights/.metadata"] = pickle.dumps(about)
    with pytest.raises(UserError, match=r"not allowed|python/object"):
        convert(checkpoint.pack(tmp_path / "m.nemo"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize("kind", ["parent", "absolute", "link"])
def test_a_member_cannot_leave_the_archive(tmp_path, mode, kind):
    member = tarfile.TarInfo({"parent": "../../out", "absolute": str(tmp_path / "out"), "link": "out"}[kind])
    if kind == "link":
        member.type, member.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open(tmp_path / "m.nemo", mode) as tar:
        tar.addfile(member)
    with pytest.raises(UserError, match="not a plain file inside the archive"):
        Converted(tmp_path / "m.nemo")
    assert not list(tmp_path.rglob("out"))
