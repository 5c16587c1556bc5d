"""Values of the offline losses that can be worked out by hand, and the reference's single pass."""

import math

import engines
import jobs
import pytest
import tiny
import torch
from cases import case

import nemo_rl
from nemo_rl.algorithms.kto import mismatched
from nemo_rl.engine import kernels
from nemo_rl.engine.kernels.cpu import CpuKernels
from nemo_rl.engine.model.divergence import TeacherOutputs, divergence
from nemo_rl.engine.model.lm_head import Vocabulary
from nemo_rl.engine.train.policy import MegatronPolicy
from nemo_rl.errors import UserError
from nemo_rl.models import budgets
from nemo_rl.models.spec import Teacher
from nemo_rl.types.episode import Episode
from nemo_rl.types.policy import Output


@pytest.mark.parametrize("name", ["dpo", "reward"])
def test_before_the_first_update_the_loss_is_ln_2(name, models, tmp_path):
    jobs.fit(case(name, models), tmp_path)
    first = next(row for row in jobs.metrics(tmp_path) if row["step"])
    assert (first["train/loss"], first["train/accuracy"]) == pytest.approx((math.log(2), 0.5), abs=1e-6)


def test_the_reference_sees_each_row_once_over_epochs_and_a_resume(models, tmp_path, monkeypatch):
    seen, score = [], MegatronPolicy.score

    def counted(self, parts, reference=False):
        seen.extend(episode.row for part in parts for episode in part.episodes if reference)
        return score(self, parts, reference)

    monkeypatch.setattr(MegatronPolicy, "score", counted)
    for preempt in (1, 3, None):
        jobs.fit(case("dpo", models, preempt=preempt, data={"shuffle": True}, trainer={"max_steps": 6}), tmp_path)
    assert sorted(seen) == sorted([*range(12)] * 2)


def test_kto_mismatches_over_the_whole_step_and_never_a_row_with_itself():
    def crossed(rows, context=99):
        episodes = [Episode.of([10 + row] * 2, [20 + n] * 2, row=row) for n, row in enumerate(rows)]
        return [episode.tokens[[0, -1]].tolist() + [episode.num_trained] for episode in mismatched(episodes, context)]  # noqa: RUF005

    assert crossed([0, 1, 2]) == [[10, 22, 2], [11, 20, 2], [12, 21, 2]]
    assert crossed([0, 0, 1, 1], context=3) == [[10, 22, 1], [10, 23, 1], [11, 20, 1], [11, 21, 1]]
    assert crossed([0]) == crossed([0, 0]) == []


def test_ktos_baseline_is_in_play_and_the_same_with_one_row_a_micro_batch(models, tmp_path):
    rows = [{"prompt": prompt, "completion": "zz", "label": True} for prompt in "abc"]
    for tokens in (1, 999):
        jobs.fit(case("kto", models, train=rows, batch={"max_tokens": tokens}), tmp_path / str(tokens))
    assert jobs.metrics(tmp_path / "1")[-1]["train/kl"] > 0.5
    assert jobs.results(tmp_path / "1") == [pytest.approx(row, abs=1e-5) for row in jobs.results(tmp_path / "999")]


def test_orpo_stays_finite_where_an_answer_is_certain(models):
    orpo = nemo_rl.ORPO(models["gpt2"])
    episodes = [Episode.of([1, 2, 3], [4, 5], reward=1), Episode.of([1, 2, 3], [6], reward=0, rejected=True)]
    batch = orpo.prepare(orpo.experience(episodes))
    for values, nll in (([[0.0, 0], [-1, 0]], 0), ([[-1.0, -3], [0, 0]], 2)):
        logprobs = torch.tensor(values, requires_grad=True)
        loss, metrics = orpo.loss(batch, Output(logprobs=logprobs))
        assert loss.isfinite() and torch.autograd.grad(loss, logprobs)[0].isfinite().all()
        assert metrics["nll"] == nll


@pytest.mark.parametrize(("beta", "want"), [(0, 0.3681), (0.1, 0.0336), (1, 0.5108)])
def test_the_divergence_of_two_tokens_padded_to_eight(beta, want, models):
    words = Vocabulary(2, engines.build(models["gpt2"]).stage.vocabulary.ranks)
    teacher = torch.tensor([0.9, 0.1, *[1.0] * 6]).log()[:, None]
    teacher_outputs = TeacherOutputs(Teacher(None, beta), torch.ones(1, 1), teacher)
    assert divergence(torch.ones(1, 1), torch.zeros(8, 1), teacher_outputs, words).item() == pytest.approx(
        want, abs=5e-5
    )


@pytest.mark.parametrize("kept_bytes", [0, 1 << 30])
@pytest.mark.parametrize("tile", [1, 7, 1024])
def test_the_divergence_in_chunks_kept_or_recomputed_has_the_dense_gradient(tile, kept_bytes, models, monkeypatch):
    monkeypatch.setattr(CpuKernels, "logit_tile", (512, tile))
    monkeypatch.setattr(budgets, "CHUNK_BYTES", 4000)
    monkeypatch.setattr(kernels.on(torch.device("cpu")), "kept_logit_bytes", kept_bytes)
    words = engines.build(models["gpt2"]).stage.vocabulary
    torch.manual_seed(0)
    x, weight = torch.randn(23, 6, requires_grad=True), torch.randn(words.shard_size, 6, requires_grad=True)
    teacher_outputs, scales = (
        TeacherOutputs(Teacher(None, 1.0, 2.0), torch.randn(23, 4), torch.randn(words.shard_size, 4)),
        torch.randn(23),
    )
    student, teacher = (
        torch.distributions.Categorical(logits=(a @ b.T)[:, : words.size] / 2)
        for a, b in ((x, weight), (teacher_outputs.states, teacher_outputs.weight))
    )
    want = torch.autograd.grad(torch.distributions.kl_divergence(student, teacher) @ scales, [x, weight])
    weight.main_grad = torch.zeros_like(weight)
    (divergence(x, weight, teacher_outputs, words) @ scales).backward()
    torch.testing.assert_close((x.grad, weight.main_grad), want)


def test_gkd_trains_on_both_kinds_of_completion_or_on_prompts_alone(models, tmp_path):
    jobs.fit(case("gkd", models), tmp_path / "both")
    assert {row["train/student_replies"] for row in jobs.metrics(tmp_path / "both")[1:]} == {0, 1}
    jobs.fit(case("gkd", models, train=tiny.prompts(), algorithm={"student_share": 1}), tmp_path / "own")
    assert all(row["rollout/length"] > 0 for row in jobs.metrics(tmp_path / "own")[1:])


def test_a_teacher_with_other_tokens_is_refused(models, tmp_path):
    path = tiny.save_model(tmp_path, "gpt2")
    tiny.tokenizer(tiny.TOKENS[::-1]).save_pretrained(path)
    with pytest.raises(UserError, match="same tokenizer"):
        nemo_rl.GKD(models["gpt2"], teacher=path)
    with pytest.raises(UserError, match="a logit for each of the student's tokens"):
        nemo_rl.GKD(models["teacher"], teacher=models["gpt2"])
