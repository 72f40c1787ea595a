"""The critics of ppo.py and vapo.py approach a value function that is known exactly.

The policy is frozen and uniform over 18 tokens, of which 5 are even digits and 2 stop it. A response has at most two
tokens, and earns a half for each even digit.
"""

import json

import pytest
import torch
import transformers

import common
import testbed
import testbed_reward
import tiny

EVEN = [tiny.VOCABULARY.index(digit) for digit in "02468"]
REWARD = "def score(response, answer):\n    return sum(character in '02468' for character in response) / 2\n"
FLAGS = (
    "--lr 0 --critic-lr 2e-3 --steps 40 --prompts-per-step 1 --group-size 128 --minibatch-size 64 --max-new-tokens 2 "
    "--save-every 0 --keep-rollouts none"
)


def true_value(prefix):
    """The even digits so far, and the chance of getting to each later place and drawing one there."""
    to_come = sum((16 / 18) ** survived * 5 / 18 for survived in range(2 - len(prefix)))
    return (sum(token in EVEN for token in prefix) + to_come) / 2


def make_uniform(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.nn.init.zeros_(model.lm_head.weight)
    model.save_pretrained(folder)


@pytest.fixture
def uniform_task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_uniform(tiny.write_model("model", num_hidden_layers=1))
    (tmp_path / "train.jsonl").write_text(json.dumps({"question": "1+1=", "answer": "2"}))
    (tmp_path / "reward.py").write_text(REWARD)


@pytest.mark.parametrize(
    ("script", "flags"),
    [("ppo", "--lam 0.5"), ("vapo", "--critic-warmup-steps 15")],
    ids=["ppo with bootstrapped targets", "vapo with Monte-Carlo targets"],
)
def test_the_critic_approaches_the_true_values(uniform_task, monkeypatch, script, flags):
    predict, errors = common.predict, []

    def compare(model, batch, rows=None):
        predicted = predict(model, batch, rows)
        if model.name == "critic":
            true = torch.tensor([true_value(x.ids[:t].tolist()) for x in batch.responses for t in range(len(x.ids))])
            errors.append(float((predicted - true).square().mean() / true.var()))
        return predicted

    monkeypatch.setattr(common, "predict", compare)
    tiny.train(script, "run", f"{FLAGS} {flags}")
    assert errors[0] > 1 and sum(errors[-10:]) / 10 < 0.15  # the best constant would give 1


def test_the_testbeds_best_explained_variance_is_that_of_the_true_values(tmp_path, monkeypatch):
    """Two uniform draws from 15 tokens, of which 1 stops and 5 are even digits. The first decides the score."""
    monkeypatch.setattr(testbed, "MAX_NEW_TOKENS", 2)
    testbed.write(tmp_path, updates=0)
    make_uniform(tmp_path / "model")
    monkeypatch.setattr(testbed_reward, "score", lambda response, answer: float(response.startswith(tuple("02468"))))
    # 15 responses have 29 tokens, of which 10 have a return of 1. Only at the 15 first tokens is it still open.
    unexplained, total = 15 / 29 * (5 / 15) * (10 / 15), (10 / 29) * (19 / 29)
    assert testbed.best_explained_variance(tmp_path) == pytest.approx(1 - unexplained / total, abs=0.04)
