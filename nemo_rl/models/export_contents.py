"""The files of an export, made from a checkpoint and its base model one tensor at a time."""

import copy
import itertools
import json
import math
import shutil
from collections.abc import Callable
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import PositiveFloat
from safetensors.torch import save_file
from torch import Tensor

from nemo_rl import storage
from nemo_rl.errors import UserError
from nemo_rl.models import budgets
from nemo_rl.models.adapter import write_adapter
from nemo_rl.models.checkpoint import MODEL_FOLDER, WEIGHTS, Checkpoint
from nemo_rl.models.kl_curve import KLCurve
from nemo_rl.models.pretrained import EXPORT_FILE, HEADS_FILE, UNSTEERED, PretrainedModel
from nemo_rl.models.published import Published, published
from nemo_rl.models.rounding import change_kept
from nemo_rl.models.table import SCORE, stored_shapes, weights
from nemo_rl.models.tensors import write_tensors
from nemo_rl.settings import Settings

_ENOUGH_KEPT = 0.9  # of a run's change to the weights, after rounding to bf16


class SteeringSettings(Settings):
    """In the place of an ILQL run's own."""

    beta: float | Literal["auto"] = "auto"
    kl_budget: PositiveFloat | None = None


class ExportOptions(Settings):
    merged: bool = True  # without it, the folder is a LoRA adapter alone
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    algorithm: SteeringSettings | None = None


