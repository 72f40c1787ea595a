"""The numerical part of `common`, written a second time as plainly as it can be. It defines what `common` must compute.

One process, fp32, the unmodified transformers model, one response at a time and whole logits. To run a step of any run
on it, with that run's own script:

    python scripts/replay.py RUN --reference

It borrows the flags and the reading of a model's files, and nothing that computes. Shapes: B responses, N tokens of all
responses laid end to end, T tokens of one response, V vocabulary.
"""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn

from plain_rlvr.model import model_files
from plain_rlvr.storage import saved_models

# fmt: off
__all__ = [
    "loss_weights", "gae", "whiten", "explained_variance", "deal", "evaluation_metrics",
    "Batch", "MicroBatch", "micro_batches", "predict", "Model", "load_policy", "load_reference", "load_critic",
]
# fmt: on

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


# ---- Loss aggregation and advantages ----


def loss_weights(lengths: Tensor, rows: Tensor, mode: str, max_new_tokens: float) -> Tensor:
    """The loss over `rows` is the sum, over each response i among them, of weights[i] times its tokens' losses."""
    counts = [int(lengths[row]) for row in rows]
    tokens, responses = sum(counts), sum(count > 0 for count in counts)
    weights = torch.zeros(len(lengths), dtype=torch.float64)
    for row, count in zip(rows, counts, strict=True):
        if count > 0:
            denominators = {
                "token-mean": tokens,
                "seq-mean-token-mean": responses * count,
                "seq-mean-token-sum": responses,
                "seq-mean-token-sum-norm": len(rows) * max_new_tokens,
            }
            weights[row] = 1 / denominators[mode]
    return weights


def gae(rewards: Tensor, values: Tensor, lengths: Tensor, gamma: float, lam: float | Tensor) -> Tensor:
    """Within each response, backwards: δ_t = r_t + γ V_{t+1} − V_t and A_t = δ_t + γλ A_{t+1}, from 0 at its end."""
    advantages, start = torch.zeros_like(values), 0
    for row, length in enumerate(lengths.tolist()):
        response_lam = float(lam[row] if isinstance(lam, Tensor) and lam.numel() > 1 else lam)
        next_value = advantage = 0.0
        for t in reversed(range(start, start + length)):
            delta = float(rewards[t]) + gamma * next_value - float(values[t])
            advantage = delta + gamma * response_lam * advantage
            advantages[t], next_value = advantage, float(values[t])
        start += length
    return advantages


def whiten(x: Tensor) -> Tensor:
    if len(x) < 2:
        return torch.zeros_like(x)
    centred = x - x.sum() / len(x)
    return centred / (centred.square().sum() / (len(x) - 1) + 1e-8).sqrt()


def explained_variance(values: Tensor, returns: Tensor) -> Tensor:
    total, left = (float((x - x.mean()).square().mean()) for x in (returns, returns - values))
    return torch.tensor(1 - left / total if total > 1e-10 else math.nan)


def deal(sizes: Sequence[int], parts: int) -> list[list[int]]:
    """The largest item goes to the lightest part, and so on. Then the best swaps even the loads, to within 1%."""
    items = range(len(sizes))
    owner: dict[int, int] = {}

    def loads() -> list[int]:
        return [sum(sizes[item] for item in owner if owner[item] == part) for part in range(parts)]

    for item in sorted(items, key=lambda item: -sizes[item]):
        owner[item] = loads().index(min(loads()))
    while len(sizes) > parts and max(load := loads()) > 1.01 * min(load):
        gains = {  # half of what swapping the two would take from the sum of squared loads
            (a, b): (sizes[a] - sizes[b]) * (load[owner[a]] - load[owner[b]] - sizes[a] + sizes[b])
            for a in items
            if load[owner[a]] in (min(load), max(load))
            for b in items
        }
        a, b = max(gains, key=gains.__getitem__)
        if gains[a, b] <= 0:
            break
        owner[a], owner[b] = owner[b], owner[a]
    return [[item for item in items if owner[item] == part] for part in range(parts)]


