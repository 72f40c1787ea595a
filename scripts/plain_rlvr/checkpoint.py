"""Write and read checkpoints and the trained model. All ranks write, and a folder gets its name only once whole."""

import copy
import dataclasses
import json
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from plain_rlvr import model_files, run_folder, tensor_files
from plain_rlvr.model import Model
from plain_rlvr.ranks import Ranks
from plain_rlvr.settings import Args
from plain_rlvr.task import Task

_Checksums = dict[str, str]


def save(run: Path, step: int, progress: dict[str, Any], models: Iterable[Model], ranks: Ranks) -> None:
    """Write the trained weights, their optimizer state, and `progress`, which holds JSON values."""

    def write(folder: Path) -> _Checksums:
        if ranks.rank == 0:
            (folder / "progress.json").write_text(json.dumps(progress, indent=2))
        checksums: _Checksums = {}
        for model in _trained(models):
            tensors = tensor_files.training_state(model.trained_weights(), model.optimizer)
            checksums |= tensor_files.save(tensors, folder, model.name)
        return checksums

    _write_whole(run_folder.checkpoint_path(run, step), step, write, ranks)


def load(run: Path, step: int, models: Iterable[Model]) -> dict[str, Any]:
    """Read what `save` wrote back into the models, and return its `progress`."""
    folder = run_folder.checkpoint_path(run, step)
    for model in _trained(models):
        tensor_files.load_training_state(folder, model.name, model.trained_weights(), model.optimizer)
    return json.loads((folder / "progress.json").read_bytes())


def export(run: Path, step: int, policy: Model, args: Args, task: Task) -> None:
    """Write model/, and adapter/ under LoRA, for `from_pretrained`."""
    dtype, is_first = getattr(torch, args.save_dtype), policy.ranks.rank == 0

    def write_adapter(folder: Path) -> _Checksums:
        in_base = model_files.name_in_checkpoint(args.model)
        if is_first:
            base = model_files.resolve_model(args.model)
            config = dataclasses.replace(policy.lora_config, base_model_name_or_path=base, task_type="CAUSAL_LM")
            config.target_modules = [in_base(name) for name in policy.adapters]
            config.save_pretrained(folder)
        weights = (
            ("base_model.model." + in_base(name.removeprefix("lm.")).replace(".default", ""), weight)
            for name, weight in policy.trained_weights().items()
        )
        return tensor_files.save(weights, folder, "adapter_model", file_bytes=math.inf)

    def write_model(folder: Path) -> _Checksums:
        if is_first:
            generation = copy.deepcopy(policy.network.lm.generation_config)
            generation.eos_token_id = task.stop_ids
            generation.to_json_file(folder / "generation_config.json")
            config = model_files.load_config(args.model)
            config.dtype, config.tie_word_embeddings = dtype, policy.network.lm.config.tie_word_embeddings
            config.save_pretrained(folder)
            tokenizer = copy.copy(task.tokenizer)
            if task.chat.template not in ("auto", "none"):
                tokenizer.chat_template = task.chat.template
            tokenizer.save_pretrained(folder)
        return tensor_files.save(((name, x.to(dtype)) for name, x in policy.merged_weights()), folder, "model")

    if args.lora_rank:
        _write_whole(run / "adapter", step, write_adapter if policy.here else None, policy.ranks)
    _write_whole(run / "model", step, write_model if policy.here else None, policy.ranks)


def _trained(models: Iterable[Model]) -> list[Model]:
    return [model for model in models if model.here and model.trains]


def _write_whole(path: Path, step: int, write: Callable[[Path], _Checksums] | None, ranks: Ranks) -> None:
    """Let the ranks write into a folder set aside, which then becomes `path`. A rank with nothing to write waits."""
    with run_folder.explaining_write_errors(path):
        aside = Path(ranks.gather(ranks.rank == 0 and str(run_folder.begin(path)))[0])
        checksums = ranks.gather(write(aside) if write else {})
        if ranks.rank == 0:
            run_folder.commit(path, step, {file: crc for part in checksums for file, crc in part.items()})
