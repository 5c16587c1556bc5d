"""The values that a model starts with. They do not depend on the layout."""

import zlib

import numpy as np
import torch

from nemo_rl.models.adapter import read_adapter
from nemo_rl.models.architecture import SCORE, stored_shapes
from nemo_rl.models.weight import Box
from nemo_rl.parameters import check_stored_heads, followed, head_weights
from nemo_rl.policy import Blueprint


class Start:
    """Fills a box from the base model, its stored heads or adapter, or else with new values."""

    def __init__(self, blueprint: Blueprint, seed: int) -> None:
        check_stored_heads(blueprint)
        source, a = blueprint.source, blueprint.source.architecture
        heads = stored_shapes(head_weights(blueprint.heads, a.hidden, a.vocabulary))
        self._files = [read_adapter(blueprint.model, a, SCORE in heads), source.tensors, source.heads]
        self._shapes = heads | stored_shapes(a.adapters(blueprint.model.lora.rank or 0, 0))
        self._seed = seed

    def __call__(self, box: Box) -> None:
        for files in self._files:
            if box.name in files:
                return files.fill(box)
        if not box.name.endswith((".hidden.weight", ".lora_A.weight")):
            box.view.zero_()  # so that a new adapter or head changes nothing until it is trained
            return None
        shape = self._shapes[box.name]
        random = np.random.default_rng([self._seed, zlib.crc32(followed(box.name).encode())])
        whole = (2 * random.random(shape, np.float32) - 1) / shape[1] ** 0.5
        box.view.copy_(torch.from_numpy(whole)[box.region])
        return None