def evaluation_metrics(groups: list[list[Any]]) -> dict[str, float]:
    responses, k = [response for group in groups for response in group], len(groups[0])
    accuracies = [sum(response.correct == 1 for response in group) / k for group in groups]
    metrics = {
        f"avg@{k}": statistics.fmean(accuracies),
        "stderr": statistics.stdev(accuracies) / math.sqrt(len(groups)) if len(groups) > 1 else math.nan,
        f"pass@{k}": statistics.fmean(accuracy > 0 for accuracy in accuracies),
        "score": statistics.fmean(response.score for response in responses),
        "finished": statistics.fmean(not response.truncated for response in responses),
        "response_length": statistics.fmean(len(response.ids) for response in responses),
        "problems": len(groups),
    }
    all_wrong = [1.0] * len(groups)  # for each problem, the chance that every response drawn so far is wrong
    for drawn in range(1, k):
        for problem, group in enumerate(groups):
            wrong_left = sum(response.correct != 1 for response in group) - (drawn - 1)
            all_wrong[problem] *= wrong_left / (k - (drawn - 1))
        if drawn.bit_count() == 1:  # a power of two
            metrics[f"pass@{drawn}"] = 1 - statistics.fmean(all_wrong)
    if failed := statistics.fmean(response.result.status in ("error", "timeout") for response in responses):
        metrics |= {"failed": failed, "upper_bound": statistics.fmean(accuracies) + failed}
    if any(response.result.extracted is not None or response.result.status == "no_answer" for response in responses):
        winners = []
        for group in groups:
            votes = Counter(x.vote for x in group if x.vote is not None)
            for answer, _ in votes.most_common(1):  # of equals, the one that was sampled first
                winners.append(next(x for x in group if x.vote == answer))
        metrics[f"maj@{k}"] = sum(winner.correct == 1 for winner in winners) / len(groups)
    return metrics


# ---- Batches ----


class Batch:
    def __init__(self, groups: list[list[Any]]) -> None:
        self.responses = responses = [response for group in groups for response in group]
        self.lengths = torch.tensor([len(x.ids) for x in responses], dtype=torch.int64)
        self.prompt_lengths = torch.tensor([len(x.prompt_ids) for x in responses], dtype=torch.int64)
        self.scores = torch.tensor([x.score for x in responses], dtype=torch.float32)
        self.correct = torch.tensor([x.correct for x in responses], dtype=torch.float32)
        self.truncated = torch.tensor([x.truncated for x in responses], dtype=torch.bool)
        self.on_policy = torch.tensor([x.on_policy for x in responses], dtype=torch.bool)
        context = [len(x.prefix_ids) + sum(len(reply.ids) for reply in x.replies) for x in responses]
        used = [x.limit if x.truncated else len(x.ids) + more for x, more in zip(responses, context, strict=True)]
        self.lengths_with_replies = torch.tensor(used, dtype=torch.int64)
        self.sampler_logprobs = torch.tensor([number for x in responses for number in x.sampler_logprobs.tolist()])
        self.group_sizes = torch.tensor([len(group) for group in groups], dtype=torch.int64)
        turns = [turn for response in responses for turn in turns_of(response)]
        self.turn_lengths = torch.tensor([length for length, _ in turns], dtype=torch.int64)
        self.turn_rewards = torch.tensor([reward for _, reward in turns])
        self.token_rewards = torch.tensor([x for length, reward in turns for x in [0.0] * (length - 1) + [reward]])

    def __len__(self) -> int:
        return len(self.responses)


def turns_of(response: Any) -> list[tuple[int, float]]:
    """Each turn's number of tokens, and its reward: what an `Env` gave, and for the last one the rest of the score."""
    turns, start, rest = [], 0, float(response.score)
    for number, reply in enumerate(response.replies):
        given = response.earned[number] if response.earned and response.result.status in ("ok", "no_answer") else None
        turns.append((reply.after - start, given["score"] if given else 0.0))
        start, rest = reply.after, rest - turns[-1][1]
    return [*turns, (len(response.ids) - start, rest)]


