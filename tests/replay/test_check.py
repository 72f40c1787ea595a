"""--reference tells faults from rounding in every stage of a step, and says what it has not checked."""

import dataclasses
import json
import random
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

import common
import reference
import replay_trials as trials
import tiny
from plain_rlvr.replay import comparison, plain
from plain_rlvr.storage import tensor_files

pytestmark = pytest.mark.usefixtures("in_files")

BF16 = "--compute-dtype bfloat16"
ON_ONE_RANK = [name for name, (_, flags, _) in trials.FAULTS.items() if "--nproc" not in flags]


def checked(run, flags="", *options):
    """The lines that --reference prints for a new run, which must agree."""
    tiny.train("grpo", run, flags)
    printed, error = trials.check(run, "--reference", *options)
    assert not error, printed + error
    return printed


def with_reward(folder, source):
    (folder / "mine.py").write_text(source)
    return f"--reward {folder}/mine.py"


def edit_config(run, edit):
    config = json.loads((run / "config.json").read_text())
    edit(config)
    (run / "config.json").write_text(json.dumps(config))


# ---- Faults, and honest runs ----


@pytest.mark.parametrize("fault", ON_ONE_RANK)
def test_a_planted_fault_is_caught_at_its_stage(tmp_path, fault):
    assert trials.stage_that_catches(fault, tmp_path).startswith(trials.FAULTS[fault][2])


@pytest.mark.parametrize(
    ("fault", "stage"),
    [
        ("a gradient that is 15% too small", "policy gradient 1, size"),
        ("a doubled learning rate", "policy's change, size"),
        ("stale sampler weights", "sampler's log-probs"),
        ("a hidden top-p", "tokens, drawn again"),
        ("a skipped mini-batch", "policy's later gradients, size"),
        ("a LoRA reference with its adapters on", "in fp32, reward"),
    ],
)
def test_a_planted_fault_is_caught_in_bf16(tmp_path, fault, stage):
    assert trials.stage_that_catches(fault, tmp_path, BF16) == stage


@pytest.mark.parametrize(
    ("fault", "stage"),
    [
        ("a hidden top-p", "tokens' surprise"),
        ("an engine that gives two responses one stream", "tokens that two share"),
    ],
)
def test_an_engine_with_its_own_random_numbers_is_judged_by_statistics(tmp_path, fault, stage):
    trials.train(tiny.ROOT / "grpo.py", tiny.words("grpo", tmp_path, "--steps 1 --prompts-per-step 12"), fault)
    edit_config(tmp_path, lambda config: config["settings"].update(engine="vllm"))
    printed, error = trials.check(tmp_path, "--reference")
    assert error.endswith(f"first in: {stage}") and "drawn again" not in printed


@pytest.mark.parametrize("seed", range(4))
def test_an_honest_run_raises_no_alarm(files, tmp_path, seed):
    trials.write_models(files)
    settings, printed, error = trials.honest_run(random.Random(seed), tmp_path, trials.DTYPES[seed % 2])
    assert not error and "agrees with the plain reference" in printed, settings


def test_a_gradient_that_is_mostly_rounding_raises_no_alarm(tmp_path):
    """In step 2's first update all advantages are 0, so its gradient is the KL term's alone."""
    flags = f"--prompts-per-step 4 --seed 14 --lr 1e-4 --temperature 1.3 --minibatch-size 8 {BF16}"
    checked(tmp_path, f"{flags} --loss-agg seq-mean-token-sum-norm")
    small, usual = tensor_files.load_nested(tmp_path / "rollouts/step_2/record.json")["probes"]["policy/norms"]
    assert 0 < small < 0.01 * usual


def test_updates_that_bf16_rounds_away_raise_no_alarm(tmp_path):
    """The weights begin on bf16's grid, so the run computes with hardly any of its first small updates."""
    model = tiny.write_model(tmp_path / "model", dtype=torch.bfloat16, hidden_size=128, intermediate_size=256)
    printed = checked(tmp_path / "run", f"--model {model} {BF16} --lr 2e-4")
    with trials.wrapping(plain, "load", lambda load, rounds_weights=False: load())():
        unrounded, _ = trials.check(tmp_path / "run", "--reference")
    gaps = [float(re.search(r"sampler's log-probs +(\S+)", text)[1]) for text in (printed, unrounded)]
    assert gaps[0] < 0.7 * gaps[1]


def test_an_engines_weights_are_rounded_after_the_adapters_are_merged(tmp_path):
    setup = common.Setup(tiny.arguments("grpo", tmp_path, "--lora-rank 2"))
    fast, policy = (base.load_policy(setup, torch.optim.AdamW) for base in (common, plain.load(rounds_weights=True)))
    for name, weight in fast.trained_weights().items():
        policy.get_parameter(name).data.copy_(weight.data.normal_(std=0.1))
    engine = transformers.AutoModelForCausalLM.from_pretrained("model")
    engine.load_state_dict(dict(fast.merged_weights(torch.bfloat16)))
    with torch.no_grad():
        found = policy(tiny.group([0, 4], [[5, 6, 7]])[0], policy.samplers_weights())
        torch.testing.assert_close(found, engine(torch.tensor([[0, 4, 5, 6]])).logits[0, 1:])


