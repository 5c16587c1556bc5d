"""A Hugging Face sequence classifier as a reward. It is given text, in its own tokenizer and template."""

from collections.abc import Sequence
from typing import Any

import torch

from nemo_rl.errors import UserError
from nemo_rl.rewards.function import Sample, Scores

_BATCH_TOKENS = 8192


class Classifier:
    """The score is the logit of a model with one label, and otherwise the probability of `label`."""

    def __init__(self, path: str, label: str | None) -> None:
        from transformers import AutoConfig

        self._path, self.name = path, path.rstrip("/").rpartition("/")[2]
        try:
            config = AutoConfig.from_pretrained(path, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(f"reward.model={path}: {str(error).splitlines()[0]}") from error
        labels = {name: number for number, name in config.id2label.items()}
        if (len(labels) > 2 and label is None) or (len(labels) > 1 and label not in (None, *labels)):
            raise UserError(f"reward.model={path} needs reward.label to be one of: {', '.join(labels)}")
        self._label = labels.get(label, len(labels) - 1)
        self._positions = getattr(config, "max_position_embeddings", None) or 1 << 30

    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        self._tokenizer = AutoTokenizer.from_pretrained(self._path, truncation_side="left")
        model, report = AutoModelForSequenceClassification.from_pretrained(
            self._path, dtype=dtype, output_loading_info=True
        )
        if report["missing_keys"]:
            raise UserError(
                f"reward.model={self._path} is not a trained classifier: it has no {min(report['missing_keys'])}"
            )
        self._model, self._device = model.to(device).eval(), device

    def score(self, samples: Sequence[Sample], _: Any) -> dict[str, Scores]:
        limit = min(self._tokenizer.model_max_length, self._positions)
        texts = [self._text(sample) for sample in samples]
        plain = not self._tokenizer.chat_template
        encoded = self._tokenizer(texts, add_special_tokens=plain, truncation=True, max_length=limit)
        rows = encoded["input_ids"]
        waiting = sorted((n for n, ids in enumerate(rows) if ids), key=lambda n: -len(rows[n]))
        scores: Scores = [None] * len(rows)
        while waiting:
            size = max(1, _BATCH_TOKENS // len(rows[waiting[0]]))
            batch, waiting = waiting[:size], waiting[size:]
            for number, score in zip(batch, self._run([rows[number] for number in batch]), strict=True):
                scores[number] = score
        return {self.name: scores, f"{self.name}/truncated": [float(len(ids) == limit) for ids in rows]}

    def _text(self, sample: Sample) -> str:
        prompt = sample.row.prompt or ""
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        chat = [*chat, {"role": "assistant", "content": sample.output}]
        if self._tokenizer.chat_template:
            return self._tokenizer.apply_chat_template(chat, tokenize=False)
        return ("" if isinstance(prompt, str) else "\n").join(message["content"] for message in chat)

    @torch.no_grad()
    def _run(self, rows: list[list[int]]) -> list[float]:
        # A decoder reads its score at the last id that is not padding, so pad with one that ends no row.
        ends = {ids[-1] for ids in rows}
        pad = next(id for id in (self._tokenizer.pad_token_id, *range(len(rows) + 1)) if id not in {None, *ends})
        self._model.config.pad_token_id = pad
        width = len(rows[0])
        tokens = torch.tensor([ids + [pad] * (width - len(ids)) for ids in rows], device=self._device)
        mask = torch.tensor([[1] * len(ids) + [0] * (width - len(ids)) for ids in rows], device=self._device)
        logits = self._model(input_ids=tokens, attention_mask=mask).logits.float()
        if not logits.isfinite().all():
            raise UserError(f"reward.model={self._path} gave a score that is not finite")
        return (logits.softmax(1) if logits.shape[1] > 1 else logits)[:, self._label].tolist()
