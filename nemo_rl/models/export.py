"""From a checkpoint and its base model to a Hugging Face folder, one tensor at a time."""

import json
import shutil
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from nemo_rl import storage
from nemo_rl.errors import UserError
from nemo_rl.models.adapter import write_adapter
from nemo_rl.models.architecture import stored_shapes
from nemo_rl.models.checkpoint import Checkpoint
from nemo_rl.models.settings import ModelSettings
from nemo_rl.models.source import EXPORT_FILE, HEADS_FILE, Source
from nemo_rl.models.tensors import write_tensors

_TRAINED = "policy/weight/"


def export(checkpoint: Checkpoint, source: Source, folder: Path) -> None:
    staged = storage.scratch(folder)
    shutil.rmtree(staged, ignore_errors=True)
    staged.mkdir(parents=True)
    try:
        _write(checkpoint, source, staged)
        storage.publish(folder)
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot write {folder}: {error}. The checkpoint is whole.") from error
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def export_to(path: Path, folder: Path, base: str | None) -> None:
    """Export any checkpoint to a new folder. `base` is where its base model is now, if that has moved."""
    if folder.exists():
        raise UserError(f"output={folder} already exists")
    checkpoint = Checkpoint(path)
    source = Source(base or checkpoint.state["model"]["path"])
    if source.fingerprint() != checkpoint.state["run"]["identity"]["model.path"]:
        raise UserError(f"{source.path} is not the base model of {path}. Name that one with model.path.")
    export(checkpoint, source, folder)


def exported_step(folder: Path) -> int | None:
    path = folder / EXPORT_FILE
    return json.loads(path.read_bytes())["step"] if path.exists() else None


def _write(checkpoint: Checkpoint, source: Source, folder: Path) -> None:
    lora = ModelSettings.parse(checkpoint.state["model"]).lora
    transposed = source.architecture.family.transposed
    names = [name.removeprefix(_TRAINED) for name in checkpoint.tensors.shapes if name.startswith(_TRAINED)]

    def trained(name: str) -> Tensor:
        return checkpoint.tensors.read(_TRAINED + name)

    adapter = {name: trained(name) for name in names if ".lora_" in name}
    # Rounding a merged adapter to bf16 would lose most of what it learned.
    dtype = "float32" if adapter else checkpoint.state["dtype"]
    shapes = stored_shapes(source.architecture.weights())

    def weights() -> Iterator[tuple[str, Tensor]]:
        for name in shapes:
            tensor = trained(name) if name in names else source.tensors.read(name)
            module = name.removesuffix(".weight")
            if f"{module}.lora_A.weight" in adapter:
                change = adapter[f"{module}.lora_B.weight"] @ adapter[f"{module}.lora_A.weight"]
                tensor.add_(change.T if transposed else change, alpha=lora.scale)
            yield name, tensor.to(getattr(torch, dtype))

    _name_files(write_tensors(weights(), (folder / f"{number}.safetensors" for number in count())))
    config = {name: value for name, value in source.config.items() if name != "torch_dtype"} | {"dtype": dtype}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    for path in source.folder.glob("generation_config.json"):
        shutil.copyfile(path, folder / path.name)
    source.tokenizer.save_pretrained(folder)
    if adapter:
        write_adapter(folder / "adapter", adapter, lora, source.path, transposed)
    about = {"step": checkpoint.step, "algorithm": checkpoint.state["head_settings"]}
    if about["algorithm"]:
        save_file({name: trained(name) for name in names if name.startswith("heads.")}, folder / HEADS_FILE)
    (folder / EXPORT_FILE).write_text(json.dumps(about, indent=2))


def _name_files(homes: dict[str, Path]) -> None:
    """Give the weight files Hugging Face's names, and an index if there are several."""
    files = list(dict.fromkeys(homes.values()))
    if len(files) == 1:
        files[0].rename(files[0].with_name("model.safetensors"))
        return
    names = {path: f"model-{number:05}-of-{len(files):05}.safetensors" for number, path in enumerate(files, 1)}
    index = {
        "metadata": {"total_size": sum(path.stat().st_size for path in files)},
        "weight_map": {key: names[path] for key, path in homes.items()},
    }
    files[0].with_name("model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    for path, name in names.items():
        path.rename(path.with_name(name))
