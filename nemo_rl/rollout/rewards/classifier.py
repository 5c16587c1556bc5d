"""A sequence classifier as a reward. It is given text, in its own tokenizer and template."""

import datetime
import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nemo_rl import console, storage
from nemo_rl.data.encoder import ChatEncoder
from nemo_rl.data.formats import Conversation
from nemo_rl.errors import SharedError, UserError
from nemo_rl.models.families import FAMILIES
from nemo_rl.models.hub import hub_error
from nemo_rl.models.layout import Layout
from nemo_rl.models.pretrained import PretrainedModel
from nemo_rl.models.spec import SCORE_HEAD, ModelSpec
from nemo_rl.rollout.rewards.arguments import Sample
from nemo_rl.rollout.rewards.function import Scores
from nemo_rl.types.batch import Batch
from nemo_rl.types.context import RunContext
from nemo_rl.types.episode import Episode
from nemo_rl.types.policy import Policy
from nemo_rl.types.ranks import Ranks, owned_ranges

_BATCH_TOKENS = 8192
type _Scored = tuple[float | None, int]  # a score, or None for a text with no tokens, and the number of tokens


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
        self._pretrained: PretrainedModel | None = None
        self._sharded: Policy | None = None
        self._date: datetime.date | None = None
        if config.model_type in FAMILIES and len(labels) == 1:
            with suppress(UserError):
                self._pretrained = PretrainedModel(path, key=self._key)

    def model_spec(self, layout: Layout) -> ModelSpec | None:
        """None if it cannot be sharded in this way."""
        if self._pretrained and self._pretrained.classifier:
            with suppress(UserError):
                self._pretrained.architecture.check_layout(layout)
                return ModelSpec.frozen(self._pretrained, heads=(SCORE_HEAD,), language=False)
        return None

    def fingerprint(self, spread: storage.Spread | None = None) -> str:
        """A hash of its weights' files, wherever they are kept; or on the Hub, its commit."""
        if not Path(self._path).is_dir():
            return str(self._config._commit_hash)
        files = sorted(path for path in Path(self._path).iterdir() if path.suffix in (".safetensors", ".bin"))
        return hashlib.sha256("".join(storage.file_digests(files, spread)).encode()).hexdigest()

    def parameters(self) -> int:
        from transformers import AutoModelForSequenceClassification

        with torch.device("meta"):
            return AutoModelForSequenceClassification.from_config(self._config).num_parameters()

    def load(self, run: RunContext) -> None:
        self._date = run.date
        if (spec := self.model_spec(run.layout)) and spec.pretrained.readable:
            self._sharded = run.build_policy(spec)
        else:
            self.load_whole(run.device, run.dtype)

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

    @cached_property
    def _limit(self) -> int:
        return min(self._tokenizer.model_max_length, self._positions)

    def score(self, ranks: Ranks, samples: Sequence[Sample], group_size: int = 1) -> dict[str, Scores]:
        """Every rank calls it with the same samples, and tokenizes only those that it owns."""
        ranges = owned_ranges(len(samples), ranks.size, group_size)
        if self._sharded:
            results = self._score_sharded(self._sharded, ranks, samples, ranges)
        else:
            by_owner = ranks.map(lambda owned: self.score_here(samples[owned.start : owned.stop]), ranges)
            results = [result for own in by_owner for result in own]
        if not np.isfinite([score for score, _ in results if score is not None]).all():
            raise SharedError(f"{self._key}={self._path} gave a score that is not finite")
        truncated: Scores = [float(length == self._limit) for _, length in results]
        return {self.name: [score for score, _ in results], f"{self.name}/truncated": truncated}

    def score_here(self, samples: Sequence[Sample]) -> list[_Scored]:
        """With this rank's whole copy of the model."""
        rows = self._encode(samples, self._limit)
        order = sorted((n for n, ids in enumerate(rows) if ids), key=lambda n: -len(rows[n]))
        scores = dict(zip(order, self._run([rows[number] for number in order]), strict=True))
        return [(scores.get(number), len(ids)) for number, ids in enumerate(rows)]

    def _score_sharded(
        self, model: Policy, ranks: Ranks, samples: Sequence[Sample], ranges: list[range]
    ) -> list[_Scored]:
        own: dict[int, np.ndarray] = {}

        def tokenize(owned: range) -> None:
            encoded = self._encode(samples[owned.start : owned.stop], self._limit)
            own.update((number, np.array(ids, np.int32)) for number, ids in zip(owned, encoded, strict=True))

        ranks.map(tokenize, ranges)
        rows = ranks.share_arrays(own)
        episodes = {n: Episode.of(rows[n], [0]) for n in range(len(samples)) if len(rows[n])}
        values = model.score([Batch.of(list(episodes.values()))])["score"][:, 0].tolist() if episodes else []
        scores = dict(zip(episodes, values, strict=True))
        return [(scores.get(number), len(rows[number])) for number in range(len(samples))]

    def _encode(self, samples: Sequence[Sample], limit: int) -> list[list[int]]:
        """A reward model of ours that learned from plain strings is given what it saw then."""
        if self._pretrained and self._pretrained.exported.get("chat") == 0:
            dialogues = [self._encoder.dialogue([_plain(sample, ""), sample.output]) for sample in samples]
            return [[token for span in spans for token in span.ids][-limit:] for spans in dialogues]
        if self._tokenizer.chat_template:
            return [self._encoder.encode(self._templated(sample))[-limit:] for sample in samples]
        texts = [_plain(sample, sample.output) for sample in samples]
        return self._tokenizer(texts, truncation=True, max_length=limit)["input_ids"]

    @cached_property
    def _encoder(self) -> ChatEncoder:
        if self._pretrained:
            return ChatEncoder.of(self._pretrained, self._date)
        tokenizer = self._tokenizer
        ends = frozenset({tokenizer.eos_token_id or 0})  # an encoder has none, and needs none
        return ChatEncoder(tokenizer, ends, len(tokenizer), f"{self._key}={self._path}", self._date)

    def _templated(self, sample: Sample) -> str:
        """The policy cannot forge a turn for it: markers that a completion spells out stay text."""
        prompt, template = sample.row.prompt or "", self._encoder.template
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        # Many templates refuse tool turns, so of an episode that has any, it reads only the last turn.
        takes_all = not any("tool_calls" in turn or turn["role"] == "tool" for turn in sample.chat)
        last = [{"role": "assistant", "content": sample.output}]
        conversation = template.prepared(Conversation([*chat, *(sample.chat if takes_all else last)], ()))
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
