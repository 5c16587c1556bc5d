"""The model that a run starts from: a Hugging Face folder, a repository on the Hub, or a NeMo checkpoint."""

import hashlib
import json
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.models import hub, published
from nemo_rl.models.config import INERT, describe
from nemo_rl.models.nemo import Converted, is_nemo
from nemo_rl.models.table import SCORE, stored_shapes, weights
from nemo_rl.models.tensors import INDEX_FILE, TensorFiles
from nemo_rl.settings import listed
from nemo_rl.storage import Spread, file_digests

HEADS_FILE = "heads.safetensors"
UNSTEERED = "heads.unsteered_output.weight"  # in that file, the output layer before steering was folded into it
EXPORT_FILE = "nemo_rl.json"
CARRIED_FILE = "carried.json"


def with_q_head(head_settings: dict[str, Any]) -> dict[str, Any]:
    """Format 1 does not say which Q head it has, since there was only the full one."""
    return {"q_head": "full"} | head_settings if "q_heads" in head_settings else head_settings


class PretrainedModel:
    """Making one reads and checks the config. The weights are fetched when first asked for.

    An export with steering folded into its output layer is a plain model. With `unsteered` it is instead the
    language model and the heads that it was folded from.
    """

    def __init__(
        self,
        path: str,
        chat_template: str | None = None,
        key: str = "model.path",
        unsteered: bool = False,
        revision: str | None = None,
    ) -> None:
        self.path, self.label, self._chat_template = path, f"{key}={path}", chat_template
        local = Path(path).expanduser()
        self._nemo = Converted(local) if is_nemo(local) else None
        self._local = local.exists()
        if self._local and not (self._nemo or local.is_dir()):
            raise UserError(f"{self.label} is a file, and no .nemo archive. Name the model's folder.")
        if self._local and revision:
            raise UserError(f"model.revision={revision} is for a model on the Hub, and {self.label} is on this machine")
        small = ["*.json", "*.txt", "*.jinja", "*.model", HEADS_FILE]
        self.folder = self._nemo.folder if self._nemo else local if self._local else self._download(small, revision)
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
        if self.path.startswith(("/", ".", "~")) or self.path.count("/") > 1 or self.path.endswith(".nemo"):
            raise UserError(f"{self.label}: no such file or folder")
        return hub.download(self.path, revision, patterns, self.label)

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
        stated.append((self.config.get("text_config") or {}).get("eos_token_id"))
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
        if not (self._local or all((self.folder / name).exists() for name in names)):
            self._download(names, revision=self.folder.name)
        if missing := [name for name in names if not (self.folder / name).exists()]:
            raise UserError(f"{self.label} has no {missing[0]}. Only safetensors weights are read.")
        return [self.folder / name for name in names]

    @cached_property
    def tensors(self) -> TensorFiles:
        a, family = self.architecture, self.architecture.family
        output, shapes = f"{family.output}.weight", stored_shapes(weights(a, language=not self.classifier))
        outside = {"lm_head.weight": output, output: output, SCORE: SCORE}
        trunks = sorted({family.trunk, *family.other_trunks}, key=len, reverse=True)

        def rename(name: str) -> str:
            if name in outside or published.is_carried(a, name):
                return outside.get(name, name)
            return family.trunk + name.removeprefix(next(filter(name.startswith, trunks), ""))

        files = TensorFiles(self.files, rename)
        if self._unfolded:
            files.replace(output, TensorFiles(self._head_files), UNSTEERED)
        published.adapt(files, a, shapes)
        others = [name for name in files.shapes if name.endswith(family.buffers) or published.is_carried(a, name)]
        shapes |= {SCORE: (1, a.hidden)} if self.classifier else {}
        files.expect(shapes, self.label, allowed=[*others, output])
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

    @cached_property
    def description(self) -> dict[str, bytes]:
        """The files that have all that an export takes from it, except the weights."""
        with TemporaryDirectory() as folder:
            self.tokenizer.save_pretrained(folder)
            files = {str(x.relative_to(folder)): x.read_bytes() for x in sorted(Path(folder).rglob("*")) if x.is_file()}
        configs = {"config.json": self.config, "generation_config.json": self.generation_config}
        configs |= {CARRIED_FILE: self.carried} if self.carried else {}  # type: ignore[dict-item]
        files |= {name: json.dumps(config, indent=2).encode() for name, config in configs.items()}
        return files | {path.name: path.read_bytes() for path in self.processor_files}

    @property
    def processor_files(self) -> list[Path]:
        """Of a multimodal model."""
        return sorted(self.folder.glob("*processor_config.json"))

    @cached_property
    def carried(self) -> list[str]:
        """The tensors that training leaves alone, such as a vision tower's. A description lists them."""
        if self._is_description:
            return list(self._json(CARRIED_FILE))
        return [name for name in self.tensors.shapes if published.is_carried(self.architecture, name)]

    @property
    def _is_description(self) -> bool:
        return self._local and not (self._nemo or any(self.folder.glob("*.safetensors")))

    def fingerprint(self, spread: Spread | None = None) -> str:
        """A hash of what the model computes, wherever it is kept. `spread` may share the reading among ranks."""
        fields = {name: value for name, value in self.config.items() if name not in INERT}
        digests = file_digests([*self.files, *self._head_files], spread)
        return hashlib.sha256(json.dumps([fields, digests], sort_keys=True).encode()).hexdigest()
