"""The record of a step: its sampler calls, its annotations, and probes of its gradients and weights.

docs/replay.md has the format. Recording only reads, so it changes no result.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from plain_rlvr import source_code
from plain_rlvr.console import require
from plain_rlvr.distributed.ranks import Ranks
from plain_rlvr.model import probes
from plain_rlvr.rollout.monitor import Call, Monitor
from plain_rlvr.storage import atomic, tensor_files
from plain_rlvr.storage.run_folder import RunFolder, record_path


class Recorder:
    """Watches a step on every rank. `models` are those of `common`, or those of `reference.py`."""

    def __init__(self, ranks: Ranks, models: Mapping[str, Any], monitor: Monitor) -> None:
        self._ranks, self._models, self._monitor = ranks, models, monitor
        self._calls: dict[str, list[Call]] = {}
        self._annotations: dict[str, Tensor] = {}
        self._pieces: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)  # places in N, and their values
        self._probes: dict[str, list[Tensor]] = defaultdict(list)
        self._clipped: set[str] = set()

    def begin_run(self) -> None:
        """Keep the sampler calls before the first step for every record, since every launch makes them again."""
        self._calls["before the run"] = self._monitor.take_calls()

    def begin_step(self) -> None:
        self._calls["before the step"] = self._monitor.take_calls()
        self._probe_weights("before")

    def annotate(self, name: str, values: Tensor, micro: Any) -> None:
        require(isinstance(values, Tensor) and values.dim() == 1, f"run.annotate needs a 1-D tensor for {name!r}")
        if micro is None:
            self._annotations[name] = values.detach().to("cpu", copy=True)
            return
        tokens = len(micro.places)
        require(len(values) == tokens, f"the annotation {name!r} has {len(values)} values for {tokens} tokens")
        self._pieces[name].append((micro.places, values.detach().clone()))

    def before_clipping(self, model: Any) -> None:
        self._probe_gradient(model)
        self._clipped.add(model.name)

    def before_update(self, optimizer: Any, *_: Any) -> None:
        """Probe the gradient from an optimizer's hook, if the script has not clipped and so has not had it probed."""
        for model in self._models.values():
            if getattr(model, "optimizer", None) is optimizer:
                if model.name not in self._clipped:
                    self._probe_gradient(model)
                self._clipped.discard(model.name)

    def end_step(self, batch: Any) -> dict[str, Any]:
        """Return the record, as JSON values and CPU tensors. All ranks call this, and get the same."""
        self._probe_weights("after")
        calls = self._monitor.take_calls()
        numbers = {id(response["ids"]): number for number, response in enumerate(_responses(calls))}
        probed = self._add_up({name: torch.stack(rows) for name, rows in self._probes.items()})
        record = {
            "calls": self._calls | {"in the step": calls},
            "batch": [numbers.get(id(response.ids)) for response in batch.responses],
            "annotations": self._finish_annotations(len(batch), int(batch.lengths.sum())),
            "probes": {name: x.sqrt() if name.endswith("/norms") else x for name, x in probed.items()},
            "weights": self._weights_digest(),
        }
        self._annotations = {}
        self._pieces.clear()
        self._probes.clear()
        return record

    def _weights(self) -> dict[str, list[Tensor]]:
        """List the weights that can change, in the order of their names, for each model on this rank."""
        weights: dict[str, list[Tensor]] = {}
        for name, model in self._models.items():
            if model.here and (model.trains or model.moves):
                tensors = model.changing_weights()
                weights[name] = [tensors[key] for key in sorted(tensors) if isinstance(tensors[key], nn.Parameter)]
        return weights

    def _probe_weights(self, moment: str) -> None:
        for name, weights in self._weights().items():
            self._probes[f"{name}/{moment}"] = [probes.entries(weights, self._ranks.pool_rank)]

    def _probe_gradient(self, model: Any) -> None:
        gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in self._weights()[model.name]]
        squares = probes.sum_of_squares(gradients, self._ranks.pool_rank)
        self._probes[f"{model.name}/gradients"].append(probes.entries(gradients, self._ranks.pool_rank))
        self._probes[f"{model.name}/norms"].append(torch.tensor(squares, dtype=torch.float64))

    def _weights_digest(self) -> str:
        """Hash each model's checksum. The shards' checksums add up, so the layout makes no difference."""
        rank = self._ranks.pool_rank
        checksums = {name: probes.checksum(weights, rank) for name, weights in self._weights().items()}
        totals: dict[str, int] = defaultdict(int)
        for of_rank in self._ranks.gather(checksums):
            for name, checksum in of_rank.items():
                totals[name] = (totals[name] + checksum) % 2**64
        return source_code.digest_json(dict(sorted(totals.items())))

    def _finish_annotations(self, responses: int, tokens: int) -> dict[str, Tensor]:
        """Join the micro-batches' annotations over all ranks.

        A token that was annotated several times gets the mean, or true if any value was. One that never was gets NaN,
        or false.
        """
        for name, values in self._annotations.items():
            shapes = f"{len(values)} values, and the step's batch has {responses} responses and {tokens} tokens"
            require(len(values) in (responses, tokens), f"the annotation {name!r} has {shapes}")
        joined = {}
        for name, pieces in self._pieces.items():
            places, values = (torch.cat(column).cpu() for column in zip(*pieces, strict=True))
            require((places < tokens).all(), f"the annotation {name!r} is of another batch than run.end_step's")
            if values.dtype == torch.bool:
                joined[name] = torch.zeros(tokens, dtype=torch.bool).index_fill_(0, places[values], True)
            else:
                sum_and_count = torch.stack([values.float(), torch.ones(len(values))])
                joined[name] = torch.zeros(2, tokens).index_add_(1, places, sum_and_count)
        merged = {name: x if x.dtype == torch.bool else x[0] / x[1] for name, x in self._add_up(joined).items()}
        return self._annotations | merged

    def _add_up(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Sum each named tensor over the ranks. A rank that lacks one adds zeros."""
        kinds: dict[str, Any] = {name: [x.shape, str(x.dtype).removeprefix("torch.")] for name, x in tensors.items()}
        for of_rank in self._ranks.gather(kinds):
            kinds |= of_rank
        totals = {}
        for name, (shape, dtype) in sorted(kinds.items()):
            x = tensors[name] if name in tensors else torch.zeros(shape, dtype=getattr(torch, dtype))
            totals[name] = self._ranks.sum(x.int()).bool() if dtype == "bool" else self._ranks.sum(x)
        return totals


def _responses(calls: list[Call]) -> list[dict[str, Any]]:
    return [response for call in calls for group in call["groups"] for response in group["responses"]]


def digests(record: dict[str, Any]) -> dict[str, str]:
    """Make a short hash for each stage of a step, in the order of the stages."""
    calls = record["calls"]["in the step"]
    prompts: list[Tensor] = []
    for call in calls:
        for group in call["groups"]:
            prompts += [group[name] for name in ("prompt_ids", "prefix_ids") if name in group]
    tokens, scores = [], []
    for response in _responses(calls):
        tokens += [response["ids"], *(reply[1] for reply in response["replies"])]
        scores.append([response["result"]["score"], response["result"]["correct"]])
    return {
        "prompts": _digest(prompts),
        "tokens": _digest(tokens),
        "scores": source_code.digest_json(scores),
        "weights": record["weights"],
    }


def _digest(token_ids: Iterable[Tensor]) -> str:
    total = hashlib.sha256()
    for ids in token_ids:
        total.update(f"{len(ids)}:".encode() + ids.int().numpy().tobytes())
    return total.hexdigest()[:16]


def write(run: RunFolder, step: int, record: dict[str, Any], keep: bool) -> None:
    """Add a step's digests to the log, and with `keep` write all of its record."""
    if not run.is_writer:
        return
    if keep:
        _write_folder(run, record_path(run.path, step), step, record)
    run.append("digests.jsonl", step, [digests(record)])


def write_evaluation(run: RunFolder, step: int, calls: list[Call]) -> None:
    """Add an evaluation's groups to its step's record, if that is kept. A later launch may be the one that does so."""
    if run.is_writer and record_path(run.path, step).exists():
        sets = {call["arguments"]: call["groups"] for call in calls if call["name"] == "evaluation_sets"}
        _write_folder(run, record_path(run.path, step) / "evaluation", step, {"sets": sets})


def _write_folder(run: RunFolder, folder: Path, step: int, record: dict[str, Any]) -> None:
    with run.writing(folder):
        unfinished = atomic.begin(folder)
        (unfinished / "launch.json").write_text(str(run.launch_number))
        tensor_files.save_nested(record, unfinished / "record.json")
        atomic.commit(folder, step, {})
