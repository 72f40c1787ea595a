"""Advantages, aggregation, dealing and evaluation metrics against slow or hand-worked answers."""

import itertools
import math

import numpy as np
import pytest
import torch

import common
import dapo
import grpo
import reference
import tiny
import vapo
from helpers import slow_gae
from plain_rlvr.model import packing


def test_gae_is_accurate_in_fp32_at_full_length_with_one_lambda_each():
    torch.manual_seed(0)
    lengths, lams = [20_480, 1, 20_480, 777, 20_480], [1.0, 0.5, 1 - 1 / 1024, 0.0, 0.95]
    rewards, values = 0.01 * torch.randn(sum(lengths)), torch.randn(sum(lengths))
    found = common.gae(rewards, values, torch.tensor(lengths), 1.0, torch.tensor(lams, dtype=torch.float64))
    assert found.dtype == torch.float32
    for got, reward, value, lam in zip(*(x.split(lengths) for x in (found, rewards, values)), lams, strict=True):
        expected = torch.tensor(slow_gae(reward.tolist(), value.tolist(), 1.0, lam))
        torch.testing.assert_close(got, expected, rtol=0, atol=1e-6)


def test_a_neighbours_nan_does_not_leak_and_lambda_one_returns_the_reward():
    rewards, values = torch.tensor([0, 0, 1, 0, 0.0]), torch.tensor([0.3, -0.2, 0.9, math.nan, 100])
    returns = common.gae(rewards, values, torch.tensor([3, 2]), 1.0, 1.0) + values
    assert returns[:3].tolist() == pytest.approx([1, 1, 1])


def test_lambda_has_a_floor():
    lam = vapo.adaptive_lambda(torch.tensor([1, 19, 20, 2000]), alpha=0.05, lam_min=0)
    assert lam.tolist() == pytest.approx([0, 0, 0, 0.99])


@pytest.mark.parametrize("script", [grpo, dapo])
def test_flat_groups_get_exact_zeros(script):
    rewards = torch.tensor([[0.2] * 8, [0.35] * 8, [0.7] * 8, [1.0] + [0.0] * 7])
    advantages = script.group_advantages(rewards, divide_by_std=True)
    assert not advantages[:3].any()
    assert advantages[3].tolist() == pytest.approx([7 / 8**0.5] + [-1 / 8**0.5] * 7, rel=1e-5)
    assert script.group_advantages(torch.tensor([[0.7]]), divide_by_std=False).item() == 0


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("token-mean", [1 / 16] * 4),  # over the mini-batch: per group it would be 1/8, 1/8, 1/24, 1/24
        ("seq-mean-token-mean", [1 / 4, 1 / 12, 1 / 16, 1 / 32]),
        ("seq-mean-token-sum", [1 / 4] * 4),
        ("seq-mean-token-sum-norm", [1 / 40] * 4),
    ],
)
def test_aggregation_of_two_unequal_groups(mode, expected):
    lengths = torch.tensor([1, 3, 4, 8, 5])
    assert common.loss_weights(lengths, torch.arange(4), mode, 10).tolist() == pytest.approx([*expected, 0])
    assert not common.loss_weights(lengths, torch.arange(0), mode, 10).any()


def test_no_correct_response_gives_no_positive_loss():
    assert not vapo.positive_weights(torch.tensor([3, 4]), torch.arange(2), torch.tensor([0, 0.5])).any()


def test_importance_weights_are_capped_token_by_token_and_do_not_compound_over_a_long_response():
    ratios = torch.tensor([0.25, 0.99, 1.9, 2.1, 1e30]).repeat(2000)
    weights = dapo.importance_weights(ratios.log() - 80, torch.full_like(ratios, -80), cap=2)
    torch.testing.assert_close(weights, torch.tensor([0.25, 0.99, 1.9, 2, 2]).repeat(2000), rtol=1e-4, atol=0)


def test_the_published_split_has_16_ranks_and_cuts_them_all_when_one_is_over_budget():
    tokens, rows = torch.full((512,), 5632), torch.arange(512)
    assert [len(part) for part in dapo.published_split(tokens, rows)] == [32] * 16
    tokens[0] += 1
    split = dapo.published_split(tokens, rows)
    assert [len(part) for part in split] == [16] * 32
    assert torch.cat(split).sort().values.equal(rows)


def test_whitening_and_explained_variance_at_their_edges():
    returns = torch.tensor([0.0, 1, 1, 0])
    assert common.whiten(torch.tensor([3.0])).item() == 0
    assert common.explained_variance(returns, returns) == 1
    assert common.explained_variance(torch.full((4,), 0.3), returns) == pytest.approx(0, abs=1e-6)
    assert common.explained_variance(returns, torch.ones(4)).isnan()


def test_a_paper_sized_minibatch_is_dealt_evenly_to_128_ranks():
    lengths = np.random.default_rng(0).integers(500, 7500, (32, 16))
    batch = common.Batch([tiny.group([0] * 150, [torch.zeros(n) for n in group]) for group in lengths])
    shares = packing.partition(batch.responses, list(range(512)), 128)
    assert sorted(sum(shares, [])) == list(range(512))
    loads = [lengths.flatten()[share].sum() + 150 * len({row // 16 for row in share}) for share in shares]
    assert max(loads) <= 1.05 * min(loads)


def test_groups_stay_whole_where_that_is_even():
    batch = common.Batch([tiny.group([0] * 50, [[3] * 10] * 4) for _ in range(4)])
    for share in packing.partition(batch.responses, list(range(16)), 2):
        assert len(share) == 8 and len({row // 4 for row in share}) == 2


@pytest.mark.parametrize("module", [common, reference])
@pytest.mark.parametrize(("k", "sizes"), [(1, [1]), (3, [1, 2, 3]), (8, [1, 2, 4, 8]), (11, [1, 2, 4, 8, 11])])
def test_pass_at_k_is_the_share_of_subsets_with_a_right_response(module, k, sizes):
    scores = [[1] * right + [0.5] * (k - right) for right in [*range(k + 1), 1]]
    metrics = module.evaluation_metrics([tiny.group([0], [[3]] * k, own) for own in scores])
    expected = {
        f"pass@{size}": np.mean([1 in subset for own in scores for subset in itertools.combinations(own, size)])
        for size in sizes
    }
    assert {name: value for name, value in metrics.items() if name.startswith("pass@")} == pytest.approx(expected)


def test_evaluation_metrics_by_hand():
    groups = [
        tiny.group([0], [[3]] * 4, [1, 1, 0, 0], ["7", "7", "8", "9"]),
        tiny.group([0], [[3]] * 4, [0, 1, 0, 0], ["5", "7", None, None]),  # a tie, and the wrong answer came first
        tiny.group([0], [[3]] * 4, [0, 0, 0, 0], [None] * 4),
    ]
    expected = {"avg@4": 0.25, "stderr": 0.25 / 3**0.5, "pass@4": 2 / 3, "maj@4": 1 / 3}
    expected |= {"pass@1": 0.25, "pass@2": (5 / 6 + 3 / 6) / 3}
    assert common.evaluation_metrics(groups) == pytest.approx(
        expected | {"score": 0.25, "finished": 1, "response_length": 1, "problems": 3}
    )
