"""A user's mistake ends with a message that names it, before any weights load."""

import dataclasses
import shutil
from unittest import mock

import pytest
import torch

import common
import tiny
import vapo
from plain_rlvr.model import model_files

pytestmark = pytest.mark.usefixtures("in_files")


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        ("dapo", "--data missing.jsonl", "missing.jsonl"),
        ("dapo", "--model ./missing", "--model ./missing: there is no such folder"),
        ("dapo", "--model Qwen2.5-32B", "Qwen/Qwen2.5-32B could not be fetched.*network"),
        ("dapo", "--data some/set", "some/set"),
        ("dapo", "--answer-key result", "result"),
        ("dapo", "--max-prompt-tokens 2", "--max-prompt-tokens"),
        ("dapo", "--reward missing.py", "missing.py"),
        ("dapo", "--reward code --instruction ''", "cannot read 6 of the reference answers"),
        ("dapo", "--group-size 1", "--group-size must be at least 2"),
        ("grpo", "--group-size 1", "--group-size must be at least 2"),
        ("grpo", "--minibatch-size 5", "--minibatch-size 5 must divide the 12"),
        ("grpo", "--minibatch-size 24", "--minibatch-size 24 must divide the 12"),
        ("grpo", "--max-new-tokens 120", "context of 128"),
        ("grpo", "--temperature 0", "--temperature must be above 0"),
        ("grpo", "--reward-timeout inf", "--reward-timeout must be at most"),
        ("grpo", "--rank-timeout 1e300", "--rank-timeout must be at most"),
        ("grpo", f"--seed {2**64}", "--seed must be at most"),
        ("grpo", "--vllm-share nan", "--vllm-share must be a number"),
        ("grpo", "--lr -1", "--lr must be 0 or more"),
        ("grpo", "--out train.jsonl/run", "cannot write train.jsonl/run"),
        ("grpo", "--out .", "holds files that a run would replace"),
        ("grpo", "--out model", "not the record of a run"),
        ("dapo", "--overlong-buffer 11", "--overlong-buffer"),
        ("dapo", "--legacy-accumulation --loss-agg seq-mean-token-sum", "--legacy-accumulation"),
        ("ppo", "--critic-ranks 1", "leaves the actor none"),
        ("ppo", "--critic-model ./missing", "--critic-model ./missing"),
        ("vapo", "--kl-target 0.1", "needs a --kl-coef"),
        ("vapo", "--lam 1", "--lam needs --no-length-adaptive-gae"),
        ("vapo", "--lam=0.95", "--lam needs --no-length-adaptive-gae"),
        ("grpo", "--template-date tomorrow", "--template-date tomorrow is not a day"),
    ],
)
def test_mistake(tmp_path, script, flags, message):
    with mock.patch.object(model_files, "map_weights") as load, pytest.raises(SystemExit, match=message):
        tiny.train(script, tmp_path, flags)
    assert not load.called


@pytest.mark.parametrize(("missing", "message"), [("tokenizer*", "tokenizer"), ("*.safetensors", "the weights")])
def test_an_incomplete_model_folder(tmp_path, missing, message):
    shutil.copytree("model", tmp_path / "model", ignore=shutil.ignore_patterns(missing))
    with pytest.raises(SystemExit, match=message):
        tiny.train("grpo", tmp_path / "run", f"--model {tmp_path}/model")


@pytest.mark.parametrize("content", ['{"model_type": "llama", "hidd', "[]", ""])
@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_damaged_model_file(tmp_path, name, content):
    (shutil.copytree("model", tmp_path / "model") / name).write_text(content)
    with pytest.raises(SystemExit, match=f"^error: --model .*({name}|tokenizer)"):
        tiny.train("grpo", tmp_path / "run", f"--model {tmp_path}/model")


def test_a_reward_that_mostly_raises_stops_the_run_with_its_cause(tmp_path):
    (tmp_path / "own.py").write_text("def score(response, answer):\n    return 1 / 0\n")
    with pytest.raises(SystemExit, match="ZeroDivisionError"):
        tiny.train("grpo", tmp_path / "run", f"--reward {tmp_path}/own.py")


def test_running_out_of_memory_names_the_flags(tmp_path):
    with pytest.raises(SystemExit, match="--micro-batch-tokens.*--lora-rank"):
        common.launch(mock.Mock(side_effect=torch.OutOfMemoryError("CUDA")), tiny.arguments("dapo", tmp_path))


def test_on_two_ranks_a_mistake_is_told_once_and_without_a_traceback(tmp_path):
    (tmp_path / "broken.jsonl").write_text('{"question": "1+1=", "answer": "2"}\n' * 6 + "{oops\n")
    done = tiny.run(tiny.command("dapo", tmp_path / "run", f"--nproc 2 --data {tmp_path}/broken.jsonl"), fork=True)
    assert done.returncode == 1 and done.stderr.count("line 7") == 1 and "Traceback" not in done.stderr


def test_a_dry_run_shows_settings_plan_report_and_prompt_and_writes_nothing(tmp_path, capsys):
    with mock.patch.object(model_files, "map_weights") as load, pytest.raises(SystemExit) as stop:
        tiny.train("dapo", tmp_path / "run", "--dry-run --eval-every 1 --eval-data train.jsonl")
    shown = capsys.readouterr()
    assert stop.value.code == 0 and not load.called and not (tmp_path / "run").exists()
    assert all(text in shown.out for text in ["clip_high = 0.28", "parallel: ddp", "6 problems", "1+1="])
    assert "6 training problems also occur in train, and are trained on" in shown.out


@pytest.mark.parametrize("flags", ["--steps 20", "--preset gpu --steps 20", "--preset demo --steps 9"])
def test_a_run_that_would_train_only_the_critic_needs_the_users_word(flags):
    def check(words):
        vapo.check_args(common.parse_args(vapo.Args, vapo.PRESETS, words.split()))

    with pytest.raises(SystemExit, match="only the critic; set --critic-warmup-steps"):
        check(flags)
    check(f"{flags} --critic-warmup-steps 50")
    vapo.check_args(vapo.Args(steps=20, critic_warmup_steps=50))
    vapo.check_args(dataclasses.replace(vapo.Args(), lr=1.0))  # a copy has not been given --lam


@pytest.mark.parametrize("script", ["dapo", "vapo"])
@pytest.mark.parametrize(("hardware", "fits"), [("64x80", True), ("8x80", False)])
def test_planning_for_32b_works_without_the_hub(capsys, script, hardware, fits):
    module = __import__(script)
    with pytest.raises(SystemExit) as stop:
        module.main(common.parse_args(module.Args, module.PRESETS, ["--dry-run", "--plan-for", hardware]))
    assert "parallel: fsdp" in capsys.readouterr().out
    assert stop.value.code == 0 if fits else "It would fit with" in stop.value.code
