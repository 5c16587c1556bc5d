"""A sequence classifier as a reward. It is given text, in its own tokenizer and template."""

import datetime
import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from nemo_rl import console, storage
from nemo_rl.batch import Batch, Episode
from nemo_rl.data.codec import Codec
from nemo_rl.data.formats import Conversation
from nemo_rl.errors import SharedError, UserError
from nemo_rl.models.families import FAMILIES
from nemo_rl.models.source import Source, hub_error
from nemo_rl.policy import SCORE_HEAD, Blueprint, Policy
from nemo_rl.rewards.arguments import Sample
from nemo_rl.rewards.function import Scores

_BATCH_TOKENS = 8192


class Host(Protocol):
    root_device: torch.device
    dtype: torch.dtype
    parallel: Any
    date: datetime.date

    def build_policy(self, blueprint: Blueprint) -> Policy: ...


class Classifier:
    """The score is the logit of a model with one label, and otherwise the probability of `label`.

    A decoder of a known family with one label is sharded like the policy. Each rank has a copy of any other.
    """

    def __init__(self, path: str, label: str | None, group: str = "reward") -> None:
        from transformers import AutoConfig

        self._path, self.name, self._key = path, path.rstrip("/").rpartition("/")[2], f"{group}.model"
        try:
            self._config = config = AutoConfig.from_pretrained(path, trust_remote_code=False)
        except (OSError, ValueError) as error:
            if Path(path).exists():
                raise UserError(f"{self._key}={path}: {str(error).splitlines()[0]}") from error
            if path.startswith(("/", ".", "~")):
                raise UserError(f"{self._key}={path}: no such folder") from error
            raise hub_error(f"{self._key}={path}", error) from error
        labels = {name: number for number, name in config.id2label.items()}
        if (len(labels) > 2 and label is None) or (len(labels) > 1 and label not in (None, *labels)):
            raise UserError(f"{self._key}={path} needs {group}.label to be one of: {', '.join(labels)}")
        self._label = labels.get(label, len(labels) - 1)
        self._positions = getattr(config, "max_position_embeddings", None) or 1 << 30
        self._source: Source | None = None
        self._sharded: Policy | None = None
        self._date: datetime.date | None = None
        if config.model_type in FAMILIES and len(labels) == 1:
            with suppress(UserError):
                self._source = Source(path, key=self._key)

    def blueprint(self, tensor: int, pipeline: int) -> Blueprint | None:
        """None if it cannot be sharded in this way."""
        source = self._source
        if source and source.classifier and source.architecture.fits(tensor) and pipeline <= source.architecture.layers:
            return Blueprint.frozen(source, heads=(SCORE_HEAD,), language=False)
        return None

    def fingerprint(self) -> str:
        """A hash of its weights' files, wherever they are kept; or on the Hub, its commit."""
        if not Path(self._path).is_dir():
            return str(self._config._commit_hash)
        files = sorted(path for path in Path(self._path).iterdir() if path.suffix in (".safetensors", ".bin"))
        return hashlib.sha256("".join(map(storage.file_digest, files)).encode()).hexdigest()

    def parameters(self) -> int:
        from transformers import AutoModelForSequenceClassification

        with torch.device("meta"):
            return AutoModelForSequenceClassification.from_config(self._config).num_parameters()

    def load(self, host: Host) -> None:
        self._date = host.date
        if (plan := self.blueprint(host.parallel.tensor, host.parallel.pipeline)) and plan.source.readable:
            self._sharded = host.build_policy(plan)
        else:
            self.load_whole(host.root_device, host.dtype)

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self._path, truncation_side="left", trust_remote_code=False)

    def load_whole(self, device: torch.device, dtype: torch.dtype) -> None:
        from transformers import AutoModelForSequenceClassification

        with console.hushed("transformers"):  # which would list the missing tensors at length
            model, report = AutoModelForSequenceClassification.from_pretrained(
                self._path, dtype=dtype, output_loading_info=True
            )
        if report["missing_keys"]:
            raise UserError(
                f"{self._key}={self._path} is not a trained classifier: it has no {min(report['missing_keys'])}"
            )
        self._model, self._device = model.to(device).eval(), device
        for name, module in model.named_modules():  # RoBERTa counts its positions from after the padding's
            if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
                self._positions = module.num_embeddings - module.padding_idx - 1

    def score(self, policy: Policy | None, samples: Sequence[Sample]) -> dict[str, Scores]:
        """Every rank calls it with the same samples, which `policy` spreads over them."""
        limit = min(self._tokenizer.model_max_length, self._positions)
        rows = self._encode(samples, limit)
        order = sorted((n for n, ids in enumerate(rows) if ids), key=lambda n: -len(rows[n]))
        scores: Scores = [None] * len(rows)
        if self._sharded and order:
            batch = Batch.of([Episode.of(rows[number], [0]) for number in order])
            shares, values = [order], [self._sharded.score([batch])["score"][:, 0].tolist()]
        else:
            workers, spread = (policy.workers, policy.map) if policy else (1, map)
            shares = [order[rank::workers] for rank in range(workers)]
            values = list(spread(self._run, [[rows[number] for number in share] for share in shares]))
        for share, found in zip(shares, values, strict=True):
            if not np.isfinite(found).all():
                raise SharedError(f"{self._key}={self._path} gave a score that is not finite")
            for number, score in zip(share, found, strict=True):
                scores[number] = score
        return {self.name: scores, f"{self.name}/truncated": [float(len(ids) == limit) for ids in rows]}

    def _encode(self, samples: Sequence[Sample], limit: int) -> list[list[int]]:
        """A reward model of ours that learned from plain strings is given what it saw then."""
        if self._source and self._source.exported.get("chat") == 0:
            dialogues = [self._codec.dialogue([_plain(sample, ""), sample.output]) for sample in samples]
            return [[token for span in spans for token in span.ids][-limit:] for spans in dialogues]
        if self._tokenizer.chat_template:
            return [self._codec.encode(self._templated(sample))[-limit:] for sample in samples]
        texts = [_plain(sample, sample.output) for sample in samples]
        return self._tokenizer(texts, truncation=True, max_length=limit)["input_ids"]

    @cached_property
    def _codec(self) -> Codec:
        if self._source:
            return Codec.of(self._source, self._date)
        tokenizer = self._tokenizer
        ends = frozenset({tokenizer.eos_token_id or 0})  # an encoder has none, and needs none
        return Codec(tokenizer, ends, len(tokenizer), f"{self._key}={self._path}", self._date)

    def _templated(self, sample: Sample) -> str:
        """The policy cannot forge a turn for it: markers that a completion spells out stay text."""
        prompt, template = sample.row.prompt or "", self._codec.template
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        conversation = template.prepared(Conversation([*chat, {"role": "assistant", "content": sample.output}], ()))
        return template.render(conversation.turns, conversation, generation_prompt=False)

    @torch.no_grad()
    def _run(self, rows: list[list[int]]) -> list[float]:
        """The scores of rows that come longest first."""
        scores: list[float] = []
        while len(scores) < len(rows):
            width = len(rows[len(scores)])
            batch = rows[len(scores) : len(scores) + max(1, _BATCH_TOKENS // width)]
            # A decoder reads its score at the last id that is not padding, so pad with one that ends no row.
            taken = {None, *(ids[-1] for ids in batch)}
            pad = next(token for token in (self._tokenizer.pad_token_id, *range(len(taken))) if token not in taken)
            self._model.config.pad_token_id = pad
            tokens = torch.tensor([ids + [pad] * (width - len(ids)) for ids in batch], device=self._device)
            mask = torch.tensor([[1] * len(ids) + [0] * (width - len(ids)) for ids in batch], device=self._device)
            logits = self._model(input_ids=tokens, attention_mask=mask).logits.float()
            scores += (logits.softmax(1) if logits.shape[1] > 1 else logits)[:, self._label].tolist()
        return scores


def _plain(sample: Sample, ending: str) -> str:
    prompt = sample.row.prompt or ""
    return prompt + ending if isinstance(prompt, str) else "\n".join([*(turn["content"] for turn in prompt), ending])
