"""Write and read checkpoints and the trained model. All ranks write, and a folder gets its name only once complete."""

import dataclasses
import json
import math
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from plain_rlvr.console import require, user_error
from plain_rlvr.data.cells import ChatFormat
from plain_rlvr.distributed.ranks import Ranks
from plain_rlvr.model import model_files
from plain_rlvr.model.model import Model
from plain_rlvr.rollout.task import Task
from plain_rlvr.settings import Args
from plain_rlvr.storage import atomic, run_config, run_folder, saved_models, tensor_files

_Checksums = dict[str, str]
_Check = Callable[[], None]
_TOKENIZER_FILES = """
    tokenizer*.json tokenizer.model* *.model *.tiktoken tekken.json vocab.json vocab.txt merges.txt
    added_tokens.json special_tokens_map.json chat_template.jinja
"""


def save(
    run: Path, step: int, files: dict[str, Any], models: Iterable[Model], ranks: Ranks, require_lock: _Check
) -> None:
    """Write the weights that change, their optimizer state, and each value in `files` as NAME.json."""

    def write(folder: Path) -> _Checksums:
        for name, value in files.items():
            if ranks.rank == 0 and value:
                tensor_files.save_nested(value, folder / f"{name}.json")
        checksums: _Checksums = {}
        for model in _changing(models):
            tensors = tensor_files.training_state(model.changing_weights(), model.optimizer if model.trains else None)
            checksums |= tensor_files.save(tensors, folder, model.name)
        return checksums

    _write_atomically(run_folder.checkpoint_path(run, step), step, write, ranks, require_lock)


def load(run: Path, step: int, models: Iterable[Model]) -> dict[str, Any]:
    """Read what `save` wrote back into the models, and return its files "progress" and, if there is one, "backlog"."""
    folder = run_folder.checkpoint_path(run, step)
    for model in _changing(models):
        optimizer = model.optimizer if model.trains else None
        tensor_files.load_training_state(folder, model.name, model.changing_weights(), optimizer)
    paths = filter(Path.exists, [folder / "progress.json", folder / "backlog.json"])
    return {path.stem: tensor_files.load_nested(path) for path in paths}


def inspect_on_first_rank(ranks: Ranks, inspect: Callable[[atomic.FindDamage], Any]) -> Any:
    """Rank 0 runs `inspect`, with a `find_damage` for which each rank reads some files. All get its JSON result."""

    def check_together(files: Sequence[Any]) -> list[str | None]:
        ranks.gather({"files": files})
        return ranks.share_out(atomic.check_files, files)

    if ranks.rank == 0:
        result = inspect(lambda folder: atomic.find_damage(folder, check_together))
        return ranks.gather({"result": result})[0]["result"]
    while "files" in (message := ranks.gather(None)[0]):
        ranks.share_out(atomic.check_files, message["files"])
    return message["result"]


def restore_state(state: dict[str, Any], saved: dict[str, Any]) -> None:
    """A tensor that the script has put into `run.state` is filled in place, so other names for it stay valid."""
    for name, value in saved.items():
        own = state.get(name)
        if isinstance(own, torch.Tensor) and isinstance(value, torch.Tensor):
            require(
                own.shape == value.shape,
                f"run.state[{name!r}] has the shape {list(own.shape)}, but {list(value.shape)} in the checkpoint; "
                "restore what its shape depends on, or choose another --out",
            )
            own.detach().copy_(value)
        else:
            state[name] = value


def export(run: Path, step: int, policy: Model, args: Args, task: Task, require_lock: _Check) -> None:
    """Write model/, and adapter/ under LoRA, for `from_pretrained`."""

    def write_adapter(folder: Path) -> _Checksums:
        in_base = model_files.locate(args.model).saved_name
        if policy.ranks.rank == 0:
            config = dataclasses.replace(policy.network.lm.peft_config["default"], task_type="CAUSAL_LM")
            config.target_modules = [in_base(name) for name in policy.adapters]
            config.save_pretrained(folder)
        weights = (
            ("base_model.model." + in_base(name.removeprefix("lm.")).replace(".default", ""), weight)
            for name, weight in policy.trained_weights().items()
        )
        return tensor_files.save(weights, folder, "adapter_model", file_bytes=math.inf)

    if args.lora_rank:
        _write_atomically(run / "adapter", step, write_adapter if policy.here else None, policy.ranks, require_lock)
    export_policy(run / "model", step, policy, args, task, require_lock, notes={})


