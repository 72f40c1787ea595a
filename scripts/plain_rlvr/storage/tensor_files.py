"""Weights and optimizer state as safetensors files that do not depend on the number of ranks.

Files hold full tensors under their names, and reading one runs no code.
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from plain_rlvr.console import require, user_error
from plain_rlvr.storage import atomic

_TENSOR, _ITEMS = "$tensor", "$items"


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's shard, which is the full tensor unless FSDP2 has sharded it."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def shard_index(tensor: Tensor) -> Any:
    """The index of `local_shard` in the full tensor. FSDP2 splits the first dimension as torch.chunk does."""
    if not isinstance(tensor, DTensor):
        return ...
    first = tensor.device_mesh.get_local_rank() * -(-len(tensor) // tensor.device_mesh.size())
    return slice(first, first + len(local_shard(tensor)))


def full_tensor(tensor: Tensor) -> Tensor:
    """Under FSDP2 this is an all-gather, so all ranks must ask for the same tensors in the same order."""
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def named_state(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and persistent buffers themselves, with tied ones under their first name only."""
    first_names = dict(module.named_parameters()) | dict(module.named_buffers())
    return {name: tensor for name, tensor in module.state_dict(keep_vars=True).items() if name in first_names}


def save(tensors: Iterable[tuple[str, Tensor]], folder: Path, stem: str, file_bytes: float = 2**31) -> dict[str, str]:
    """Write tensors in the Hugging Face layout, and return the checksums of the files that this rank wrote.

    All ranks of the default group go through the same tensors. They take turns to keep one file's worth, and then
    write at the same time, so no rank holds more than one file.
    """
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    written: list[Path] = []
    index: dict[str, str] = {}
    kept: dict[str, Tensor] = {}

    def flush(name: str | None = None) -> None:
        if kept:
            written.append(folder / (name or index[next(iter(kept))]))
            _save_file(kept, written[-1])
            kept.clear()

    number = size = total_size = 0
    for name, tensor in tensors:
        if size >= file_bytes:
            number, size = number + 1, 0
            if number % ranks == 0:
                flush()
        tensor = full_tensor(tensor)
        if number % ranks == rank:
            kept[name] = tensor.cpu().contiguous()
        index[name] = f"{stem}-{number:05}.safetensors"
        size, total_size = size + tensor.nbytes, total_size + tensor.nbytes
    flush(None if number else f"{stem}.safetensors")
    if number and rank == 0:
        written.append(folder / f"{stem}.safetensors.index.json")
        written[-1].write_text(json.dumps({"metadata": {"total_size": total_size}, "weight_map": index}, indent=2))
    return {path.name: atomic.sync_and_checksum(path) for path in written}


def snapshot(value: Any) -> Any:
    """A copy of a script's state that `save_nested` can write. What it could not write is refused at once."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, dict):
        items = [(snapshot(key), snapshot(item)) for key, item in value.items()]
        return dict(items) if all(isinstance(key, str) for key in value) else {_ITEMS: items}  # JSON's keys are text
    if isinstance(value, list | tuple):
        return list(map(snapshot, value))
    value = value.item() if isinstance(value, np.generic) else value
    is_json = isinstance(value, str | int | float | None)
    require(is_json, f"run.state can hold JSON values and tensors, not {type(value).__name__}")
    return value


def save_nested(value: Any, path: Path) -> None:
    """Write JSON values with CPU tensors among them. The tensors go to a safetensors file beside the JSON file."""
    tensors: dict[str, Tensor] = {}

    def extract(tensor: Tensor) -> dict[str, str]:
        tensors[key := str(len(tensors))] = tensor.clone(memory_format=torch.contiguous_format)  # none may share memory
        return {_TENSOR: key}

    path.write_text(json.dumps(value, indent=2, default=extract))
    if tensors:
        _save_file(tensors, path.with_suffix(".safetensors"))


def load_nested(path: Path) -> Any:
    """What `save_nested` was given, with lists for tuples."""
    files = open_tensors(filter(Path.exists, [path.with_suffix(".safetensors")]))

    def rebuild(found: dict[str, Any]) -> Any:
        if _ITEMS in found:
            return {tuple(key) if isinstance(key, list) else key: item for key, item in found[_ITEMS]}
        return files[found[_TENSOR]].get_tensor(found[_TENSOR]).clone() if _TENSOR in found else found

    return json.loads(path.read_bytes(), object_hook=rebuild)


def _save_file(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from None


def training_state(weights: dict[str, Tensor], optimizer: Optimizer | None) -> Iterator[tuple[str, Tensor]]:
    """Each weight as NAME, followed by its optimizer state as NAME:KEY."""
    for name, weight in weights.items():
        yield name, weight
        for key, value in optimizer.state.get(weight, {}).items() if optimizer else ():
            yield f"{name}:{key}", torch.as_tensor(value)


def load_training_state(folder: Path, stem: str, weights: dict[str, Tensor], optimizer: Optimizer | None) -> None:
    """Read what `training_state` gave back into place. Each rank reads only its own shard."""
    saved = open_tensors(sorted(folder.glob(f"{stem}*.safetensors")))
    shapes = {name: file.get_slice(name).get_shape() for name, file in saved.items()}
    # Older checkpoints hold no buffers, which then stay as --model has them.
    weights = {name: x for name, x in weights.items() if name in saved or isinstance(x, nn.Parameter)}
    wanted = {name: list(weight.shape) for name, weight in weights.items()}
    if wanted != {name: shape for name, shape in shapes.items() if ":" not in name}:
        raise user_error(
            f"the {stem} in {folder} has other weights than this run's; "
            "restore its --model and --lora-rank, or choose another --out"
        )
    for name, weight in weights.items():
        _read_shard(saved[name], name, weight)
    if optimizer is None:
        return
    for name in (name for name in saved if ":" in name):
        weight_name, _, key = name.partition(":")
        file, weight = saved[name], weights[weight_name]
        if shapes[name] == wanted[weight_name]:
            optimizer.state[weight][key] = torch.zeros_like(weight)
            _read_shard(file, name, optimizer.state[weight][key])
        else:
            optimizer.state[weight][key] = file.get_tensor(name).clone()
    optimizer.load_state_dict(optimizer.state_dict())  # puts step counters on the device where the optimizer wants them


def open_tensors(paths: Iterable[Path]) -> dict[str, Any]:
    """Each tensor's name, and the open file that holds it."""
    files = [safe_open(path, "pt") for path in paths]
    return {name: file for file in files for name in file.keys()}  # noqa: SIM118 (not a dict)


def _read_shard(file: Any, name: str, tensor: Tensor) -> None:
    if (shard := local_shard(tensor)).numel():
        shard.copy_(file.get_slice(name)[shard_index(tensor)] if shard.dim() else file.get_tensor(name))
