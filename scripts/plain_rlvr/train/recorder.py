"""The record of a step: its sampler calls, its annotations, and probes of its gradients and weights.

docs/replay.md has the format. Recording only reads, so it changes no result.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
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
        """Calls before the first step are made again by every launch, so every record has them."""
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
        """An optimizer's hook, for a script that does not clip."""
        for model in self._models.values():
            if getattr(model, "optimizer", None) is optimizer:
                if model.name not in self._clipped:
                    self._probe_gradient(model)
                self._clipped.discard(model.name)

    def end_step(self, batch: Any) -> dict[str, Any]:
        """The record, as JSON values and CPU tensors. All ranks call this, and get the same."""
        self._probe_weights("after")
        calls = self._monitor.take_calls()
        numbers = {id(x["ids"]): number for number, x in enumerate(_responses(calls))}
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
        """Of each model on this rank that can change, the weights in the order of their names."""
        changing = {name: x.changing_weights() for name, x in self._models.items() if x.here and (x.trains or x.moves)}
        return {
            name: [own[key] for key in sorted(own) if isinstance(own[key], nn.Parameter)]
            for name, own in changing.items()
        }

    def _probe_weights(self, moment: str) -> None:
        for name, weights in self._weights().items():
            self._probes[f"{name}/{moment}"] = [probes.entries(weights, self._ranks.pool_rank)]

    def _probe_gradient(self, model: Any) -> None:
        gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in self._weights()[model.name]]
        squares = probes.sum_of_squares(gradients, self._ranks.pool_rank)
        self._probes[f"{model.name}/gradients"].append(probes.entries(gradients, self._ranks.pool_rank))
        self._probes[f"{model.name}/norms"].append(torch.tensor(squares, dtype=torch.float64))

    def _weights_digest(self) -> str:
        parts = self._ranks.gather(
            {name: probes.checksum(x, self._ranks.pool_rank) for name, x in self._weights().items()}
        )
        names = sorted(set().union(*parts))
        return source_code.digest_json({name: sum(part.get(name, 0) for part in parts) % 2**64 for name in names})

    def _finish_annotations(self, responses: int, tokens: int) -> dict[str, Tensor]:
        """A token annotated several times gets the mean, or true if any was. One that never was gets NaN, or false."""
        for name, values in self._annotations.items():
            shapes = f"{len(values)} values, and the step's batch has {responses} responses and {tokens} tokens"
            require(len(values) in (responses, tokens), f"the annotation {name!r} has {shapes}")
        own = {}
        for name, pieces in self._pieces.items():
            places, values = (torch.cat(column).cpu() for column in zip(*pieces, strict=True))
            require((places < tokens).all(), f"the annotation {name!r} is of another batch than run.end_step's")
            if values.dtype == torch.bool:
                own[name] = torch.zeros(tokens, dtype=torch.bool).index_fill_(0, places[values], True)
            else:
                sum_and_count = torch.stack([values.float(), torch.ones(len(values))])
                own[name] = torch.zeros(2, tokens).index_add_(1, places, sum_and_count)
        merged = {name: x if x.dtype == torch.bool else x[0] / x[1] for name, x in self._add_up(own).items()}
        return self._annotations | merged

    def _add_up(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Each name's sum over the ranks that have it."""
        kinds = self._ranks.gather(
            {name: [x.shape, str(x.dtype).removeprefix("torch.")] for name, x in tensors.items()}
        )
        totals = {}
        for name, (shape, dtype) in sorted({name: kind for own in kinds for name, kind in own.items()}.items()):
            own = tensors[name] if name in tensors else torch.zeros(shape, dtype=getattr(torch, dtype))
            totals[name] = self._ranks.sum(own.int()).bool() if dtype == "bool" else self._ranks.sum(own)
        return totals


def _responses(calls: list[Call]) -> list[dict[str, Any]]:
    return [response for call in calls for group in call["groups"] for response in group["responses"]]


def digests(record: dict[str, Any]) -> dict[str, str]:
    """A short hash for each stage of a step, in the order of the stages."""
    calls = record["calls"]["in the step"]
    groups, responses = [group for call in calls for group in call["groups"]], _responses(calls)
    return {
        "prompts": _digest(group[name] for group in groups for name in ("prompt_ids", "prefix_ids") if name in group),
        "tokens": _digest(ids for x in responses for ids in (x["ids"], *(reply[1] for reply in x["replies"]))),
        "scores": source_code.digest_json([[x["result"]["score"], x["result"]["correct"]] for x in responses]),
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
        folder = record_path(run.path, step)
        with run.writing(folder):
            unfinished = atomic.begin(folder)
            (unfinished / "launch.json").write_text(str(run.launch_number))
            tensor_files.save_nested(record, unfinished / "record.json")
            atomic.commit(folder, step, {})
    run.append("digests.jsonl", step, [digests(record)])
