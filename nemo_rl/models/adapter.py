"""LoRA adapters in PEFT's form, in and out."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from nemo_rl.errors import UserError
from nemo_rl.models.architecture import Architecture, Family
from nemo_rl.models.settings import LoraSettings, ModelSettings
from nemo_rl.models.table import SCORE, adapters, stored_shapes
from nemo_rl.models.tensors import TensorFiles
from nemo_rl.storage import file_digest

WEIGHTS_FILE = "adapter_model.safetensors"
CONFIG_FILE = "adapter_config.json"
_PREFIX = "base_model.model."
_VARIANTS = ("rank_pattern", "alpha_pattern", "layer_replication", "alora_invocation_tokens", "arrow_config")
# Any other way to start an adapter, such as PiSSA's, also changes the base model's weights when PEFT loads it.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def read_adapter(model: ModelSettings, architecture: Architecture, scored: bool = False) -> TensorFiles:
    """The adapter to start from, which is empty without `model.lora.path`. It may cover only some linears."""
    lora = model.lora
    if not (lora.path and lora.rank):
        return TensorFiles([])
    owner, folder = f"model.lora.path={lora.path}", Path(lora.path)
    try:
        config = json.loads((folder / CONFIG_FILE).read_bytes())
        rank, alpha = config["r"], config["lora_alpha"]
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"{owner} is not the folder of a PEFT LoRA adapter: {error}") from error
    if used := [name for name, value in config.items() if value and (name in _VARIANTS or name.startswith("use_"))]:
        raise UserError(f"{owner} uses {used[0]}, which is not supported")
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise UserError(
            f"{owner} has init_lora_weights={start}, so it belongs on changed base weights. Make it a plain adapter "
            "with PEFT's save_pretrained(path_initial_model_for_weight_conversion=...), or merge it first."
        )
    if rank != lora.rank or not math.isclose(alpha / rank, lora.scale):
        raise UserError(f"{owner} needs model.lora.rank={rank} model.lora.alpha={alpha}")
    files = TensorFiles(
        [folder / WEIGHTS_FILE], lambda name: name.removeprefix(_PREFIX).replace(*_trunks(architecture.family)[::-1], 1)
    )
    shapes = stored_shapes(adapters(architecture, rank, model.frozen_layers(architecture.layers), lora.targets))
    files.expect({name: shape for name, shape in shapes.items() if name in files}, owner, [SCORE] * scored)
    return files


def _trunks(family: Family) -> tuple[str, str]:
    """That of the stored tensors, and that of transformers' modules, which PEFT names."""
    return family.trunk, (*family.other_trunks, family.trunk)[0]


def adapter_digest(model: ModelSettings) -> str | None:
    try:
        return model.lora.path and file_digest(Path(model.lora.path) / WEIGHTS_FILE)
    except OSError as error:
        raise UserError(
            f"model.lora.path={model.lora.path} is not the folder of a PEFT LoRA adapter: {error}"
        ) from error


def write_adapter(folder: Path, tensors: Mapping[str, Tensor], lora: LoraSettings, base: str, family: Family) -> None:
    tensors = {name.replace(*_trunks(family), 1): tensor for name, tensor in tensors.items()}
    assert lora.rank
    folder.mkdir(exist_ok=True)
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if SCORE in tensors else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": lora.rank,
        "lora_alpha": lora.scale * lora.rank,
        "fan_in_fan_out": family.transposed,
        "target_modules": sorted({name.rpartition(".lora_")[0] for name in tensors if name != SCORE}),
    }
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2))
    save_file({_PREFIX + name: tensor for name, tensor in tensors.items()}, folder / WEIGHTS_FILE)
