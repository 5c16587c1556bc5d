"""The model that a run starts from: a Hugging Face folder, a repository on the Hub, or a NeMo checkpoint."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.models.architecture import SCORE, stored_shapes
from nemo_rl.models.config import INERT, describe
from nemo_rl.models.nemo import Converted, is_nemo
from nemo_rl.models.tensors import INDEX_FILE, TensorFiles
from nemo_rl.settings import listed
from nemo_rl.storage import file_digest

HEADS_FILE = "heads.safetensors"
UNSTEERED = "heads.unsteered_output.weight"  # in that file, the output layer before steering was folded into it
EXPORT_FILE = "nemo_rl.json"


def hub_error(label: str, error: Exception) -> UserError:
    cause = str(error).strip().partition("\n")[0].removeprefix("Got: ")
    return UserError(
        f"{label} is no folder, and the Hub did not give it ({cause:.120}). Check the name and the network, and "
        "for a gated model HF_TOKEN. With no network, download it elsewhere and name its folder."
    )


def with_q_head(head_settings: dict[str, Any]) -> dict[str, Any]:
    """Format 1 does not say which Q head it has, since there was only the full one."""
    return {"q_head": "full"} | head_settings if "q_heads" in head_settings else head_settings


class PretrainedModel:
    """Making one reads and checks the config. The weights are fetched when first asked for.

    An export with steering folded into its output layer is a plain model. With `unsteered` it is instead the
    language model and the heads that it was folded from.
    """

    def __init__(
        self, path: str, chat_template: str | None = None, key: str = "model.path", unsteered: bool = False
    ) -> None:
        self.path, self.label, self._chat_template = path, f"{key}={path}", chat_template
        local = Path(path).expanduser()
        self._nemo = Converted(local) if is_nemo(local) else None
        self._local = local.exists()
        if self._local and not (self._nemo or local.is_dir()):
            raise UserError(f"{self.label} is a file, and no .nemo archive. Name the model's folder.")
        small = ["*.json", "*.txt", "*.jinja", "*.model", HEADS_FILE]
        self.folder = self._nemo.folder if self._nemo else local if self._local else self._download(small)
        self.config = self._json("config.json")
        if not self.config and (base := self._json("adapter_config.json").get("base_model_name_or_path")):
            raise UserError(f"{self.label} is a LoRA adapter. Use model.path={base} model.lora.path={path}")
        if not self.config:
            raise UserError(f"{self.label} has no config.json, so it is not a Hugging Face model")
        folded = self.steering.get("folded", False)
        self._head_files = [] if folded and not unsteered else list(self.folder.glob(HEADS_FILE))
        self._unfolded = folded and bool(self._head_files)
        if self._unfolded:
            self.config["tie_word_embeddings"] = self.steering["tied_embeddings"]
        self.classifier = any(name.endswith("Classification") for name in self.config.get("architectures") or ())
        try:
            self.architecture = describe(self.config)
        except UserError as error:
            raise UserError(f"{self.label}: {error}") from None

    def _download(self, patterns: list[str], revision: str | None = None) -> Path:
        from huggingface_hub import snapshot_download

        if self.path.startswith(("/", ".", "~")) or self.path.count("/") > 1 or self.path.endswith(".nemo"):
            raise UserError(f"{self.label}: no such file or folder")
        try:
            return Path(snapshot_download(self.path, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))
        except Exception as error:
            raise hub_error(self.label, error) from error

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
            raise UserError(f"{self.label} has no tokenizer: save one in that folder")
        tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        tokenizer.chat_template = self._chat_template or tokenizer.chat_template
        return tokenizer

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return self._json("generation_config.json")

    @property
    def exported(self) -> dict[str, Any]:
        """What our export says of its run. Empty for any other model."""
        return self._json(EXPORT_FILE)

    @cached_property
    def steering(self) -> dict[str, Any]:
        """What an ILQL export says of its steering."""
        return self.exported.get("steering", {})

    @cached_property
    def eos_ids(self) -> frozenset[int]:
        """Every id that ends a completion. Nothing else is taken from the model's generation config."""
        stated = [self.generation_config.get("eos_token_id"), self.config.get("eos_token_id")]
        ids = [token for entry in [*stated, self.tokenizer.eos_token_id] for token in listed(entry)]
        return frozenset(token for token in ids if token < self.architecture.vocabulary)

    @property
    def head_settings(self) -> dict[str, Any]:
        """The `algorithm.*` settings that an export's heads were made and decoded with."""
        settings = with_q_head(self.exported.get("algorithm", {})) if self.heads.shapes else {}
        return settings | ({"beta": "auto"} if settings and self.steering.get("auto") else {})

    @cached_property
    def files(self) -> list[Path]:
        if self._nemo:
            self._nemo.write_weights()
        names = sorted(set(self._json(INDEX_FILE).get("weight_map", {}).values())) or ["model.safetensors"]
        if outside := [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]:
            raise UserError(f"{self.label} has an index that names {outside[0]}, which is outside its folder")
        if not self._local:
            self._download(names, revision=self.folder.name)
        if missing := [name for name in names if not (self.folder / name).exists()]:
            raise UserError(f"{self.label} has no {missing[0]}. Only safetensors weights are read.")
        return [self.folder / name for name in names]

    @cached_property
    def tensors(self) -> TensorFiles:
        a, family = self.architecture, self.architecture.family
        output, shapes = f"{family.output}.weight", stored_shapes(a.weights(language=not self.classifier))
        outside = {"lm_head.weight": output, output: output, SCORE: SCORE}
        files = TensorFiles(self.files, lambda name: outside.get(name, family.trunk + name.removeprefix(family.trunk)))
        if self._unfolded:
            files.replace(output, TensorFiles(self._head_files), UNSTEERED)
        derived = [name for name in files.shapes if name.endswith(family.buffers)]
        shapes |= {SCORE: (1, a.hidden)} if self.classifier else {}
        files.expect(shapes, self.label, allowed=[*derived, output])
        if a.tied and output in files and not files.same(output, f"{family.trunk}{family.modules['tokens']}.weight"):
            raise UserError(
                f"{self.label} has an {output} that differs from its embeddings. "
                "Set tie_word_embeddings to false in its config.json."
            )
        return files

    @property
    def readable(self) -> bool:
        """Whether its weights are stored as we can read them."""
        try:
            return bool(self.tensors.shapes)
        except UserError:
            return False

    @cached_property
    def heads(self) -> TensorFiles:
        return TensorFiles(self._head_files)

    @property
    def has_local_weights(self) -> bool:
        """Whether checking them needs no download or conversion."""
        return self._local and not self._nemo and any(self.folder.glob("model*.safetensors"))

    def save_description(self, folder: Path) -> None:
        """Write all that an export takes from it, except the weights."""
        self.tokenizer.save_pretrained(folder)
        (folder / "config.json").write_text(json.dumps(self.config, indent=2))
        (folder / "generation_config.json").write_text(json.dumps(self.generation_config, indent=2))

    def fingerprint(self) -> str:
        """A hash of what the model computes, wherever it is kept."""
        fields = {name: value for name, value in self.config.items() if name not in INERT}
        with ThreadPoolExecutor() as pool:
            digests = list(pool.map(file_digest, [*self.files, *self._head_files]))
        return hashlib.sha256(json.dumps([fields, digests], sort_keys=True).encode()).hexdigest()
