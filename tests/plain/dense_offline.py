"""The algorithms that learn from answers, written plainly from their papers. Imports nothing of ours."""

import copy

import numpy as np
import tiny
import torch
from dense import Model, encode, outcome
from torch.nn.functional import kl_div, softplus
from transformers import AutoModelForCausalLM


def logits(lm, prompt, completion):
    return lm(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]


def logprobs(model, prompt, completion):
    return logits(model.lm, prompt, completion).log_softmax(1)[range(len(completion)), completion]


def said(row, column):
    return encode(row["prompt"]), [*encode(row[column]), tiny.EOS]


def smoothed(lead, s):
    wrong = s.get("label_smoothing", 0)
    return ((1 - wrong) * softplus(-lead) + wrong * softplus(lead)).mean()


class Offline:
    """Each method is the loss of the algorithm of its name, on the rows of one step."""

    def __init__(self, case):
        self.case, self.s, self.scoring = case, case.get("algorithm", {}), case["name"] == "reward"
        heads = {"score.weight": torch.zeros(1, 32)} if self.scoring else {}
        self.policy = Model(case["model"], heads, case["optim"], language=not self.scoring)
        self.reference = copy.deepcopy(self.policy)

    def __call__(self):
        case, size, steps = self.case, self.case["batch"]["size"], []
        for self.step in (1, 2, 3):
            first = (self.step - 1) * size % len(case["train"])
            loss = getattr(self, case["name"])(case["train"][first : first + size])
            steps.append({"train/loss": loss.item(), "train/grad_norm": self.policy.update(loss, self.step)})
        prompts = [] if self.scoring else list(map(encode, case["eval"]))
        return outcome({"policy": self.policy}, steps, self.policy.sample(prompts, (0, 1), case["generation"]))

    def both(self, rows, measure):
        return (torch.stack([measure(*said(row, side)) for row in rows]) for side in ("chosen", "rejected"))

    def shift(self, prompt, completion):
        return logprobs(self.policy, prompt, completion) - logprobs(self.reference, prompt, completion).detach()

    def sft(self, rows, column="completion"):
        return -torch.cat([logprobs(self.policy, *said(row, column)) for row in rows]).mean()

    def reward(self, rows):
        def score(prompt, completion):
            return self.policy.run(prompt + completion, hidden=True)[-1] @ self.policy.heads["score.weight"][0]

        chosen, rejected = self.both(rows, score)
        return smoothed(chosen - rejected, self.s) + self.s["center_weight"] * (chosen + rejected).square().mean()

    def dpo(self, rows):
        chosen, rejected = self.both(rows, lambda *answer: self.shift(*answer).sum())
        return smoothed(self.s["beta"] * (chosen - rejected), self.s)

    def ipo(self, rows):
        chosen, rejected = self.both(rows, lambda *answer: self.shift(*answer).mean())
        return (chosen - rejected - 0.5 / self.s["beta"]).square().mean()

    def cpo(self, rows, over=torch.sum):
        chosen, rejected = self.both(rows, lambda *answer: over(logprobs(self.policy, *answer)))
        lead = self.s["beta"] * (chosen - rejected) - self.s.get("margin", 0)
        return smoothed(lead, self.s) + self.s["nll_weight"] * self.sft(rows, "chosen")

    def simpo(self, rows):
        return self.cpo(rows, torch.mean)

    def orpo(self, rows):
        chosen, rejected = self.both(rows, lambda *answer: logprobs(self.policy, *answer).mean().exp().logit())
        return self.sft(rows, "chosen") + self.s["beta"] * smoothed(chosen - rejected, {})

    def kto(self, rows):
        s, answers = self.s, [said(row, "completion") for row in rows]
        crossed = [self.shift(prompt, answers[n - 1][1]).sum().item() for n, (prompt, _) in enumerate(answers)]
        baseline, values = max(0, np.mean(crossed)), []
        for row, answer in zip(rows, answers, strict=True):
            gain = s["beta"] * (self.shift(*answer).sum() - baseline)
            good, bad = s["desirable_weight"] * (1 - gain.sigmoid()), s["undesirable_weight"] * (1 - (-gain).sigmoid())
            values.append(good if row["label"] else bad)
        return torch.stack(values).mean()

    def gkd(self, rows):
        s, answers = self.s, [said(row, "completion") for row in rows]
        if np.random.default_rng([0, 4, self.step]).random() < s["student_share"]:
            prompts = [prompt for prompt, _ in answers]
            answers = list(
                zip(prompts, self.policy.sample(prompts, (0, 0, self.step), self.case["generation"]), strict=True)
            )
        teacher = AutoModelForCausalLM.from_pretrained(s["teacher"]).requires_grad_(False).eval()
        student, teacher = (
            (torch.cat([logits(lm, *x) for x in answers])[:, : len(tiny.TOKENS)] / s["temperature"]).log_softmax(1)
            for lm in (self.policy.lm, teacher)
        )

        def kl(p, q):
            return kl_div(q, p, log_target=True, reduction="batchmean")

        if s["beta"] in (0, 1):
            return kl(student, teacher) if s["beta"] else kl(teacher, student)
        mixture = (s["beta"] * teacher.exp() + (1 - s["beta"]) * student.exp()).log()
        return s["beta"] * kl(teacher, mixture) + (1 - s["beta"]) * kl(student, mixture)
