"""The model that a run starts from: a Hugging Face folder, or a repository on the Hub."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from nemo_rl.errors import UserError
from nemo_rl.models.architecture import stored_shapes
from nemo_rl.models.config import INERT, describe
from nemo_rl.models.tensors import TensorFiles
from nemo_rl.settings import listed

HEADS_FILE = "heads.safetensors"
EXPORT_FILE = "nemo_rl.json"
_INDEX_FILE = "model.safetensors.index.json"


class Source:
    """Making one reads and checks the config. The weights are fetched when first asked for."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._local = Path(path).expanduser().is_dir()
        small = ["*.json", "*.txt", "*.jinja", "*.model", HEADS_FILE]
        self.folder = Path(path).expanduser() if self._local else self._download(small)
        self.config = self._json("config.json")
        if not self.config:
            raise UserError(f"model.path={path} has no config.json, so it is not a Hugging Face model")
        try:
            self.architecture = describe(self.config)
        except UserError as error:
            raise UserError(f"model.path={path}: {error}") from None

    def _download(self, patterns: list[str], revision: str | None = None) -> Path:
        from huggingface_hub import snapshot_download

        if self.path.startswith(("/", ".", "~")) or self.path.count("/") > 1:
            raise UserError(f"model.path={self.path}: no such folder")
        try:
            return Path(snapshot_download(self.path, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))
        except Exception as error:
            raise UserError(
                f"model.path={self.path} is not a folder, and the Hub did not give it: "
                f"{str(error).strip().splitlines()[0]}"
            ) from error

    def _json(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        try:
            return json.loads(path.read_bytes()) if path.exists() else {}
        except ValueError as error:
            raise UserError(f"{path} is not valid JSON: {error}") from error

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        if not any((self.folder / name).exists() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
            raise UserError(f"model.path={self.path} has no tokenizer: save one in that folder")
        return AutoTokenizer.from_pretrained(self.folder)

    @cached_property
    def eos_ids(self) -> frozenset[int]:
        """Every id that ends a reply. Nothing else is taken from the model's generation config."""
        stated = [self._json("generation_config.json").get("eos_token_id"), self.config.get("eos_token_id")]
        ids = [token for entry in [*stated, self.tokenizer.eos_token_id] for token in listed(entry)]
        return frozenset(token for token in ids if token < self.architecture.vocabulary)

    @property
    def head_settings(self) -> dict[str, Any]:
        """The `algorithm.*` settings that an export's heads were made and decoded with."""
        return self._json(EXPORT_FILE).get("algorithm", {}) if self.heads.shapes else {}

    @cached_property
    def files(self) -> list[Path]:
        names = sorted(set(self._json(_INDEX_FILE).get("weight_map", {}).values())) or ["model.safetensors"]
        if not self._local:
            self._download(names, revision=self.folder.name)
        if missing := [name for name in names if not (self.folder / name).exists()]:
            raise UserError(f"model.path={self.path} has no {missing[0]}. Only safetensors weights are read.")
        return [self.folder / name for name in names]

    @cached_property
    def tensors(self) -> TensorFiles:
        family, table = self.architecture.family, self.architecture.weights()
        files = TensorFiles(
            self.files, lambda name: name if name.startswith((family.trunk, "lm_head.")) else family.trunk + name
        )
        derived = [name for name in files.shapes if name.endswith(family.buffers)]
        files.expect(stored_shapes(table), f"model.path={self.path}", allowed=[*derived, "lm_head.weight"])
        (output,) = table["output_layer.weight"].shapes()
        copied = self.architecture.tied and "lm_head.weight" in files
        if copied and not torch.equal(files.read("lm_head.weight"), files.read(output)):
            raise UserError(
                f"model.path={self.path} has an lm_head.weight that differs from its embeddings. "
                "Set tie_word_embeddings to false in its config.json."
            )
        return files

    @cached_property
    def heads(self) -> TensorFiles:
        return TensorFiles(self.folder.glob(HEADS_FILE))

    def fingerprint(self) -> str:
        """A hash of what the model computes, wherever it is kept."""
        fields = {name: value for name, value in self.config.items() if name not in INERT}
        with ThreadPoolExecutor() as pool:
            digests = list(pool.map(file_digest, [*self.files, *self.folder.glob(HEADS_FILE)]))
        return hashlib.sha256(json.dumps([fields, digests], sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
