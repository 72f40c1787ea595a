"""The adapters in scripts/examples, against the real reasoning-gym, TextArena and TRL."""

import importlib.util
import json
import random
import re
import runpy
import sys
from unittest import mock

import datasets
import numpy as np
import pytest
import transformers

import common
import tiny
from plain_rlvr.data.files import Source
from plain_rlvr.data.problems import load
from plain_rlvr.data.rows import RewardNeeds
from plain_rlvr.rewards.pool import Pool
from plain_rlvr.rollout.torch_engine import TorchEngine
from plain_rlvr.settings import PromptArgs

pytestmark = pytest.mark.usefixtures("in_files")

GYM, ARENA, TRL = (
    tiny.ROOT / f"scripts/examples/{name}.py" for name in ("reasoning_gym_task", "textarena_env", "trl_env")
)


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"{package} is in the extra `adapters`")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A random model with a byte-level ChatML tokenizer."""
    folder = tmp_path_factory.mktemp("chatml")
    with mock.patch.object(sys, "argv", ["", str(folder)]):
        runpy.run_path(tiny.ROOT / "tests/fixtures/faults/scripted_models.py")
    return folder / "chatml"


def play(model, adapter, policies, games, flags=""):
    """The records of one response per game and policy. A policy maps the text so far to its next turn."""
    flags += f" --model {model} --data {adapter}:test --reward {adapter} --group-size {len(policies)} --max-turns 3"
    flags += " --max-prompt-tokens 2000 --max-new-tokens 900 --max-logprob-gap 1e9"  # the log-probs are made up
    setup = common.Setup(tiny.arguments("grpo", model / "run", flags))
    tokenizer, sampler = setup.task.tokenizer, common.Sampler(setup)
    common.load_policy(setup, None)
    players = {}  # the first round has all responses, in order

    def generate(_, requests, decoding):
        turns = []
        for place, request in enumerate(requests):
            policy = players.setdefault(request.seed, policies[place % len(policies)])
            turns.append(np.array(tokenizer.encode(policy(tokenizer.decode(request.context)) + "<|im_end|>")))
        return [(ids, np.zeros(len(ids))) for ids in turns]

    with mock.patch.object(TorchEngine, "generate", generate), sampler.awake(), setup.task.reward:
        return [(group[0].problem.row, [sampler.record(x) for x in group]) for group in sampler.rollout(games)]


@needs("reasoning_gym")
def test_reasoning_gym_scores_its_own_sums():
    problems = load([Source(f"{GYM}:test")], None, PromptArgs(), RewardNeeds()).problems[:20]
    rows = [problem.row for problem in problems]
    sums = [eval(re.search(r"\d\d [+-] \d\d", row["question"])[0]) for row in rows]
    assert [problem.answer for problem in problems] == [str(value) for value in sums]
    with Pool(str(GYM), workers=1) as pool:

        def scores(responses):
            return [result.score for result in pool.score(responses, [None] * 20, rows)]

        assert scores([f"It is {value}.\n" for value in sums]) == [1] * 20
        assert scores([f"<answer>0</answer> No, <answer>{value}</answer> it is" for value in sums]) == [1] * 20
        assert scores([f"{value:!<10}" for value in sums]) == [len(str(value)) / 10 for value in sums]
        assert scores(["many", ""] * 10) == [0] * 20
        (other,) = pool.score([str(sums[0])], [None], [rows[0] | {"question": rows[1]["question"]}])
        assert other.status == "error" and "another question" in other.error


@needs("reasoning_gym")
def test_reasoning_gym_holds_out_questions_and_not_only_seeds():
    adapter = runpy.run_path(GYM)
    train, test = ({row["question"] for row in adapter[split]()} for split in ("train", "test"))
    assert len(test) > 400 and not train & test


@needs("textarena")
def test_textarena_plays_each_rows_game(model):
    def says(*turns):
        return lambda text: turns[text.count("The target number is")]

    policies = [says("I say [5] and [9]", "2", "[7]"), says("[5]", "[5]")]  # a repeated guess is invalid
    secrets = set()
    for row, (valid, invalid) in play(model, ARENA, policies, games=30):
        secrets.add(secret := random.Random(row["seed"]).randint(1, 9))
        turns = {5: 1, 2: 2}.get(secret, 3)
        hints = [f"The target number is {'higher' if secret > guess else 'lower'}." for guess in (5, 2)]
        assert [message["content"] for message in valid["messages"][::2]] == [row["prompt"], *hints[: turns - 1]]
        assert valid["score"] == (1 if turns < 3 else 1 - abs(secret - 7) / 8)
        assert (invalid["score"], invalid["turns"]) == ((1, 1) if secret == 5 else (0, 2))
    assert secrets > {5, 2, 7}


@pytest.mark.parametrize("adapter", [pytest.param(ARENA, marks=needs("textarena")), TRL], ids=["textarena", "trl"])
def test_an_episode_that_does_not_begin_as_its_prompt_says_fails(adapter):
    names = runpy.run_path(adapter)
    first = next(names["train"]())
    names["Env"](first, 0)
    with pytest.raises(ValueError, match="prompt"):
        names["Env"](first | {"prompt": "Something else."}, 0)


def test_a_trl_tool_cannot_be_hidden_by_the_envs_own_method():
    with pytest.raises(SystemExit, match="rename"):
        exec(TRL.read_text().replace("def add(", "def step("), {})


def adds(*amounts):
    """A policy that makes one call a turn, with None for the target, and then ends."""

    def policy(text):
        turn, target = text.count("<|im_start|>assistant") - 1, int(re.search(r"counter to (\d+)", text)[1])
        if turn == len(amounts):
            return "Done."
        call = {"name": "add", "arguments": {"amount": amounts[turn] or target}}
        return f"<tool_call>\n{json.dumps(call)}\n</tool_call>"

    return policy


@needs("trl")
def test_a_trl_environment_gives_the_prompts_tools_replies_and_rewards_that_it_does_in_trl(model, tmp_path):
    import trl
    from trl.chat_template_utils import qwen2_5_chat_template

    policies = [adds(None), adds(), adds(1000), adds(None, 1)]
    (tmp_path / "qwen.jinja").write_text(qwen2_5_chat_template)
    ((row, ours),) = play(model, TRL, policies, games=1, flags=f"--chat-template {tmp_path}/qwen.jinja")

    class Seeded(runpy.run_path(TRL)["Counter"]):
        def reset(self, **columns):
            random.seed(row["seed"])
            return super().reset(**columns)

    tokenizer = transformers.AutoTokenizer.from_pretrained(model, chat_template=qwen2_5_chat_template)
    theirs, rewards, first_contexts = [], [], []

    def note(completions, environments, **_):
        theirs.extend(completions)
        rewards.extend(trainer.reward_funcs[-1](environments))
        raise InterruptedError  # TRL has played and scored; its loss is of no interest

    def generate(contexts, *_, **__):
        first_contexts.extend(contexts)
        texts = tokenizer.decode(contexts)
        players = {4: policies, 3: [policies[0], *policies[2:]], 1: policies[3:]}[len(texts)]
        turns = [policy(text) + "<|im_end|>" for policy, text in zip(players, texts, strict=True)]
        return tokenizer(turns).input_ids, None, None

    trainer = trl.GRPOTrainer(
        model=str(model),
        processing_class=tokenizer,
        reward_funcs=note,
        environment_factory=Seeded,
        train_dataset=datasets.Dataset.from_list([row["trl_row"]]),
        args=trl.GRPOConfig(tmp_path, use_cpu=True, report_to="none", num_generations=4, max_completion_length=900),
    )
    with mock.patch.object(trainer, "_generate_single_turn", generate), pytest.raises(InterruptedError):
        trainer._generate_and_score_completions([row["trl_row"]] * 4)

    def outputs(messages):
        return [message["content"] for message in messages if message["role"] == "tool"]

    assert ours[0]["prompt"] == tokenizer.decode(first_contexts[0]) and '"name": "add"' in ours[0]["prompt"]
    assert [outputs(record["messages"]) for record in ours] == [outputs(messages) for messages in theirs]
    assert [record["score"] for record in ours] == rewards == [1, 0, 0, 0]
