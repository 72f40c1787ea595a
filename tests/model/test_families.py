"""Multimodal checkpoints, mixtures of experts and models with buffers train, and are saved whole."""

import json
import re
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import common
import export
import tiny
from helpers import write_with_buffers
from plain_rlvr.storage import atomic

pytestmark = pytest.mark.usefixtures("in_files")
IDS = torch.tensor([[0, 4, 5, 6, 7, 8]])


@pytest.mark.parametrize(("script", "flags"), [("ppo", ""), ("grpo", "--lora-rank 2")])
@pytest.mark.parametrize("kind", tiny.MULTIMODAL)
def test_a_multimodal_checkpoint(tmp_path, kind, script, flags):
    whole = tiny.write_multimodal(tmp_path / "model", kind)
    flags += f" --model {tmp_path}/model --prompts-per-step 1"
    with tiny.recording() as record:
        metrics = tiny.train(script, tmp_path / "run", f"{flags} --lr 1e-2")
    response = record["batches"][0].responses[0]
    expected, _ = tiny.stock_logprobs(whole, response.prompt_ids.tolist(), response.ids.tolist())
    torch.testing.assert_close(response.sampler_logprobs, expected, rtol=0, atol=1e-4)
    assert max(row["sampler/logprob_gap"] for row in metrics) < 1e-4

    trained, info = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/model", output_loading_info=True)
    assert not any(info.values()) and (trained(IDS).logits - whole(IDS).logits).abs().max() > 0.01
    if "lora" in flags:
        loader = transformers.AutoModelForImageTextToText if kind == "mistral3" else transformers.AutoModelForCausalLM
        adapted = peft.PeftModel.from_pretrained(loader.from_pretrained(tmp_path / "model"), tmp_path / "run/adapter")
        torch.testing.assert_close(adapted(IDS).logits, trained(IDS).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("dense_layers", [[], [0]])
def test_lora_on_a_mixture_of_experts(tmp_path, capsys, dense_layers):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "mlp_only_layers": dense_layers}
    folder = tiny.write_model(tmp_path / "model", "qwen3_moe", **experts)
    metrics = tiny.train("grpo", tmp_path / "run", f"--model {folder} --lora-rank 2 --lr 3e-2 --steps 3")
    assert "experts frozen" in capsys.readouterr().err and max(row["sampler/logprob_gap"] for row in metrics) < 1e-4
    base, merged = (transformers.AutoModelForCausalLM.from_pretrained(x) for x in (folder, tmp_path / "run/model"))
    before, after = base(IDS).logits, peft.PeftModel.from_pretrained(base, tmp_path / "run/adapter")(IDS).logits
    torch.testing.assert_close(merged(IDS).logits, after, rtol=0, atol=1e-4)
    assert (after - before).abs().max() > 0.01


def assert_holds(folder, source):
    """The same names, shapes and values as `save_pretrained` wrote."""
    torch.testing.assert_close(tiny.tensors(folder), tiny.tensors(source), rtol=0, atol=0)


def assert_every_role_is(name, stock, out, flags):
    setup = common.Setup(tiny.arguments("ppo", out, f"{flags} --model {name}"), reference=True, critic=str(name))
    policy, batch = common.load_policy(setup, torch.optim.AdamW), common.Batch([tiny.group([0, 4], [[5, 6, 7]])])
    for model in (policy, common.load_reference(setup)):
        expected = tiny.stock_logprobs(stock, [0, 4], [5, 6, 7])[0]
        torch.testing.assert_close(common.predict(model, batch), expected, rtol=0, atol=1e-5)
    critic = common.load_critic(setup, str(name), None).network.lm
    torch.testing.assert_close(critic(IDS)[0], stock.base_model(IDS)[0], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "flags"), [("gemma4_text", "--lora-rank 2"), ("glm4_moe", ""), ("mixtral", "--lora-rank 2")]
)
def test_exports_are_what_save_pretrained_writes(tmp_path, kind, flags):
    base, run = tmp_path / "base", tmp_path / "run"
    stock = write_with_buffers(base, kind)
    tiny.train("grpo", run, f"--model {base} {flags} --lr 0 --steps 1 --prompts-per-step 1 --keep-best --eval-every 1")
    export.main(str(run), tmp_path / "exported")
    for folder in (run / "model", run / "best", tmp_path / "exported"):
        assert_holds(folder, base)
    assert_every_role_is(run, stock, tmp_path / "next", flags)


def test_the_weights_for_vllm_are_what_save_pretrained_writes(tmp_path):
    write_with_buffers(tmp_path, "glm4_moe")
    policy = common.load_policy(common.Setup(tiny.arguments("grpo", tmp_path / "run", f"--model {tmp_path}")), None)
    given = dict(policy.saved_weights(torch.float32))
    torch.testing.assert_close(given, load_file(tmp_path / "model.safetensors"), rtol=0, atol=0)


def test_a_checkpoint_keeps_its_buffers_unrounded_without_its_base(tmp_path):
    base, run = tmp_path / "base", tmp_path / "run"
    stock = write_with_buffers(base, "gemma4_text")
    tiny.train("grpo", run, f"--model {base} --lr 0 --steps 1 --prompts-per-step 1 --save-dtype bfloat16")
    shutil.rmtree(base)
    torch.testing.assert_close(tiny.load_weights(str(run)).state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("flags", ["", "--lora-rank 2"])
def test_a_run_saved_without_buffers_gets_them_from_its_base(tmp_path, flags):
    base, run = tmp_path / "base", tmp_path / "run"
    stock, own = write_with_buffers(base, "gemma4_text"), f"--model {base} {flags} --lr 0 --prompts-per-step 1"
    tiny.train("grpo", run, f"{own} --steps 1")
    for path in (run / "model/model.safetensors", run / "checkpoints/step_1/policy.safetensors"):
        save_file({name: x.clone() for name, x in load_file(path).items() if "layer_scalar" not in name}, path)
        checksums = {path.name: atomic.sync_and_checksum(path)}
        (path.parent / "manifest.json").write_text(json.dumps({"step": 1, "files": checksums}))
    assert_every_role_is(run, stock, tmp_path / "next", flags)
    export.main(str(run), tmp_path / "exported")
    assert_holds(tmp_path / "exported", base)
    with pytest.raises(SystemExit, match="lacks buffers.*export it again"):
        tiny.load_weights(str(shutil.copytree(run / "model", tmp_path / "copy")))
    tiny.train("grpo", run, own)
    assert_holds(run / "model", base)


def test_the_advice_on_a_peft_folder_gives_the_adapted_model(tmp_path):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("model"), config)
    adapted.save_pretrained(tmp_path / "adapter")
    with pytest.raises(SystemExit, match="is a peft adapter") as refusal:
        tiny.train("grpo", tmp_path / "run", f"--model {tmp_path}/adapter")
    exec(re.search("`(.*)`", str(refusal.value))[1].replace("'merged'", repr(str(tmp_path / "merged"))))
    torch.testing.assert_close(tiny.load_weights(str(tmp_path / "merged"))(IDS).logits, adapted(IDS).logits)