@pytest.mark.parametrize("dtype", trials.DTYPES)
@pytest.mark.parametrize(("script", "steps"), [("grpo", 3), ("ppo", 1)])
def test_a_run_in_which_nothing_is_ever_right_raises_no_alarm(tmp_path, script, steps, dtype):
    """All that it learns from is the KL term, between two models that differ by little more than rounding."""
    reward = with_reward(tmp_path, "score = lambda text, answer: 0")
    tiny.train(script, tmp_path / "run", f"{reward} --compute-dtype {dtype} --lr 1e-4 --kl-coef 0.1 --steps {steps}")
    assert not trials.check(tmp_path / "run", "--reference")[1]


@pytest.mark.parametrize("dtype", trials.DTYPES)
def test_tokens_that_a_fault_clips_do_not_excuse_it(tmp_path, dtype):
    flags = f"--minibatch-size 2 --lr 3e-3 --compute-dtype {dtype}"
    stage = trials.stage_that_catches("a doubled learning rate", tmp_path, flags)
    assert stage and "in fp32" not in stage


@pytest.mark.parametrize(("tokens", "flipped", "is_excused"), [(20, 1, True), (20, 0, False), (20_000, 1, False)])
def test_a_token_that_is_clipped_in_only_one_excuses_the_later_gradients_of_few_tokens(tokens, flipped, is_excused):
    def record(clipped, norms):
        probes = {"policy/norms": torch.tensor(norms), "policy/gradients": torch.ones(2, 8)}
        return {"batch": [], "annotations": {"clipped": torch.arange(tokens) < clipped}, "probes": probes}

    records = record(0, [1.0, 1.0]), record(flipped, [1.0, 0.6])
    failed = [x.stage for x in comparison.stages(*records, comparison.LIMITS["bfloat16"], lambda _: 1) if x.fails]
    assert failed == ([] if is_excused else ["policy's later gradients, size"])


def test_the_step_in_fp32_runs_on_the_runs_ranks_or_else_says_so(tmp_path):
    trials.train(tiny.ROOT / "ppo.py", tiny.words("ppo", tmp_path, f"{BF16} --nproc 2 --critic-ranks 1"))
    printed, error = trials.check(tmp_path, "--reference")
    assert not error and "in fp32, critic's change" in printed and printed.endswith("within rounding.\n")
    edit_config(tmp_path, lambda config: config["machine"].update(gpu="H100"))
    printed, error = trials.check(tmp_path, "--reference")
    assert not error and "in fp32, critic's change" in printed and printed.endswith(": several ranks in fp32.\n")


def test_the_limits_in_the_docs_are_those_of_the_code():
    page = (tiny.ROOT / "docs/replay.md").read_text()
    rows = [line.strip("| ").split(" | ") for line in page.partition("### Limits")[2].splitlines() if " | " in line]
    documented = {row[0]: (row[3], row[6]) for row in rows}
    for column, limits in enumerate(comparison.LIMITS.values()):
        pairs = {"first gradient": limits.first_gradient, "later gradients": limits.later_gradients}
        for name, pair in (pairs | {"change in the weights": limits.change}).items():
            assert pair == tuple(float(documented[f"The {name}: {part}"][column]) for part in ("size", "direction"))
        assert limits.annotation == float(documented["An annotation"][column])


# ---- Scores ----


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("import random\nscore = lambda text, answer: random.randrange(2)", "different results for one response"),
        (tiny.GAME_REWARD, "an Env gives them"),
    ],
    ids=["random", "Env"],
)
def test_a_reward_that_cannot_repeat_is_named_as_not_checked(tmp_path, source, why):
    flags = f"{tiny.GAME * ('Env' in source)} --prompts-per-step 8 --steps 1 {with_reward(tmp_path, source)}"
    printed = checked(tmp_path / "run", flags)
    assert re.search(f"^not checked scores: .*{why}", printed, re.MULTILINE) and printed.endswith("scores.\n")


def test_no_rescore_calls_nothing_and_a_reward_that_fails_here_leaks_no_key(tmp_path, monkeypatch):
    source = "import os\ndef score(text, answer):\n    if key := os.getenv('JUDGE_API_KEY'):\n"
    source += f"        open('{tmp_path}/called', 'w')\n        raise OSError(key)\n    return len(text) % 2"
    assert checked(tmp_path / "run", with_reward(tmp_path, source)).endswith("within rounding.\n")
    monkeypatch.setenv("JUDGE_API_KEY", "sk-0123456789")
    printed, error = trials.check(tmp_path / "run", "--reference", "--no-rescore")
    assert not error and printed.endswith("Not checked: scores.\n") and not (tmp_path / "called").exists()
    printed, error = trials.check(tmp_path / "run", "--reference")
    assert not error and "the reward fails here (OSError: ***)" in printed and printed.endswith(": scores.\n")


