"""Write the trained policy as a folder for `from_pretrained`: model/, best/ and adapter/, or any saved step."""

import dataclasses
import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from plain_rlvr.console import require, user_error
from plain_rlvr.data.cells import ChatFormat
from plain_rlvr.model import model_files
from plain_rlvr.model.model import Model
from plain_rlvr.rollout.task import Task
from plain_rlvr.settings import Args
from plain_rlvr.storage import atomic, run_config, saved_models, tensor_files
from plain_rlvr.storage.run_folder import RunFolder
from plain_rlvr.train.checkpoint import writing_together

_TOKENIZER_FILES = """
    tokenizer*.json tokenizer.model* *.model *.tiktoken tekken.json vocab.json vocab.txt merges.txt
    added_tokens.json special_tokens_map.json chat_template.jinja
"""


def write_model(
    run: RunFolder, name: str, step: int, policy: Model, args: Args, task: Task, notes: dict[str, Any]
) -> None:
    """Write the policy, with any adapters merged, to the run's folder `name`. Any `notes` become evaluation.json."""
    dtype = getattr(torch, args.save_dtype)
    with writing_together(run, run.path / name, step, policy.ranks) as (folder, checksums):
        if policy.ranks.rank == 0:
            _describe_model(folder, model_files.locate(args.model), policy.network.lm, task.chat, dtype, vars(args))
            if notes:
                (folder / "evaluation.json").write_text(json.dumps(notes, indent=2))
        if policy.here:
            checksums |= tensor_files.save(policy.saved_weights(dtype), folder, "model")


def write_adapter(run: RunFolder, step: int, policy: Model, args: Args) -> None:
    """Write the LoRA weights to adapter/, under the names that peft expects on the base model."""
    name_in_base = model_files.locate(args.model).saved_name
    with writing_together(run, run.path / "adapter", step, policy.ranks) as (folder, checksums):
        if policy.ranks.rank == 0:
            config = dataclasses.replace(policy.network.lm.peft_config["default"], task_type="CAUSAL_LM")
            config.target_modules = [name_in_base(name) for name in policy.adapters]
            config.save_pretrained(folder)
        if policy.here:
            weights = []
            for name, weight in policy.trained_weights().items():
                name = name_in_base(name.removeprefix("lm.")).replace(".default", "")
                weights.append((f"base_model.model.{name}", weight))
            checksums |= tensor_files.save(weights, folder, "adapter_model", file_bytes=math.inf)


def write_saved(name: str, out: Path, dtype_name: str, base_model: str | None = None) -> int:
    """Write the policy of a run or checkpoint to a new folder, and return its step. It streams the tensors."""
    if (run := saved_models.run_of(name)) is None:
        raise user_error(f"{name} is neither a run folder nor one of its checkpoints")
    require(not out.exists() or (out.is_dir() and not any(out.iterdir())), f"{out} exists; give a new folder")
    name = saved_models.pin(name)
    dtype = getattr(torch, dtype_name)
    saved_models.check_intact(name, ("policy",), base_model)
    files = model_files.locate(name, base=base_model)
    lm = model_files.map_weights(files)
    step = atomic.step_of(Path(name).expanduser()) or 0
    update = saved_models.updater(files.updates, lm)

    def weights() -> Iterator[tuple[str, torch.Tensor]]:
        for key, weight in tensor_files.named_state(lm).items():
            tensor = update(key, weight.detach())
            tensor = tensor.to(dtype) if isinstance(weight, torch.nn.Parameter) else tensor
            require(tensor.isfinite().all(), f"{key} in {name} is not finite; export an earlier checkpoint")
            yield key, tensor

    config = run_config.read_config(run)
    out = out.resolve()
    chat = ChatFormat(config.get("chat_template", "auto"))
    with atomic.explaining_write_errors(out):
        temporary = atomic.begin(out)
        _describe_model(temporary, files, lm, chat, dtype, config["settings"])
        atomic.commit(out, step, tensor_files.save(model_files.as_saved(lm, weights()), temporary, "model"))
    return step


def _describe_model(
    folder: Path, files: model_files.ModelFiles, lm: Any, chat: ChatFormat, dtype: torch.dtype, settings: dict[str, Any]
) -> None:
    """Write all of a model's files but its weights.

    The base's files are copied and patched. Saved anew, they would be misread by an older transformers that reads the
    base: version 4 would miss `rope_theta`, for example.
    """
    tokenizer = files.tokenizer()
    config = atomic.read_json(files.local_folder() / "config.json")
    if files.is_multimodal:
        text = json.loads(files.config().to_json_string())
        config = text | config.get("text_config", {}) | {"architectures": text["architectures"]}
    if files.is_multimodal or lm.config.tie_word_embeddings != files.config().tie_word_embeddings:
        config["tie_word_embeddings"] = lm.config.tie_word_embeddings
    config["dtype"] = config["torch_dtype"] = str(dtype).removeprefix("torch.")
    for key in ("auto_map", "transformers_weights"):  # they name code and weights that are not copied
        config.pop(key, None)
    atomic.replace_json(folder / "config.json", config)
    generation = {
        "bos_token_id": lm.generation_config.bos_token_id,
        "pad_token_id": lm.generation_config.pad_token_id,
        "eos_token_id": files.stop_ids(tokenizer, chat),
        "max_new_tokens": settings["max_new_tokens"],
        "do_sample": True,
        "temperature": settings["temperature"],
        "top_p": 1.0,
        "top_k": 0,  # transformers' default is 50
    }
    atomic.replace_json(folder / "generation_config.json", generation)
    _copy_tokenizer(files.local_folder(), folder, tokenizer, chat)


def _copy_tokenizer(base: Path, folder: Path, tokenizer: Any, chat: ChatFormat) -> None:
    """Copy the tokenizer's files, with the run's --chat-template, and without a class name that misreads them."""
    for pattern in {*_TOKENIZER_FILES.split(), *tokenizer.vocab_files_names.values()}:
        for path in base.glob(pattern):
            shutil.copyfile(path, folder / path.name)
    path = folder / "tokenizer_config.json"
    templates = "additional_chat_templates"
    config = atomic.read_json(path) if path.exists() else {}
    patched = {key: value for key, value in config.items() if key != "auto_map"}
    if chat.template not in ("auto", "none"):
        patched["chat_template"] = chat.template
        (folder / "chat_template.jinja").write_text(chat.template, encoding="utf-8")
    elif (base / templates).is_dir():
        shutil.copytree(base / templates, folder / templates, copy_function=shutil.copyfile)
    if model_files.round_trip_mistake(transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)):
        patched |= tokenizer.special_tokens_map | {"tokenizer_class": "PreTrainedTokenizerFast"}
    if patched != config:
        atomic.replace_json(path, patched)
