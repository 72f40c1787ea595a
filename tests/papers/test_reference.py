"""The real functions against vectors computed by verl. The vectors are padded matrices, and ours are flat."""

import json
import os
from pathlib import Path

import pytest
import torch

import common
import dapo
import grpo
import ppo
import tiny
import vapo
from plain_rlvr.verifiers import dapo_strings

VECTORS = json.loads(
    Path(os.environ.get("REFERENCE_VECTORS") or tiny.ROOT / "tests/reference_vectors.json").read_text()
)
CPU = torch.device("cpu")


class Case:
    def __init__(self, case):
        self.inputs, self.params, self.expected = case["inputs"], case["params"], case["expected"]
        self.mask = torch.tensor(self.inputs["mask"]).bool() if "mask" in self.inputs else None
        if self.mask is not None:
            self.lengths = self.mask.sum(1)
            self.rows = torch.arange(len(self.lengths))

    def flat(self, values):
        tensor = torch.tensor(values, dtype=torch.float64)
        return tensor[self.mask] if tensor.dim() == 2 else tensor

    def __getitem__(self, name):
        return self.flat(self.inputs[name])

    def check(self, name, actual, where=...):
        tolerance = {key: VECTORS["tolerance"][key] for key in ("rtol", "atol")}
        actual = torch.as_tensor(actual, dtype=torch.float64).detach()
        torch.testing.assert_close(actual[where], self.flat(self.expected[name])[where], **tolerance)

    def weights(self):
        limit = self.params.get("divisor", 1) / len(self.rows)
        return common.loss_weights(self.lengths, self.rows, self.params["mode"], limit)

    def check_loss(self, losses, weights, leaf, gradient_name, split=None):
        """Aggregate through real micro-batches, by default of one response each."""
        batch, loss = tiny.batch_of(self.lengths.tolist()), 0
        for rows in split or [[row] for row in self.rows.tolist()]:
            micro = common.MicroBatch(batch, [row for row in rows if self.lengths[row]], CPU)
            loss = loss + micro.aggregate(micro.select(losses), weights)
        self.check("loss", loss)
        self.check(gradient_name, torch.autograd.grad(loss, leaf)[0])


def group_advantages(case):
    groups, rewards = torch.tensor(case.inputs["group_ids"]), case["rewards"]
    for script in (grpo, dapo):
        advantages = torch.full_like(rewards, torch.nan)
        for rows in (groups == group for group in groups.unique()):
            advantages[rows] = script.group_advantages(rewards[rows][None], case.params["divide_by_std"])[0]
        # verl gives a group of one its raw reward. Here it is a flat group like any other, and gets 0.
        is_alone = groups.bincount()[groups] == 1
        assert not advantages[is_alone].any()
        case.check("advantages", advantages, where=~is_alone)


def gae(case, lam=None, critic_lam=None):
    def run(lam):
        lam = case.params["lam"] if lam is None else lam
        return common.gae(case["rewards"], case["values"], case.lengths, case.params["gamma"], lam)

    case.check("advantages", run(lam))
    case.check("advantages_whitened", common.whiten(run(lam)))
    case.check("returns", run(critic_lam) + case["values"])


def vapo_gae(case):
    if case.params["alpha"] is None:
        lam = torch.full((len(case.rows),), case.params["lam_policy"], dtype=torch.float64)
    else:
        lam = vapo.adaptive_lambda(case.lengths, case.params["alpha"], case.params["lam_min"])
    case.check("lam_per_row", lam)
    gae(case, lam, case.params["lam_critic"])


def aggregate(case):
    x = case["x"].requires_grad_()
    case.check_loss(x, case.weights(), x, "grad_x")


def policy_loss(case, weights=None, split=None):
    low, high, dual = (case.params[name] for name in ("clip_low", "clip_high", "dual_clip"))
    clips = {dapo: (low, high, dual)}
    if dual is None:
        clips[vapo] = (low, high)
    if dual is None and low == high:
        clips |= {grpo: (low,), ppo: (low,)}
    for script, clip in clips.items():
        logprobs = case["logp"].requires_grad_()
        losses, is_clipped = script.clipped_loss(logprobs, case["old_logp"], case["advantages"], *clip)
        if "is_weights" in case.inputs:
            losses = losses * case["is_weights"]
        case.check_loss(losses, case.weights() if weights is None else weights, logprobs, "grad_logp", split)
        if "clipfrac" in case.expected:
            case.check("clipfrac", is_clipped.double().mean())


