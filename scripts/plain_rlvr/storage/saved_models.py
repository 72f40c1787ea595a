"""Load a run or a checkpoint as a model. The weights are exactly those of that step, read one tensor at a time.

A checkpoint holds only the trained tensors. So it is loaded as a base folder that transformers can read, plus updates
to that folder's weights, which are either full tensors or LoRA adapters.

A run that begins with another run's step keeps that step in its own bases/, since the other run may delete it.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError
from torch import Tensor

from plain_rlvr import source_code
from plain_rlvr.console import require, user_error
from plain_rlvr.storage import atomic, run_config, run_folder
from plain_rlvr.storage.tensor_files import open_tensors

Updates = list[tuple[Path, str]]
"""Checkpoints in the order to apply them, each with the model to take from it: "policy" or "critic"."""
_NAME_THE_BASE = "Name its new place in `scripts/export.py --base-model FOLDER`, and use that export"


def run_of(name: str) -> Path | None:
    """The run folder, if `name` is one or is one of its checkpoints."""
    path = Path(name).expanduser()
    is_checkpoint = path.resolve().match("checkpoints/step_*") and not (path / "config.json").exists()
    run = path.resolve().parent.parent if is_checkpoint else path
    config = run / "config.json"
    return run if config.is_file() and b'"format_version"' in config.read_bytes()[:100] else None


def pin(name: str) -> str:
    """Resolve a run folder to the folder of its newest step. Any other name is returned unchanged."""
    path = Path(name).expanduser()
    if (run := run_of(name)) is None:
        return name
    steps, exported = run_folder.saved_steps(run), atomic.step_of(run / "model")
    if run != path:
        require(path.is_dir(), f"there is no {name}; it may have been pruned. The run has the steps {steps}")
        return name
    if steps and steps[-1] >= (exported or 0):
        return str(run_folder.checkpoint_path(run, steps[-1]))
    require(exported is not None, f"the run in {name} has not saved a step yet")
    return str(run / "model")


def split_commit(name: str) -> tuple[str, str | None]:
    """Split a pinned Hub model, `owner/model@COMMIT`, into its id and its commit. Any other name has no commit."""
    match = re.fullmatch(r"(.+)@([0-9a-f]{40})", name)
    return (match[1], match[2]) if match and not os.path.isdir(name) else (name, None)


def origin(name: str) -> dict[str, Any]:
    """Describe a model for config.json: a folder by a hash of its weights, and a Hub model by its commit.

    A folder that a run may delete or replace also gets `kept`, the place of its copy in the run that uses it.
    """
    name, commit = split_commit(name)
    if commit:
        return {"path": name, "identity": None, "commit": commit}
    path = Path(name).expanduser()
    identity = None
    if (step := atomic.step_of(path)) is not None:
        files = atomic.read_json(path / "manifest.json")["files"]
        checksums = [crc for file, crc in sorted(files.items()) if file.endswith(".safetensors")]
        identity = f"step {step}, {source_code.digest(repr(checksums).encode())[:8]}"
    elif path.is_dir():
        files = sorted([*path.glob("config.json"), *path.glob("*.safetensors"), *path.glob("pytorch_model*.bin")])
        identity = f"files {source_code.digest(b''.join(_excerpt(x) for x in files if os.access(x, os.R_OK)))[:8]}"
    found = {"path": str(path.resolve()) if path.is_dir() else name, "identity": identity}
    if step is not None and any(run_of(str(folder)) for folder in path.resolve().parents[:2]):
        found["kept"] = _kept_as(found)
    return found


def _kept_as(model: dict[str, Any]) -> str:
    """Name the copy of a model within a run, such as bases/step_40_9f3a01bc."""
    return "bases/" + re.sub(r"\W+", "_", str(model["identity"]))


def keep(run: Path, name: str) -> str:
    """Link another run's step, and the saved steps that it builds on, into `run`. Return the copy's folder.

    The copy's trace.json holds the result of `trace`, which would otherwise need the other run's folder.
    """

    def link(folder: str | Path) -> dict[str, Any]:
        model = origin(str(folder))
        if "kept" in model and not (run / model["kept"]).exists():
            atomic.link_folder(Path(model["path"]), run / model["kept"])
        return model

    kept, traces = run.resolve() / link(name)["kept"], {}
    for role in ("policy", "critic"):
        base, updates = trace(name, role)
        traces[role] = link(base), [(link(checkpoint)["kept"], stem) for checkpoint, stem in updates]
    atomic.replace_json(kept / "trace.json", traces)
    return str(kept)


def recorded_origin(run: Path, name: str) -> dict[str, Any]:
    """Find the origin that a launch of `run` recorded for the model `name`. The newest launch wins."""
    config = run_config.read_config(run) if run_of(str(run)) == run else {}
    for launch in [config, *reversed(config.get("earlier", []))]:
        for model in launch.get("origins", {}).values():
            places = [model["path"], run_config.find_path(run, model.get("name", model["path"]))]
            if name == model.get("name") or os.path.realpath(name) in map(os.path.realpath, places):
                return model
    return {}


def find_origin(run: Path, model: dict[str, Any]) -> str:
    """Find a model that `run` recorded: the run's own copy, the commit on the Hub, or else the recorded folder."""
    kept = run.resolve() / _kept_as(model)
    if (kept / "trace.json").exists() or (kept / "config.json").exists():
        return str(kept)
    return f"{model['path']}@{model['commit']}" if "commit" in model else run_config.find_path(run, model["path"])