class MicroBatch:
    """One response."""

    def __init__(self, batch: Batch, row: int) -> None:
        self.row, self.response, self.lengths = row, batch.responses[row], batch.lengths[row : row + 1]
        self.places = int(batch.lengths[:row].sum()) + torch.arange(len(self.response.ids))  # [T], among the N

    def select(self, per_token: Tensor) -> Tensor:
        return per_token[self.places].to(DEVICE)

    def repeat(self, per_response: Tensor) -> Tensor:
        return torch.stack([per_response[self.row]] * len(self.places)).to(DEVICE)

    def aggregate(self, losses: Tensor, weights: Tensor) -> Tensor:
        return losses.sum() * weights[self.row].to(losses)


def micro_batches(model: "Model", batch: Batch, rows: Tensor) -> Iterator[MicroBatch]:
    return (MicroBatch(batch, row) for row in rows.tolist())


@torch.no_grad()
def predict(model: "Model", batch: Batch, rows: Tensor | None = None, *, entropy: bool = False) -> Any:
    outputs, entropies = torch.zeros(2, int(batch.lengths.sum()))
    for micro in micro_batches(model, batch, torch.arange(len(batch)) if rows is None else rows):
        if model.name == "critic":
            outputs[micro.places] = model.values(micro).cpu()
        else:
            outputs[micro.places], entropies[micro.places] = (x.cpu() for x in model.logprobs(micro))
    return (outputs, entropies) if entropy else outputs


# ---- Models ----


class Model(nn.Module):
    """A policy or reference is a language model. A critic is such a model's backbone, and a linear head."""

    here = True

    def __init__(self, run: Any, name: str, source: str, make_optimizer: Callable | None, moves: bool = False) -> None:
        super().__init__()
        self.run, self.name, self.trains, self.moves = run, name, make_optimizer is not None, moves
        files = model_files.locate(run.pinned.get(source, source), "critic" if name == "critic" else "policy")
        lm = model_files.map_weights(files)  # from_pretrained, in the dtype of the files
        self.lm = lm.base_model if name == "critic" else lm
        torch.manual_seed(run.args.seed)  # for the new head, and then the adapters
        if name == "critic":
            trained_head = getattr(lm, "score", None) or getattr(lm, "classifier", None)
            self.value_head = trained_head or new_head(lm.config.hidden_size)
        read_trained = saved_models.updater(files.updates, lm)  # if `source` is a checkpoint of another run
        for key, tensor in [*self.named_parameters(), *self.named_buffers()]:
            tensor.data = read_trained(key, tensor.data).clone()
        self.requires_grad_(self.trains)
        if self.trains and run.args.lora_rank:
            add_adapters(self.lm, run.args.lora_rank)
        self.to(DEVICE, torch.float32).eval()  # no dropout
        if make_optimizer:
            self.optimizer = make_optimizer([weight for weight in self.parameters() if weight.requires_grad])
            self.first_rates = [group["lr"] for group in self.optimizer.param_groups]
            self.zero_grad()
        run.models[name] = self

    def forward(self, response: Any) -> Tensor:
        """The logits or hidden states at the position before each sampled token, from the whole dialogue."""
        dialogue, before = response.prompt_ids.tolist() + response.prefix_ids.tolist(), []
        replies = {reply.after: reply.ids.tolist() for reply in response.replies}
        for t, token in enumerate(response.ids.tolist()):
            dialogue += replies.get(t, [])
            before.append(len(dialogue) - 1)
            dialogue.append(token)
        return self.lm(torch.tensor([dialogue[:-1]], device=DEVICE))[0][0, before]

    def logprobs(self, micro: MicroBatch) -> tuple[Tensor, Tensor]:
        logprobs = (self(micro.response) / self.run.args.temperature).log_softmax(-1)  # [T, V]
        return logprobs[range(len(logprobs)), micro.response.ids.tolist()], -(logprobs.exp() * logprobs).sum(-1)

    def values(self, micro: MicroBatch) -> Tensor:
        return self.value_head(self(micro.response))[:, 0]

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def clip_grad_norm(self, max_norm: float) -> Tensor:
        self.run.recorder.before_clipping(self)
        norm = nn.utils.clip_grad_norm_(self.parameters(), max_norm or math.inf)
        self.run.log(f"{self.name}/grad_norm", norm)
        return norm

    def zero_grad(self, set_to_none: bool = False) -> None:
        """An update on no response has the gradient 0, so AdamW's momentum still moves the weights."""
        for weight in filter(lambda weight: weight.requires_grad, self.parameters()):
            weight.grad = torch.zeros_like(weight)

    def set_lr(self, lr: float) -> None:
        unit = next(filter(None, self.first_rates), None)
        for group, first in zip(self.optimizer.param_groups, self.first_rates, strict=True):
            group["lr"] = lr * (first / unit) if unit else lr

    @torch.no_grad()
    def update_from(self, other: "Model", rate: float = 1.0) -> None:
        for name, weight in self.lm.named_parameters():
            owner, _, attribute = name.rpartition(".")
            layer = other.lm.get_submodule(owner)
            target = getattr(layer, attribute)
            if attribute == "weight" and isinstance(layer, peft.tuners.lora.LoraLayer):
                target = target + layer.get_delta_weight("default")
            weight += rate * (target - weight)

    def changing_weights(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad or self.moves}