def accumulated_policy_loss(case):
    split = [rows for rank in case.params["ranks"] for rows in rank]
    is_legacy = case.params["accumulation"] == "legacy"
    policy_loss(case, dapo.legacy_weights(case.lengths, list(map(torch.tensor, split))) if is_legacy else None, split)


def gspo_loss(case):
    copy = tiny.gspo_copy()
    logprobs, clip = case["logp"].requires_grad_(), (case.params["clip_low"], case.params["clip_high"], None)
    per_sequence = copy.sequence_logprobs(logprobs, case["old_logp"], case.lengths)
    losses, is_clipped = copy.clipped_loss(per_sequence, case["old_logp"], case["advantages"], *clip)
    case.check_loss(losses, case.weights(), logprobs, "grad_logp")
    case.check("clipfrac", is_clipped.double().mean())


def value_loss(case):
    for script in (ppo, vapo):
        values = case["values"].requires_grad_()
        losses, is_clipped = script.value_loss(values, case["old_values"], case["returns"], case.params["clip"])
        case.check_loss(losses, case.weights(), values, "grad_values")
        case.check("clipfrac", is_clipped.double().mean())


def kl_estimator(case):
    kind = case.params["kind"]
    estimators = [lambda *x, script=script: script.kl_estimate(*x, kind) for script in (ppo, vapo)]
    for estimate in estimators + [grpo.kl_loss] * (kind == "k3"):
        logprobs = case["logp"].requires_grad_()
        kl = estimate(logprobs, case["ref_logp"])
        case.check("kl", kl)
        case.check("grad_logp", torch.autograd.grad(kl.sum(), logprobs)[0])


def kl_in_reward(case):
    beta, target, horizon = (case.params[name] for name in ("beta", "target", "horizon"))
    for script in (ppo, vapo):
        kl = script.kl_estimate(case["old_logp"], case["ref_logp"], case.params["kind"])
        mean = script.mean_kl(kl, case.lengths)
        case.check("rewards", script.token_rewards(case["scores"], case.lengths, kl, beta))
        case.check("mean_kl", mean)
        case.check("next_beta", script.next_kl_coef(beta, mean, target, len(case.rows), horizon))


def adaptive_kl(case):
    settings = [case.params[name] for name in ("target", "n_responses", "horizon")]
    for script in (ppo, vapo):
        betas = [case.params["beta"]]
        for kl in case.inputs["kls"]:
            betas.append(script.next_kl_coef(betas[-1], kl, *settings))
        case.check("betas", betas[1:])


def overlong_penalty(case):
    settings = [case.params[name] for name in ("max_len", "buffer_len", "factor")]
    case.check("penalty", dapo.overlong_penalty(torch.tensor(case.inputs["lengths"]), *settings))


def tis_weights(case):
    if case.params["level"] != "token":
        pytest.skip("only per-token weights are offered: a product over a long response makes it vanish")
    for script in (grpo, dapo, ppo, vapo):
        case.check("weights", script.importance_weights(case["old_logp"], case["sampler_logp"], case.params["cap"]))


def positive_nll(case):
    logprobs = case["logp"].requires_grad_()
    case.check_loss(-logprobs, vapo.positive_weights(case.lengths, case.rows, case["correct"]), logprobs, "grad_logp")


def dapo_score(case):
    responses, truths = case.inputs["responses"], case.inputs["ground_truths"]
    case.check("score", [2 * dapo_strings.score(*pair) - 1 for pair in zip(responses, truths, strict=True)])
    predictions = [dapo_strings.extract(response) for response in responses]
    assert ["[INVALID]" if text is None else text for text in predictions] == case.expected["pred"]


def cispo_loss(case):
    copy, logprobs = tiny.as_module("cispo", tiny.recipe("CISPO")), case["logp"].requires_grad_()
    clip = (case.params["clip_low"], case.params["clip_high"], None)
    losses, is_clipped = copy.clipped_loss(logprobs, case["old_logp"], case["advantages"], *clip)
    case.check_loss(losses, case.weights(), logprobs, "grad_logp")
    case.check("clipfrac", is_clipped.double().mean())


@pytest.mark.filterwarnings(r"ignore:std\(\)")  # of a group of one
@pytest.mark.parametrize("case", VECTORS["cases"], ids=lambda case: case["id"])
def test_reference(case):
    globals()[case["function"]](Case(case))
