"""The tokenizer and the critic's head are those in the user's files, or the run is refused."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

import common
import tiny
from plain_rlvr.model import model_files
from plain_rlvr.replay import plain
from plain_rlvr.rollout.vllm_engine import VllmEngine

pytestmark = pytest.mark.usefixtures("in_files")
TEXT = "What is  10 + 3?\n\n1. Cafe\u0301"


def write_byte_level(folder, kind, label, normalizer=None):
    """A model whose tokenizer_config.json names the class `label`. Returns what its tokenizer.json describes."""
    tiny.write_model(folder, kind, vocab_size=272)
    tokens = ["<s>", "</s>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "10"]
    described = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [("1", "0")]))
    described.pre_tokenizer, described.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    described.normalizer = normalizer
    described.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": label, "eos_token": "</s>"}))
    return described


@pytest.mark.parametrize(
    ("kind", "label"), [("llama", "LlamaTokenizerFast"), ("qwen2", "PreTrainedTokenizerFast"), ("gpt2", None)]
)
def test_the_tokenizer_is_the_one_in_tokenizer_json(tmp_path, kind, label):
    described = write_byte_level(tmp_path / "base", kind, label)
    tiny.train("grpo", tmp_path / "run", f"--model {tmp_path}/base --steps 1")
    for name in ("base", "run", "run/model"):
        tokenizer = model_files.locate(str(tmp_path / name)).tokenizer()
        assert tokenizer.encode(TEXT) == described.encode(TEXT).ids and tokenizer.eos_token_id == 1
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model")
    assert exported.decode(exported.encode("What is 0 + 3?")) == "What is 0 + 3?"


@pytest.mark.parametrize(("kind", "label"), [("llama", "LlamaTokenizerFast"), ("qwen2", "Qwen2Tokenizer")])
def test_vllm_is_given_that_tokenizer(tmp_path, kind, label):
    described, vllm = write_byte_level(tmp_path, kind, label), mock.MagicMock()
    plan = SimpleNamespace(tensor_parallel=1, dtype=torch.float32, max_tokens=26, max_sequences=4, cache_bytes=2**20)
    with mock.patch.dict("os.environ"), mock.patch("atexit.register"), pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "vllm", vllm)
        patch.setattr("plain_rlvr.distributed.devices.gpu_gb", lambda: 0)
        engine = VllmEngine(tiny.arguments("grpo", "run", f"--model {tmp_path}"), plan, [2], None)
    tokenizer = transformers.AutoTokenizer.from_pretrained(vllm.LLM.call_args.kwargs["tokenizer"])  # as vLLM does
    assert engine and tokenizer.encode(TEXT) == described.encode(TEXT).ids


@pytest.mark.parametrize("normalizer", [normalizers.Lowercase(), normalizers.Replace(" ", "")])
def test_a_tokenizer_that_changes_text_is_refused(tmp_path, normalizer):
    write_byte_level(tmp_path, "llama", "PreTrainedTokenizerFast", normalizer)
    with mock.patch.object(model_files, "map_weights") as load, pytest.raises(SystemExit, match="turns 'What is 12"):
        tiny.train("grpo", tmp_path / "run", f"--model {tmp_path}")
    assert not load.called


def write_critic(folder, kind="qwen2", **settings):
    loader = transformers.AutoModelForTokenClassification
    stock = loader.from_pretrained(tiny.write_model(folder, kind, loader=loader, **{"num_labels": 1} | settings))
    for name, weight in stock.named_parameters():
        if name.endswith("bias"):
            weight.data += 0.5
    stock.save_pretrained(folder)
    return stock


def add_weights(folder, *names):
    path = Path(folder, "model.safetensors")
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    save_file(weights | {name: torch.ones(1, 16) for name in names}, path)
    return folder


@pytest.mark.parametrize("base", [common, plain.load()])
@pytest.mark.parametrize(
    ("kind", "settings"), [("qwen2", {}), ("gpt2", {}), ("llama", {"token_classification_bias": False})]
)
def test_a_token_classifier_as_critic_keeps_its_head(tmp_path, base, kind, settings):
    stock = write_critic(tmp_path, kind, **settings)
    setup = common.Setup(tiny.arguments("ppo", tmp_path / "run"), critic=str(tmp_path))
    values = base.predict(base.load_critic(setup, str(tmp_path), None), base.Batch([tiny.group([0, 4], [[5, 6, 7]])]))
    torch.testing.assert_close(values, stock(torch.tensor([[0, 4, 5, 6]])).logits[0, 1:, 0], rtol=0, atol=1e-5)


@pytest.mark.parametrize("head", ["score.weight", "value_head.weight", "v_head.summary.weight", "two labels"])
def test_another_head_is_refused_by_name_before_the_run_begins(tmp_path, head):
    if head == "two labels":
        write_critic(tmp_path, num_labels=2)
    else:
        add_weights(tiny.write_model(tmp_path), head)
    with pytest.raises(SystemExit, match=f"would not be used: .*{head.replace('two labels', 'score.weight')}"):
        tiny.train("ppo", tmp_path / "run", f"--critic-model {tmp_path}")
    assert not (tmp_path / "run").exists()


def test_a_critic_may_leave_other_weights_unused(tmp_path):
    write_critic(tmp_path)
    add_weights(tmp_path, "lm_head.weight", "visual.proj.weight", "mtp.fc.weight", "model.layers.2.eh_proj.weight")
    common.Setup(tiny.arguments("ppo", tmp_path / "run"), critic=str(tmp_path))


@pytest.mark.parametrize("is_classifier", [True, False])
def test_a_stored_run_that_began_with_a_new_head_resumes(tmp_path, is_classifier):
    if is_classifier:
        write_critic(tmp_path, token_classification_bias=False)
    else:
        add_weights(tiny.write_model(tmp_path), "v_head.summary.weight")
    flags = f"--critic-model {tmp_path}"
    with mock.patch.multiple(model_files, is_reward_model=lambda _: False, check_value_head=lambda _: None):
        tiny.train("ppo", tmp_path / "whole", flags)
        tiny.train("ppo", tmp_path / "run", f"{flags} --steps 1")
    tiny.train("ppo", tmp_path / "run", flags)
    assert tiny.outcome(tmp_path / "run") == tiny.outcome(tmp_path / "whole")