def test_the_reward_is_called_as_it_ran_though_it_hashes_text_and_has_been_edited(tmp_path):
    source = "def score(text, answer, row, prompt):\n    return hash((text, row.pop('answer'), prompt)) % 5 / 4"
    checked(tmp_path / "run", with_reward(tmp_path, source))
    with_reward(tmp_path, source.replace("% 5", "% 3"))
    printed, error = trials.check(tmp_path / "run", "--reference")
    assert not error and re.search(r"^ok +scores +0 of 12", printed, re.MULTILINE)


def test_responses_on_which_the_reward_failed_are_named_and_must_rank_last(tmp_path):
    source = "score = lambda text, answer: {'score': -len(text) + 0 / (text[:1] != '3'), 'correct': 0}"
    flags = f"--prompts-per-step 12 --steps 1 {with_reward(tmp_path, source)}"
    assert checked(tmp_path / "run", flags).endswith("Not checked: failed scores.\n")
    with mock.patch.object(common, "_give_failures_the_lowest_score"):
        tiny.train("grpo", tmp_path / "faulty", flags)
    assert "first in: rank of failures" in trials.check(tmp_path / "faulty", "--reference")[1]


# ---- Prompts and evaluation ----


def test_a_prompt_that_cannot_be_derived_plainly_is_named(tmp_path):
    assert checked(tmp_path, "--instruction 1<end>").endswith("Not checked: some prompts.\n")


@pytest.mark.parametrize(
    ("field", "value", "stage"),
    [("on_policy", False, "on-policy marks"), ("stale_tokens", 99, "on-policy marks"), ("limit", 9, "endings")],
)
def test_a_wrong_field_of_a_response_is_caught(tmp_path, field, value, stage):
    def with_wrong_field(new_group, *args, **kwargs):
        return [dataclasses.replace(response, **{field: value}) for response in new_group(*args, **kwargs)]

    with trials.wrapping(common, "new_group", with_wrong_field)():
        tiny.train("grpo", tmp_path, "--steps 1")
    assert trials.check(tmp_path, "--reference")[1].endswith(f"first in: {stage}")


def test_tokens_of_earlier_steps_are_named(tmp_path):
    assert checked(tmp_path, "--rollout-budget 4 --tis-cap 2").endswith("Not checked: tokens of earlier steps.\n")


def test_groups_that_waited_over_a_change_of_the_seed_are_named(tmp_path):
    tiny.train("grpo", tmp_path, "--rollout-budget 4 --tis-cap 2 --steps 1")
    printed = checked(tmp_path, "--rollout-budget 4 --tis-cap 2 --seed 1 --accept-changes")
    assert printed.endswith("Not checked: groups that waited.\n")


@pytest.mark.parametrize(
    ("lost", "unchecked"),
    [
        ("test.jsonl", "evaluation's responses"),
        ("run/checkpoints/step_2", "evaluation's tokens"),
        ("run/rollouts/step_2/evaluation", "evaluation"),
    ],
)
def test_an_evaluation_is_checked_as_far_as_its_files_allow(tmp_path, lost, unchecked):
    shutil.copy("test.jsonl", tmp_path)
    printed = checked(tmp_path / "run", f"--eval-every 2 --eval-data {tmp_path}/test.jsonl --reward first_digit.py")
    assert re.search(r"^ok +evaluation's figures +0 of 9", printed, re.MULTILINE) and "Not checked" not in printed
    Path(tmp_path, lost).rename(tmp_path / "lost")
    printed, error = trials.check(tmp_path / "run", "--reference")
    assert not error and printed.endswith(f"Not checked: {unchecked}.\n")
    assert ("evaluation's figures" in printed) == (unchecked != "evaluation")


def test_an_evaluation_by_a_later_launch_is_held_to_that_launchs_settings(tmp_path):
    tiny.train("grpo", tmp_path)
    tiny.train("grpo", tmp_path, "--steps 3 --eval-every 2 --eval-samples 3 --eval-top-p 0.5 --eval-seed 9")
    printed, error = trials.check(tmp_path, "--reference", "--step=2")
    assert not error and re.search(r"^ok +evaluation's endings +0 of 9", printed, re.MULTILINE)


# ---- The reference's own functions ----


def test_the_references_models_and_micro_batches_have_all_of_their_api():
    offered = set(re.findall(r"`((?:Model|MicroBatch)\.\w+)", (tiny.ROOT / "docs/api.md").read_text()))
    assert len(offered) > 8 and all(name.split(".")[1] in vars(vars(reference)[name.split(".")[0]]) for name in offered)


def test_the_references_partitions_and_evaluation_metrics_are_commons():
    rng = random.Random(0)
    for _ in range(200):
        sizes, parts = rng.choices(range(1, 60), k=rng.randrange(14)), rng.randint(1, 5)
        assert reference.deal(sizes, parts) == common.deal(sizes, parts)
        k = rng.randint(1, 9)
        answers = [rng.choices(["1", "2", "3", None], k=k) for _ in range(3)]
        groups = [tiny.group([0], [[3]] * k, [float(x == "1") for x in own], own) for own in answers]
        assert reference.evaluation_metrics(groups) == pytest.approx(common.evaluation_metrics(groups))