def export_policy(
    path: Path, step: int, policy: Model, args: Args, task: Task, require_lock: _Check, notes: dict[str, Any]
) -> None:
    """Write the merged policy, with `notes` as evaluation.json if there are any."""
    dtype = getattr(torch, args.save_dtype)

    def write(folder: Path) -> _Checksums:
        if policy.ranks.rank == 0:
            _describe_model(folder, model_files.locate(args.model), policy.network.lm, task.chat, dtype, vars(args))
            if notes:
                (folder / "evaluation.json").write_text(json.dumps(notes, indent=2))
        return tensor_files.save(policy.saved_weights(dtype), folder, "model")

    _write_atomically(path, step, write if policy.here else None, policy.ranks, require_lock)


def export_saved(name: str, out: Path, dtype_name: str, base_model: str | None = None) -> int:
    """Write the policy of a run or checkpoint to a new folder, and return its step. It streams the tensors."""
    if (run := saved_models.run_of(name)) is None:
        raise user_error(f"{name} is neither a run folder nor one of its checkpoints")
    require(not out.exists() or (out.is_dir() and not any(out.iterdir())), f"{out} exists; give a new folder")
    name, dtype = saved_models.pin(name), getattr(torch, dtype_name)
    saved_models.check_intact(name, ("policy",), base_model)
    files = model_files.locate(name, base=base_model)
    lm, step = model_files.map_weights(files), atomic.step_of(Path(name).expanduser()) or 0
    update = saved_models.updater(files.updates, lm)

    def weights() -> Iterator[tuple[str, torch.Tensor]]:
        for key, weight in tensor_files.named_state(lm).items():
            tensor = update(key, weight.detach())
            tensor = tensor.to(dtype) if isinstance(weight, torch.nn.Parameter) else tensor
            require(tensor.isfinite().all(), f"{key} in {name} is not finite; export an earlier checkpoint")
            yield key, tensor

    record, out = run_config.read_config(run), out.resolve()
    chat = ChatFormat(record.get("chat_template", "auto"))
    with atomic.explaining_write_errors(out):
        temporary = atomic.begin(out)
        _describe_model(temporary, files, lm, chat, dtype, record["settings"])
        atomic.commit(out, step, tensor_files.save(model_files.as_saved(lm, weights()), temporary, "model"))
    return step


def _describe_model(
    folder: Path, files: model_files.ModelFiles, lm: Any, chat: ChatFormat, dtype: torch.dtype, settings: dict[str, Any]
) -> None:
    """Write all of a model's files but its weights.

    The base's files are copied and patched. Saved anew, they would be misread by an older transformers that reads the
    base: version 4 would miss `rope_theta`, for example.
    """
    tokenizer, config = files.tokenizer(), atomic.read_json(files.local_folder() / "config.json")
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
    path, templates = folder / "tokenizer_config.json", "additional_chat_templates"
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


def _changing(models: Iterable[Model]) -> list[Model]:
    return [model for model in models if model.here and (model.trains or model.moves)]


def _write_atomically(
    path: Path, step: int, write: Callable[[Path], _Checksums] | None, ranks: Ranks, require_lock: _Check
) -> None:
    """Let the ranks write into a temporary folder, which then becomes `path`. A rank with nothing to write waits."""
    with atomic.explaining_write_errors(path, require_lock):
        temporary = Path(ranks.gather(ranks.rank == 0 and str(atomic.begin(path)))[0])
        checksums = ranks.gather(write(temporary) if write else {})
        if ranks.rank == 0:
            require_lock()
            atomic.commit(path, step, {file: crc for part in checksums for file, crc in part.items()})