def _excerpt(path: Path) -> bytes:
    """A megabyte from all over a file. That tells models apart, where reading all of a large one would take minutes."""
    size, block = path.stat().st_size, 2**14
    with path.open("rb") as file:
        return b"".join(os.pread(file.fileno(), block, start) for start in range(0, size, max(block, size // 64)))


def check_intact(
    name: str,
    roles: tuple[str, ...] = ("policy", "critic"),
    base: str | None = None,
    find_damage: atomic.FindDamage = atomic.find_damage,
) -> None:
    """Refuse a model that depends on a damaged checkpoint."""
    for checkpoint in {checkpoint for role in roles for checkpoint, _ in trace(name, role, base)[1]}:
        damage = find_damage(checkpoint)
        require(not damage, f"{checkpoint} is damaged ({damage}); name another of its run's checkpoints")


def trace(name: str, role: str = "policy", base: str | None = None) -> tuple[str, Updates]:
    """The folder or Hub id to load, and the updates to apply. A checkpoint without a critic gives its policy.

    `base` is the model that the run began with, if it is no longer where the run recorded it.
    """
    name = pin(name)
    checkpoint = Path(name).expanduser()
    if checkpoint.parent.name == "bases" and (checkpoint / "trace.json").is_file():  # a copy that `keep` made
        owner = checkpoint.parent.parent
        recorded, steps = atomic.read_json(checkpoint / "trace.json")[role]
        path = find_origin(owner, recorded)
        require(_is_same(path, recorded), f"{name} builds on {path}, which is gone or has changed; restore it")
        return path, [(owner / kept, stem) for kept, stem in steps]
    if (run := run_of(name)) is None:
        return name, []
    stem = role if any(checkpoint.glob(f"{role}*.safetensors")) else "policy"
    try:
        has_adapters = any(".lora_" in tensor for tensor in _open(checkpoint, stem))
        progress = atomic.read_json(checkpoint / "progress.json")
    except (OSError, ValueError, SafetensorError):
        raise user_error(f"{checkpoint} is damaged; name another of its run's checkpoints") from None
    recorded = progress.get("origins", _origins(run))[stem]
    is_on_hub = "origins" in progress and not os.path.isabs(recorded["path"])
    path = _check_base(pin(base), recorded, is_on_hub) if base else find_origin(run, recorded)
    if not has_adapters:
        return trace(path)[0] if base else _architecture(run, stem), [(checkpoint, stem)]
    has_base = bool(base) or _is_same(path, recorded)
    is_exported = (
        stem == "policy" and atomic.step_of(run / "model") == atomic.step_of(checkpoint) and _opens(run / "model")
    )
    if is_exported and not base and (not has_base or atomic.read_json(run / "model/config.json")["dtype"] == "float32"):
        return str(run / "model"), []
    require(has_base, f"{checkpoint} has adapters for {path}, which is gone or has moved on. {_NAME_THE_BASE}")
    folder, updates = trace(path, stem)
    return folder, [*updates, (checkpoint, stem)]


def _is_same(name: str, recorded: dict[str, Any]) -> bool:
    return not _is_gone(name) and recorded["identity"] in (None, origin(name)["identity"])


def _check_base(base: str, recorded: dict[str, Any], is_on_hub: bool) -> str:
    """Refuse a --base-model that is not the recorded model, and return the name to load it by."""
    on_hub = f"{recorded['path']}@{recorded.get('commit')}"
    if "commit" in recorded and base in (recorded["path"], on_hub):
        return on_hub
    identity = recorded.get("snapshot", recorded["identity"])
    require(
        identity or not is_on_hub or base == recorded["path"],
        f"the run recorded nothing to check --base-model {base} by; leave that flag out to use {recorded['path']}",
    )
    require(
        identity in (None, origin(base)["identity"]),
        f"--base-model {base} has other files than {recorded['path']} had when the run began; name a copy of that",
    )
    return base


def updater(updates: Updates, lm: Any) -> Callable[[str, Tensor], Tensor]:
    """A function from the name and value of a weight in the folder to its value after the updates."""
    is_transposed = any(isinstance(module, transformers.Conv1D) for module in lm.modules())

    def plain(name: str) -> str:
        """A weight's name without the parts that differ between a policy, a critic and a LoRA model."""
        return name.removeprefix("lm.").removeprefix(f"{lm.base_model_prefix}.").replace(".base_layer", "")

    files = [{plain(key): (key, file) for key, file in _open(*update).items()} for update in updates]

    def update(name: str, weight: Tensor) -> Tensor:
        name = plain(name)
        if ".lora_" in name:
            return weight
        adapter = [f"{name.removesuffix('weight')}lora_{matrix}.default.weight" for matrix in "BA"]
        for saved in files:
            if name in saved:
                key, file = saved[name]
                weight = file.get_tensor(key)
            elif adapter[0] in saved:
                b, a = (file.get_tensor(key) for key, file in map(saved.__getitem__, adapter))
                weight = weight + ((b @ a).T if is_transposed else b @ a)  # alpha equals the rank
        return weight

    return update


def _architecture(run: Path, stem: str) -> str:
    """A model with the same architecture as the run's. Its weights do not matter, as the checkpoint replaces all."""
    return str(run / "model") if stem == "policy" and _opens(run / "model") else first_model(run, stem)


def first_model(run: Path, stem: str) -> str:
    """The model that a run began with. If that was a checkpoint, one with the same architecture and buffers."""
    path = find_origin(run, _origins(run)[stem])
    if earlier := run_of(path):
        return _architecture(earlier, stem if stem in _origins(earlier) else "policy")
    require(not _is_gone(path), f"the run in {run} began with {path}, which is gone. {_NAME_THE_BASE}")
    return trace(path, stem)[0]


def _is_gone(name: str) -> bool:
    return os.path.isabs(name) and not os.path.exists(name)


def _origins(run: Path) -> dict[str, dict[str, Any]]:
    config = run_config.read_config(run)
    settings = config["settings"]  # all that a run of the first release recorded
    names = {"policy": settings["model"], "critic": settings.get("critic_model") or settings["model"]}
    return config.get("origins") or {role: {"path": name, "identity": None} for role, name in names.items()}


def _open(folder: Path, stem: str) -> dict[str, Any]:
    return open_tensors(sorted(folder.glob(f"{stem}*.safetensors")))


def _opens(model: Path) -> bool:
    """A quick check that an exported model is not truncated."""
    try:
        files = [model / name for name in atomic.read_json(model / "manifest.json")["files"]]
        open_tensors(path for path in files if path.suffix == ".safetensors")
        return all(atomic.read_json(path) is not None for path in files if path.suffix == ".json")
    except (OSError, ValueError, KeyError, SafetensorError):
        return False
