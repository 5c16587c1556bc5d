"""From a checkpoint and its base model to a Hugging Face folder, one tensor at a time."""

import copy
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from nemo_rl import storage
from nemo_rl.errors import UserError
from nemo_rl.models.adapter import write_adapter
from nemo_rl.models.architecture import SCORE, stored_shapes
from nemo_rl.models.checkpoint import WEIGHTS, Checkpoint
from nemo_rl.models.source import EXPORT_FILE, HEADS_FILE, Source
from nemo_rl.models.tensors import write_model
from nemo_rl.settings import Location, Settings


class _Base(Settings):
    path: Location | None = None  # where the base model is now, if it has moved


class ExportSettings(Settings):
    checkpoint: Location
    output: Location
    merged: bool = True
    model: _Base = _Base()


def export(checkpoint: Checkpoint, source: Source, folder: Path, merged: bool = True) -> None:
    """Without `merged`, the folder is a LoRA adapter alone."""
    staged, made = storage.scratch(folder), _Export(checkpoint, source)
    if not (merged or made.adapter):
        raise UserError(f"{checkpoint.folder} was not trained with LoRA, so it has no adapter")
    try:
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir(parents=True)
        made.write(staged, merged)
        storage.publish(folder)
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot write {folder}: {error}. The checkpoint is whole.") from error
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def export_to(settings: ExportSettings) -> Path:
    """Export any checkpoint to a new folder. Returns the checkpoint's own."""
    if (folder := Path(settings.output).expanduser()).exists():
        raise UserError(f"output={folder} already exists")
    checkpoint = Checkpoint.find(settings.checkpoint)
    source = Source(settings.model.path or checkpoint.model.path, checkpoint.model.chat_template)
    checkpoint.check_base(source)
    export(checkpoint, source, folder, settings.merged)
    return checkpoint.folder


def exported_step(folder: Path) -> int | None:
    path = folder / EXPORT_FILE
    return json.loads(path.read_bytes())["step"] if path.exists() else None


class _Export:
    def __init__(self, checkpoint: Checkpoint, source: Source) -> None:
        self._checkpoint, self._source, self._family = checkpoint, source, source.architecture.family
        self._names = [name.removeprefix(WEIGHTS) for name in checkpoint.tensors.shapes if name.startswith(WEIGHTS)]
        self._classifier = SCORE in self._names
        self.adapter = {name: self._read(name) for name in self._names if ".lora_" in name}
        # Rounding a merged adapter to bf16 would lose most of what it learned.
        self._dtype = "float32" if self.adapter else checkpoint.state["dtype"]

    def _read(self, name: str) -> Tensor:
        return self._checkpoint.tensors.read(WEIGHTS + name) if name in self._names else self._source.tensors.read(name)

    def write(self, folder: Path, merged: bool) -> None:
        state, tokenizer = self._checkpoint.state, self._tokenizer()
        tokenizer.save_pretrained(folder)
        if self.adapter:
            tensors = self.adapter | ({SCORE: self._read(SCORE)} if self._classifier else {})
            home = folder / "adapter" if merged else folder
            write_adapter(home, tensors, self._checkpoint.model.lora, self._source.path, self._family.transposed)
        if merged:
            write_model(self._weights(), folder)
            _write_json(folder / "config.json", self._config(tokenizer))
        if merged and not self._classifier:
            _write_json(folder / "generation_config.json", self._generation_config())
        if state["head_settings"]:
            save_file(
                {name: self._read(name) for name in self._names if name.startswith("heads.")}, folder / HEADS_FILE
            )
        if "q_heads" in state["head_settings"]:
            shutil.copyfile(Path(__file__).with_name("steering.py"), folder / "steering.py")
        about = {"step": self._checkpoint.step, "algorithm": state["head_settings"]}
        about |= {"trained_with": state["run"]["identity"]["algorithm"], "chat": state["algorithm"].get("chat")}
        _write_json(folder / EXPORT_FILE, about)

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        table = self._source.architecture.weights(language=not self._classifier)
        for name in [*stored_shapes(table), *[SCORE] * self._classifier]:
            tensor, module = self._read(name), name.removesuffix(".weight")
            if f"{module}.lora_A.weight" in self.adapter:
                change = self.adapter[f"{module}.lora_B.weight"] @ self.adapter[f"{module}.lora_A.weight"]
                tensor.add_(change.T if self._family.transposed else change, alpha=self._checkpoint.model.lora.scale)
            yield name, tensor.to(getattr(torch, self._dtype))

    def _tokenizer(self) -> Any:
        """A classifier is read at the last id that is not padding, so its padding must not be an end of text."""
        tokenizer = copy.deepcopy(self._source.tokenizer)
        if self._classifier:
            ids = (tokenizer.pad_token_id, tokenizer.unk_token_id, tokenizer.bos_token_id, *range(len(tokenizer))[::-1])
            tokenizer.pad_token_id = next(token for token in ids if token not in {None, *self._source.eos_ids})
        return tokenizer

    def _config(self, tokenizer: Any) -> dict[str, Any]:
        config = {name: value for name, value in self._source.config.items() if name != "torch_dtype"}
        kind = "ForSequenceClassification" if self._classifier else self._family.language
        if self._classifier:
            config.pop("_num_labels", None)
            config |= {"id2label": {0: "reward"}, "label2id": {"reward": 0}, "pad_token_id": tokenizer.pad_token_id}
        return config | {"architectures": [self._family.stem + kind], "dtype": self._dtype}

    def _generation_config(self) -> dict[str, Any]:
        """The base model's, stopping at every id that ended a reply in training."""
        config = {"bos_token_id": self._source.config.get("bos_token_id")} | self._source.generation_config
        ends = sorted(self._source.eos_ids)
        return config | {"eos_token_id": ends if len(ends) > 1 else ends[0]}


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2))