class ExportContents:
    """Every rank makes one. `remark` says why the dtype is not the run's own, if that needs saying."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        find_base: Callable[[], PretrainedModel],
        options: ExportOptions,
        spread: storage.Spread,
    ) -> None:
        self._checkpoint, self._find_base, self.remark = checkpoint, find_base, ""
        self._spread, self._merges = spread, options.merged
        described = checkpoint.folder / MODEL_FOLDER
        # It gives the config and the tokenizer.
        self._pretrained = PretrainedModel(str(described)) if described.exists() else self._base
        self._family = self._pretrained.architecture.family
        self._names = {name.removeprefix(WEIGHTS) for name in checkpoint.tensors.shapes if name.startswith(WEIGHTS)}
        self._classifier = SCORE in self._names
        self.adapter = {name for name in self._names if ".lora_" in name}
        self._tensors = list(published(self._pretrained.architecture, language=not self._classifier))
        needed = stored_shapes(weights(self._pretrained.architecture, language=not self._classifier))
        if self._pretrained.carried or needed.keys() - self._names:
            _ = self._base  # which all ranks check together
        self._dtype = self._dtype_that_keeps_the_change() if options.dtype == "auto" else options.dtype
        steering = options.algorithm.model_dump() if options.algorithm else {}
        self._head_settings = settings = checkpoint.head_settings | steering
        self._foldable, self._steering = settings.get("q_head") == "tied", dict[str, Any]()
        if "q_head" in settings:
            curve = checkpoint.state["algorithm"].get("kl_curve", {})
            self._steering = {"auto": settings["beta"] == "auto", "kl_curve": curve}
            settings["beta"] = KLCurve(**curve).strength(settings["beta"], settings.get("kl_budget"))

    @cached_property
    def _heads(self) -> dict[str, Tensor]:
        return {name: self._read(name) for name in sorted(self._names) if name.startswith("heads.")}

    @cached_property
    def _base(self) -> PretrainedModel:
        base = self._find_base()
        self._checkpoint.check_base(base, self._spread)
        return base

    def _dtype_that_keeps_the_change(self) -> str:
        """The run's own, unless rounding the master weights to it would lose what the run learned."""
        if self.adapter or self._checkpoint.state["dtype"] == "float32":
            return "float32"  # rounding a merged adapter loses most of it
        try:
            (kept,) = self._spread(lambda base: change_kept(self._checkpoint, base.tensors), [self._base])
        except UserError:
            self.remark = ", in fp32. Without the base model, there is no telling what bf16 would keep of the change."
            return "float32"
        if kept >= _ENOUGH_KEPT:
            return "bfloat16"
        self.remark = f", in fp32, since bf16 would keep only {kept:.0%} of the change. Serve it in fp32 too."
        return "float32"

    def _read(self, name: str) -> Tensor:
        return self._checkpoint.tensors.read(WEIGHTS + name) if name in self._names else self._base.tensors.read(name)

    def write_description(self, folder: Path) -> None:
        """All but the model's weights."""
        state, tokenizer, merged = self._checkpoint.state, self._tokenizer(), self._merges
        for path in self._pretrained.processor_files:
            shutil.copyfile(path, folder / path.name)
        tokenizer.save_pretrained(folder)
        if self.adapter:
            tensors = {name: self._read(name) for name in [*sorted(self.adapter), *[SCORE] * self._classifier]}
            home = folder / "adapter" if merged else folder
            write_adapter(home, tensors, self._checkpoint.model.lora, self._base.path, self._family)
        if self._head_settings:
            untied = self._foldable and not self._pretrained.architecture.tied
            unsteered = {UNSTEERED: self._output_layer().to(getattr(torch, self._dtype))} if untied else {}
            save_file(self._heads | unsteered, folder / HEADS_FILE)
        if merged:
            _write_json(folder / "config.json", self._config(tokenizer))
        if merged and not self._classifier:
            _write_json(folder / "generation_config.json", self._generation_config())
        about = {"step": self._checkpoint.step, "algorithm": self._head_settings}
        if self._steering:
            shutil.copyfile(Path(__file__).with_name("steering.py"), folder / "steering.py")
            folding = {"folded": merged and self._foldable, "tied_embeddings": self._pretrained.architecture.tied}
            about["steering"] = self._steering | folding
        about |= {"trained_with": state["run"]["identity"]["algorithm"], "chat": state["algorithm"].get("chat")}
        _write_json(folder / EXPORT_FILE, about)

    def divided(self, writers: int) -> list[list[Published]]:
        """The tensors that each writer makes. A small model has one writer, and so one file."""
        output = f"{self._family.output}.weight"
        tensors = [x for x in self._tensors if not (self._foldable and x.name == output)]
        if self._foldable:
            a = self._pretrained.architecture
            tensors.insert(0, Published(output, a.vocabulary * a.hidden, lambda _: self._steered_output(), False))
        tensors += [Published(SCORE, 0, lambda read: read(SCORE), False)] * self._classifier
        for name in self._pretrained.carried:
            tensors.append(Published(name, math.prod(self._base.tensors.shapes[name]), self._untouched(name), True))
        total = sum(tensor.elements for tensor in tensors)
        count = min(writers, -(-total * getattr(torch, self._dtype).itemsize // budgets.FILE_BYTES))
        parts: list[list[Published]] = [[] for _ in range(count)]
        for tensor, before in zip(tensors, accumulate((x.elements for x in tensors), initial=0), strict=False):
            parts[min(count - 1, before * count // total)].append(tensor)
        return parts

    def write_weights(self, part: list[Published], folder: Path, writer: int) -> dict[str, str]:
        """Gives the file of each tensor."""
        dtype = getattr(torch, self._dtype)
        tensors = ((x.name, x.make(self._merged) if x.constant else x.make(self._merged).to(dtype)) for x in part)
        homes = write_tensors(tensors, (folder / f"{writer}_{number}.safetensors" for number in itertools.count()))
        for path in set(homes.values()):
            storage.sync(path)
        return {name: path.name for name, path in homes.items()}

    def _merged(self, name: str) -> Tensor:
        tensor, module = self._read(name), name.removesuffix(".weight")
        if f"{module}.lora_A.weight" in self.adapter:
            change = self._read(f"{module}.lora_B.weight") @ self._read(f"{module}.lora_A.weight")
            tensor.add_(change.T if self._family.transposed else change, alpha=self._checkpoint.model.lora.scale)
        return tensor

    def _untouched(self, name: str) -> Callable[[object], Tensor]:
        return lambda _: self._base.tensors.raw(name)(...)

    def _steered_output(self) -> Tensor:
        from nemo_rl.models.steering import steered_output  # which loads much of transformers

        return steered_output(self._output_layer(), self._heads, self._head_settings["beta"])

    def _output_layer(self) -> Tensor:
        (name,) = weights(self._pretrained.architecture)["output_layer.weight"].shapes()
        return self._read(name)

    def _tokenizer(self) -> Any:
        """A classifier is read at the last id that is not padding, so its padding must not be an end of text."""
        tokenizer = copy.deepcopy(self._pretrained.tokenizer)
        if self._classifier:
            ids = (tokenizer.pad_token_id, tokenizer.unk_token_id, tokenizer.bos_token_id, *range(len(tokenizer))[::-1])
            embedded = range(self._pretrained.architecture.vocabulary)
            tokenizer.pad_token_id = next(
                x for x in ids if x not in {None, *self._pretrained.eos_ids} and x in embedded
            )
        return tokenizer

    def _config(self, tokenizer: Any) -> dict[str, Any]:
        config = {
            name: value
            for name, value in self._pretrained.config.items()
            if name not in ("torch_dtype", "quantization_config")
        }
        kind = "ForSequenceClassification" if self._classifier else self._family.language
        if self._classifier:
            config.pop("_num_labels", None)
            config |= {"id2label": {0: "reward"}, "label2id": {"reward": 0}, "pad_token_id": tokenizer.pad_token_id}
        changes: dict[str, Any] = {"tie_word_embeddings": False} if self._foldable else {}
        if self._family.multimodal:
            text = {name: value for name, value in config.get("text_config", {}).items() if name != "torch_dtype"}
            padding = {"pad_token_id": tokenizer.pad_token_id} if self._classifier else {}
            config["text_config"] = text | changes | padding | {"dtype": self._dtype}
        config |= changes
        return config | {"architectures": [self._family.class_prefix + kind], "dtype": self._dtype}

    def _generation_config(self) -> dict[str, Any]:
        """The base model's, stopping at every id and string that ended a completion in training."""
        config = {"bos_token_id": self._pretrained.config.get("bos_token_id")} | self._pretrained.generation_config
        stops = self._checkpoint.state["run"]["identity"].get("generation.stop")
        return config | {"eos_token_id": self._eos_token_id} | ({"stop_strings": stops} if stops else {})

    @property
    def _eos_token_id(self) -> int | list[int]:
        state = self._checkpoint.state
        taught = [*state["algorithm"].get("stop_ids", ()), *state["run"]["identity"].get("generation.eos_ids", ())]
        ends = sorted(self._pretrained.eos_ids.union(taught))
        return ends if len(ends) > 1 else ends[0]


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2))
