"""Sums and differences for a chat model, checked against the answer."""

import random
import re
from typing import Any

from nemo_rl.data.drafts import Answers
from nemo_rl.errors import UserError
from nemo_rl.tasks import Task

_HELD_OUT = 128


def accuracy(outputs: list[str], answer: list[Any]) -> list[float]:
    """1 if the last number in the output is the answer."""
    numbers = [re.findall(r"-?\d+(?:\.\d+)?", output.replace(",", "")) for output in outputs]
    return [
        float(bool(found) and float(found[-1]) == float(right)) for found, right in zip(numbers, answer, strict=True)
    ]


def _questions() -> list[dict[str, Any]]:
    sums = [(f"{a} plus {b}", a + b) for a in range(2, 50) for b in range(2, a + 1)]
    differences = [(f"{a} minus {b}", a - b) for a in range(2, 50) for b in range(2, a + 1)]
    questions = sums + differences
    random.Random(0).shuffle(questions)
    return [
        {"prompt": [{"role": "user", "content": f"What is {text}?"}], "answer": answer} for text, answer in questions
    ]


class Arithmetic(Task):
    def sample(self, answers: Answers | None) -> list[Any]:
        if answers:
            raise UserError("task=arithmetic has only prompts: use an online algorithm, or set data.train")
        return _questions()[_HELD_OUT:]

    def eval(self) -> list[Any]:
        return _questions()[:_HELD_OUT]


TASK = Arithmetic()