def new_head(hidden_size: int) -> nn.Linear:
    head = nn.Linear(hidden_size, 1)
    nn.init.normal_(head.weight, std=0.01 / math.sqrt(hidden_size))
    nn.init.zeros_(head.bias)
    return head


def add_adapters(lm: Any, rank: int) -> None:
    """LoRA with alpha = rank, on every linear layer but the output head. A mixture of experts keeps its MLPs frozen."""
    layers = {name: x for name, x in lm.named_modules() if isinstance(x, nn.Linear | transformers.Conv1D)}
    has_experts = any("expert" in name and weight.dim() == 3 for name, weight in lm.named_parameters())
    frozen = ("gate_proj", "up_proj", "down_proj") if has_experts else ()
    names = [name for name, x in layers.items() if x is not lm.get_output_embeddings() and not name.endswith(frozen)]
    is_transposed = any(isinstance(layer, transformers.Conv1D) for layer in layers.values())
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="|".join(names), fan_in_fan_out=is_transposed)
    peft.inject_adapter_in_model(config, lm)


def load_policy(setup: Any, make_optimizer: Callable | None) -> Model:
    return Model(setup, "policy", setup.args.model, make_optimizer)


def load_reference(setup: Any, source: str | None = None) -> Model:
    """`source`, or the one model that was named to `Run`, or the policy as it began."""
    source = source or (setup.references[0] if len(setup.references) == 1 else setup.args.model)
    earlier = sum(name.endswith("reference") for name in setup.models)
    name = f"{earlier + 1}-reference" if earlier else "reference"
    return Model(setup, name, source, None, moves=setup.moving_reference and source == setup.args.model)


def load_critic(setup: Any, source: str, make_optimizer: Callable) -> Model:
    return Model(setup, "critic", source, make_optimizer)


def load_checkpoint(models: Iterable[Model], folder: Path) -> None:
    """A model's files hold each weight that changes as NAME, and that weight's optimizer state as NAME:KEY."""
    for model in models:
        saved = {key: x for file in folder.glob(f"{model.name}*.safetensors") for key, x in load_file(file).items()}
        for name, weight in model.changing_weights().items():
            weight.detach().copy_(saved[name])
            if state := {key.partition(":")[2]: x.clone() for key, x in saved.items() if key.startswith(f"{name}:")}:
                model.optimizer.state[weight] = state
        if model.trains:
            model.optimizer.load_state_dict(model.optimizer.state_dict())  # moves the state to the weights' device
