"""A checkpoint's tokenizer, as a Hugging Face one."""

from pathlib import Path, PurePosixPath
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.models.nemo.archive import Archive

_LIBRARIES = {"AutoTokenizer": "huggingface", "SentencePieceTokenizer": "sentencepiece"}  # NeMo 2's classes
_GPT2_NAMES = ("GPT2BPETokenizer", "megatron-gpt-345m", "gpt2", "openai-community/gpt2")
_ADDITIONS = ("special_tokens", "additional_special_tokens")
_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")
_PROBE = "Two  spaces, 1234 digits\nand a café."


def read_tokenizer(archive: Archive, fields: dict[str, Any]) -> Any:
    def stated(*keys: str) -> str:
        value = next((fields[key] for key in keys if fields.get(key)), "")
        return value["attr"] if isinstance(value, dict) else value  # NeMo 2 wraps what it did not copy

    def inside(*keys: str) -> str:
        name = PurePosixPath(stated(*keys).removeprefix("nemo:")).name
        return f"context/{name}" if "_target_" in fields else name

    if not fields:
        raise UserError("its config names no tokenizer")
    library = fields.get("library") or fields["_target_"].rpartition(".")[2]
    library, name = _LIBRARIES.get(library, library), stated("type", "pretrained_model_name")
    if library == "sentencepiece" or name == "GPTSentencePieceTokenizer":
        tokenizer = _sentencepiece(archive.read(inside("model", "model_path", "tokenizer_model")))
    elif library != "huggingface" and not (library == "megatron" and name in _GPT2_NAMES):
        raise UserError(f"the tokenizer {library} {name}".strip() + " is not supported")
    elif name in _GPT2_NAMES and stated("vocab_file"):
        tokenizer = _gpt2(archive.unpacked(inside("vocab_file")), archive.unpacked(inside("merge_file", "merges_file")))
    else:
        tokenizer = _pretrained(archive, inside("type", "pretrained_model_name"), name)
    for tokens in [{role: fields.get(role) for role in _ROLES}, *(fields.get(key) or [] for key in _ADDITIONS)]:
        _add(tokenizer, tokens)
    return tokenizer


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """For some model types `AutoTokenizer` imposes that family's own splitting, so look at what comes back."""
    from transformers import AutoTokenizer

    tokenizer.save_pretrained(folder)
    loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if loaded.encode(_PROBE) != tokenizer.encode(_PROBE):
        raise UserError(f"transformers would read its tokenizer as {type(loaded).__name__}, which gives other tokens")


def _add(tokenizer: Any, tokens: dict[str, Any] | list[str]) -> None:
    roles = tokens if isinstance(tokens, dict) else dict(enumerate(tokens))
    for role, token in roles.items():
        if token and role in _ROLES:
            tokenizer.add_special_tokens({role: token})
        elif token:
            tokenizer.add_tokens(token, special_tokens=True)


def _pretrained(archive: Archive, inside: str, name: str) -> Any:
    from transformers import AutoTokenizer

    where = "openai-community/gpt2" if name in _GPT2_NAMES else name
    if files := [file for file in archive.names if str(PurePosixPath(file).parent) == inside]:
        folder = archive.work / "tokenizer"
        folder.mkdir()
        for file in files:
            (folder / PurePosixPath(file).name).write_bytes(archive.read(file))
        where = str(folder)
    try:
        return AutoTokenizer.from_pretrained(where, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"its tokenizer {name} cannot be loaded: {str(error).strip().splitlines()[0]}") from error


def _gpt2(vocabulary: Path, merges: Path) -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    made = Tokenizer(models.BPE.from_file(str(vocabulary), str(merges)))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=made, bos_token="<|endoftext|>", eos_token="<|endoftext|>")


def _sentencepiece(data: bytes) -> Any:
    """Transformers' converters each assume one family's normalization; this one reads it from the model."""
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2
    from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    proto = sentencepiece_model_pb2.ModelProto.FromString(data)  # type: ignore[attr-defined]
    spec = proto.normalizer_spec
    steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        spare = r" +\z|(?<= ) +" if spec.add_dummy_prefix else r"\A +| +\z|(?<= ) +"
        steps.append(normalizers.Replace(Regex(spare), ""))
    made = Tokenizer(_pieces(proto))
    made.normalizer = normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    made.pre_tokenizer = pre_tokenizers.Metaspace("▁", "first" if spec.add_dummy_prefix else "never", split=False)
    strip = decoders.Strip(" ", int(spec.add_dummy_prefix))
    made.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), strip])
    made.add_special_tokens([piece.piece for piece in proto.pieces if piece.type == piece.CONTROL])
    symbols = [piece.piece for piece in proto.pieces if piece.type == piece.USER_DEFINED]
    made.add_tokens([AddedToken(text, normalized=normalizer.normalize_str(text) == text) for text in symbols])
    model = SentencePieceProcessor(model_proto=data)
    ids = dict(zip(_ROLES, [model.bos_id(), model.eos_id(), model.pad_id(), model.unk_id()], strict=False))
    roles = {role: model.id_to_piece(number) for role, number in ids.items() if number >= 0}
    return PreTrainedTokenizerFast(tokenizer_object=made, **roles)


def _pieces(proto: Any) -> Any:
    from tokenizers import models

    spec, scored = proto.trainer_spec, [(piece.piece, piece.score) for piece in proto.pieces]
    if spec.model_type not in (spec.UNIGRAM, spec.BPE) or spec.treat_whitespace_as_suffix:
        raise UserError("its SentencePiece model is not a unigram or BPE one with spaces as prefixes")
    if spec.model_type == spec.UNIGRAM:
        return models.Unigram(scored, spec.unk_id, spec.byte_fallback)
    ids = {text: number for number, (text, _) in enumerate(scored)}
    ranked = sorted((piece for piece in proto.pieces if piece.type == piece.NORMAL), key=lambda piece: -piece.score)
    cuts = ((piece.piece[:at], piece.piece[at:]) for piece in ranked for at in range(1, len(piece.piece)))
    merges = [(left, right) for left, right in cuts if left in ids and right in ids]
    return models.BPE(ids, merges, unk_token=scored[spec.unk_id][0], fuse_unk=True, byte_fallback=spec.byte_fallback)
