"""The values that a model starts with. They do not depend on the layout."""

import zlib

import numpy as np
import torch

from nemo_rl.models.adapter import read_adapter
from nemo_rl.models.parameters import check_stored_heads, followed, head_weights
from nemo_rl.models.spec import ModelSpec
from nemo_rl.models.table import SCORE, adapters, stored_shapes
from nemo_rl.models.weight import TensorSlice


class WeightInit:
    """Fills a slice of a weight from the base model, its stored heads or adapter, or else with new values."""

    def __init__(self, model_spec: ModelSpec, seed: int) -> None:
        check_stored_heads(model_spec)
        pretrained, a = model_spec.pretrained, model_spec.pretrained.architecture
        heads = stored_shapes(head_weights(model_spec.heads, a.hidden, a.vocabulary))
        self._files = [read_adapter(model_spec.model, a, SCORE in heads), pretrained.tensors, pretrained.heads]
        self._shapes = heads | stored_shapes(adapters(a, model_spec.model.lora.rank or 0, 0))
        self._seed = seed

    def fill(self, piece: TensorSlice) -> None:
        for files in self._files:
            if piece.name in files:
                return files.fill(piece)
        if not piece.name.endswith((".hidden.weight", ".lora_A.weight")):
            piece.view.zero_()  # so that a new adapter or head changes nothing until it is trained
            return None
        shape = self._shapes[piece.name]
        random = np.random.default_rng([self._seed, zlib.crc32(followed(piece.name).encode())])
        whole = (2 * random.random(shape, np.float32) - 1) / shape[1] ** 0.5
        piece.view.copy_(torch.from_numpy(whole)[piece.region])
        return None
