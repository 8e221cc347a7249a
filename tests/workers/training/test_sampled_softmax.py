"""A step computes logits for only a sample of the draft vocabulary, and must still learn the same."""

import pytest
import torch
import torch.nn.functional as F

from erne_workers.training import teachers
from erne_workers.training.batches import Batch, Example
from erne_workers.training.sampled_softmax import sample_vocabulary
from erne_workers.training.teachers import TargetTeacher

VOCABULARY = 1000
HIDDEN = 16
TOKENS = 20


def zipf_counts():
    return 100 / torch.arange(1, VOCABULARY + 1) ** 2


def test_a_sample_has_every_likely_token_and_weighs_them_once():
    for seed in range(20):
        rows, weights = sample_vocabulary(zipf_counts(), 200, seed)
        assert len(rows.unique()) == 200
        assert rows[:10].tolist() == list(range(10))
        assert weights[:10].tolist() == [1] * 10


def test_on_average_each_token_weighs_one():
    """Also those to which the target gives nothing, since the head may not."""
    counts = zipf_counts()
    counts[-100:] = 0
    draws = 2000
    totals = torch.zeros(VOCABULARY)
    for seed in range(draws):
        rows, weights = sample_vocabulary(counts, 200, seed)
        totals[rows] += weights
    means = totals / draws
    torch.testing.assert_close(means, torch.ones(VOCABULARY), atol=0.3, rtol=0)
    torch.testing.assert_close(means.view(-1, 100).mean(1), torch.ones(10), atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("sampled_tokens", "draws", "tolerance"), [(VOCABULARY, 1, 1e-5), (VOCABULARY // 4, 200, 0.03)]
)
def test_the_loss_and_its_gradient_are_torchs_over_the_whole_vocabulary(
    monkeypatch, sampled_tokens, draws, tolerance
):
    monkeypatch.setattr(teachers, "_FEWEST_SAMPLED_TOKENS", sampled_tokens)
    torch.manual_seed(0)
    lm_head = torch.randn(VOCABULARY, HIDDEN)
    states = torch.randn(TOKENS, HIDDEN)
    batch = Batch.of([Example([0] * TOKENS, 1, states)], 64, None, torch.device("cpu"))
    positions = batch.roots + 1
    outputs = (0.3 * torch.randn(1, TOKENS - 1, HIDDEN)).requires_grad_()
    position_weights = torch.rand(TOKENS - 1)

    wanted = (states[1:] @ lm_head.T / 0.7).softmax(-1)
    expected_loss = F.cross_entropy(outputs[0] @ lm_head.T, wanted, reduction="none") @ position_weights
    (expected_gradient,) = torch.autograd.grad(expected_loss, outputs)

    loss = 0
    for seed in range(draws):
        teacher = TargetTeacher(batch, batch.states, lm_head, temperature=0.7, seed=seed)
        assert len(teacher.rows) == sampled_tokens
        losses = teacher.losses(outputs @ lm_head[teacher.rows].T, positions)
        loss = loss + losses[0] @ position_weights / draws
    (gradient,) = torch.autograd.grad(loss, outputs)

    torch.testing.assert_close(loss, expected_loss, rtol=tolerance, atol=0)
    assert (gradient - expected_gradient).norm() < tolerance * expected_gradient.norm()
