"""An export is the base's folder with the run's weights, sampling settings and stop tokens."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import export
import tiny
from plain_rlvr.model import model_files

pytestmark = pytest.mark.usefixtures("in_files")


def read(path):
    return json.loads(Path(path).read_text())


def patch(path, without=(), **changes):
    path.write_text(json.dumps({key: x for key, x in read(path).items() if key not in without} | changes))


def exports(base, flags=""):
    """Train on `base`, and return the three kinds of export."""
    run, exported = base.parent / "run", base.parent / "exported"
    tiny.train("grpo", run, f"--model {base} --steps 1 --keep-best --eval-every 1 {flags}")
    model = shutil.move(run / "model", base.parent / "final")  # so that export.py reads the base
    export.main(str(run), exported)
    return model, run / "best", exported


@pytest.mark.parametrize("flags", ["", "--lora-rank 2"])
def test_a_wrong_base_model_is_refused(tmp_path, flags):
    tiny.train("grpo", tmp_path / "run", f"--steps 1 {flags}")
    wrong = tiny.write_model(tmp_path / "wrong", initializer_range=0.1)
    for base in (wrong, "org/model", str(tmp_path / "typo")):
        with pytest.raises(SystemExit, match="--base-model .* has other files"):
            export.main(str(tmp_path / "run"), tmp_path / "out", base_model=base)
    assert not (tmp_path / "out").exists()
    export.main(str(tmp_path / "run"), tmp_path / "out", base_model=str(shutil.copytree("model", tmp_path / "copy")))
    torch.testing.assert_close(tiny.tensors(tmp_path / "out"), tiny.tensors(tmp_path / "run/model"), rtol=0, atol=0)


def test_generate_samples_as_the_run_did(tmp_path):
    base = Path(tiny.write_model(tmp_path / "base", vocab_size=80))
    ignored = {"top_k": 3, "top_p": 0.5, "min_p": 0.2, "repetition_penalty": 1.5, "suppress_tokens": [7]}
    patch(base / "generation_config.json", do_sample=True, max_new_tokens=2, temperature=0.1, **ignored)
    ids = torch.tensor([[0, 4, 5]])
    for folder in exports(base, "--temperature 0.7"):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        output = model.generate(ids.repeat(8, 1), output_scores=True, return_dict_in_generate=True)
        torch.testing.assert_close(output.scores[0][0], model(ids).logits[0, -1] / 0.7)
        assert len(output.scores) == 10 and len(output.sequences.unique(dim=0)) > 1
        assert sorted(model.generation_config.eos_token_id) == [1, 2]


def test_the_bases_files_are_copied_without_its_code_and_weights(tmp_path):
    base = Path(tiny.write_model(tmp_path / "base", dtype=torch.bfloat16, attention_dropout=0.1))
    as_in_version_4 = {"rope_theta": 5e5, "torch_dtype": "bfloat16", "transformers_version": "4.45.0"}
    patch(base / "config.json", without=["rope_parameters", "dtype"], **as_in_version_4)
    patch(base / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    expected = read(base / "config.json") | {"dtype": "float32", "torch_dtype": "float32"}
    patch(base / "config.json", auto_map={"AutoModelForCausalLM": "own.Model", "AutoConfig": "own.Config"})
    (base / "custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        (base / name).write_text("raise RuntimeError('the code in a model folder was executed')")
    (base / "consolidated.pth").write_text("other weights")
    (base / "special_tokens_map.json").write_text('{"pad_token": "</s>"}')
    copied = {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"}
    for folder in exports(base):
        assert read(folder / "config.json") == expected
        assert all((folder / name).read_bytes() == (base / name).read_bytes() for name in copied)
        others = {path.name for path in folder.iterdir()} - copied - {"manifest.json", "evaluation.json"}
        assert others == {"config.json", "generation_config.json", "model.safetensors"}


@pytest.mark.parametrize("flags", ["", "--chat-template dialogue.jinja"])
def test_the_chat_template_is_the_runs(tmp_path, flags):
    base, tokenizer = Path(tiny.write_model(tmp_path / "base")), tiny.tokenizer()
    tokenizer.chat_template = {"default": "{{ messages[0].content }}", "tool_use": "+{{ messages[0].content }}"}
    tokenizer.save_pretrained(base)
    for folder in exports(base, flags):
        found = transformers.AutoTokenizer.from_pretrained(folder).chat_template
        assert found == (tiny.DIALOGUE_TEMPLATE if flags else tokenizer.chat_template)


def test_a_multimodal_models_text_config_keeps_its_keys(tmp_path):
    tiny.write_multimodal(tmp_path / "base", "mistral3")
    text = read(tmp_path / "base/config.json")["text_config"]
    del text["rope_parameters"]
    patch(tmp_path / "base/config.json", text_config=text | {"rope_theta": 5e5})
    for folder in exports(tmp_path / "base"):
        assert read(folder / "config.json")["rope_theta"] == 5e5
        assert model_files.locate(str(folder)).config().rope_parameters["rope_theta"] == 5e5
