"""What stands in for `common.Run` and `common.Sampler` while a script trains recorded steps again."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import psutil
import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from plain_rlvr.console import require, say, user_error
from plain_rlvr.data.cells import Problem
from plain_rlvr.distributed import devices
from plain_rlvr.model import model_files
from plain_rlvr.replay import comparison
from plain_rlvr.replay.comparison import Finding
from plain_rlvr.replay.replayable import RecordedRun, Span
from plain_rlvr.rollout import monitor, options
from plain_rlvr.rollout.response import Group, Response, from_plain
from plain_rlvr.rollout.task import Task
from plain_rlvr.settings import Args
from plain_rlvr.storage import tensor_files
from plain_rlvr.storage.run_folder import RunFolder
from plain_rlvr.train import checkpoint
from plain_rlvr.train.setup import Setup

_COPIES_OF_LOGITS = 6  # that the reference's forward and backward pass hold at once


@dataclass
class Replay:
    """One replay: what to do, and what came of it."""

    recorded: RecordedRun
    span: Span
    scratch: Path
    reference: ModuleType | None = None
    """reference.py, if the script runs on that."""
    saves: bool = False
    """Write a checkpoint of the last step to `scratch`."""
    findings: list[Finding] = field(default_factory=list)
    unequal_steps: list[int] = field(default_factory=list)
    """Those after which the weights' digest is not the recorded one."""


class Finished(BaseException):
    """Ends the script after the last step. No handler of the script's is meant for it."""


class ReplayRun(Setup):
    """Has no folder, engine or reward. It records each step again, and compares that with the run's record."""

    replay: Replay

    def __init__(
        self,
        args: Args,
        reference: bool | str | Sequence[str] = False,
        critic: str | None = None,
        critic_ranks: int = 0,
        moving_reference: bool = False,
    ) -> None:
        self._launch = self.replay.span.launches[-1]
        own, critic_ranks = copy.copy(args), 0 if self.replay.reference else critic_ranks
        vars(own).update(self._machine_settings(), eval_every=0, keep_best=False, out=str(self.replay.recorded.path))
        super().__init__(own, reference, critic, critic_ranks, moving_reference)
        # The script keeps the settings that it ran with, but whatever it writes itself must not reach the run.
        args.max_prompt_tokens, args.out = own.max_prompt_tokens, str(self.replay.scratch)
        self.args, self.monitor.has_steps = args, True
        require(
            self.task.train and self.task.train.fingerprint == self._launch["contents"]["--data"],
            f"--data {args.data} no longer gives the run's problems; restore it, or see CHANGELOG.md",
        )
        self._step, self._record = self.replay.span.start, self.replay.recorded.read(self.replay.span.start + 1)
        self._calls = list(self._record["calls"]["before the run"])
        self._logprob_gaps: list[Tensor] = []
        if self.replay.reference:
            self._require_memory()

    def steps(self, sampler: Any) -> Iterator[int]:
        if folder := self.replay.span.checkpoint:
            self._restore(tensor_files.load_nested(folder / "progress.json")["state"])
            if self.replay.reference:
                self.replay.reference.load_checkpoint(self.models.values(), folder)
            else:
                checkpoint.load(folder.parents[1], self._step, self.models.values())
        self.recorder.begin_run()
        with register_optimizer_step_pre_hook(self.recorder.before_update):
            while True:  # until `end_step` ends the script
                step, self._calls, self._logprob_gaps = self._step + 1, list(self._record["calls"]["in the step"]), []
                self.recorder.begin_step()
                yield step
                require(self._step == step, f"the script did not end step {step}")

    def end_step(self, sampler: Any, batch: Any) -> None:
        replay, recorded = self.replay, self._record
        self._step += 1
        require(not self._calls, f"step {self._step} disagrees: the script left out {_describe(self._calls[:1])}")
        found = self.recorder.end_step(batch)
        self.monitor.end_step(batch.responses)
        self.metrics.collect(self.ranks)
        if found["weights"] != replay.recorded.digests[self._step]["weights"]:
            replay.unequal_steps.append(self._step)
        if self._step == replay.span.start + 1:
            replay.findings += comparison.starting_weights(recorded, found)
        if self._step < replay.span.last:
            say(f"step {self._step} is replayed")
            self._record = replay.recorded.read(self._step + 1)
            self._calls = list(self._record["calls"]["before the step"])
            return
        limits = comparison.LIMITS[self._launch["layout"]["compute_dtype"]]
        if len(gaps := torch.cat([torch.zeros(0), *self._logprob_gaps])):
            replay.findings.append(Finding("sampler's log-probs", float(gaps.mean()), limits.logprobs, "per token"))
        replay.findings += comparison.stages(recorded, found, limits, replay.recorded.usual_norm)
        if replay.saves:
            files = {"progress": {"state": tensor_files.snapshot(self.state)}}
            checkpoint.write(RunFolder(replay.scratch), self._step, files, self.models.values(), self.ranks)
        raise Finished

    def stop(self, message: str) -> NoReturn:
        raise user_error(f"step {self._step + 1} disagrees: the script stopped, saying: {message}")

    def close(self) -> None:
        """There is nothing to close."""

    def next_call(self, name: str, arguments: Any = None, **more: Any) -> dict[str, Any]:
        """The record of the sampler call that the script is making."""
        made = {"name": name, "arguments": arguments, **more}
        require(
            self._calls and made.items() <= self._calls[0].items(),
            f"step {self._step + 1} disagrees: the script calls {_describe([made])}, where the run called "
            f"{_describe(self._calls[:1]) or 'nothing more'}",
        )
        return self._calls.pop(0)

    def check_logprobs(self, groups: list[Group]) -> None:
        """Hold the sampler to the plain model, on the tokens that the present weights drew."""
        if reference := self.replay.reference:
            for response in (x for group in groups for x in group if x.on_policy and x.stale_tokens < len(x.ids)):
                logprobs = reference.predict(self.models["policy"], reference.Batch([[response]]))
                self._logprob_gaps.append((logprobs - response.sampler_logprobs)[response.stale_tokens :].abs())

    def _load_task(self, args: Args) -> Task:
        return Task(args, launch=self._launch, replays=True)

    def _machine_settings(self) -> dict[str, Any]:
        settings = {"engine": "torch", "vllm_args": "", "tensor_parallel": None, "offload": False, "skip_checks": True}
        if self.replay.reference:
            plain = {"nproc": 1, "parallel": "ddp", "compute_dtype": "float32", "activation_checkpointing": False}
            return settings | plain | {"micro_batch_tokens": 1}
        return settings | self._launch["layout"] | {"nproc": self._launch["ranks"]}

    def _require_memory(self) -> None:
        groups = [group for call in self._record["calls"]["in the step"] for group in call["groups"]]
        responses = [x for group in groups for x in from_plain(group, Problem("", None, {}), self.args.max_new_tokens)]
        lengths = [len(x.prompt_ids) + x.length_with_replies for x in responses]
        logits = max(lengths, default=0) * model_files.locate(self.args.model).config().vocab_size
        needed = self.plan.training_bytes + 4 * _COPIES_OF_LOGITS * logits
        free = devices.free_bytes() or psutil.virtual_memory().available
        require(
            needed <= free,
            f"--reference would need about {needed / devices.GIB:.0f} GiB on one device, and {free / devices.GIB:.0f} "
            "are free; check the same script and flags with a smaller --model or --max-new-tokens",
        )


class RecordedSampler:
    """Answers each call with what the run's sampler returned."""

    def __init__(self, run: ReplayRun) -> None:
        require(isinstance(run, ReplayRun), "the script samples outside its run, which is not recorded")
        assert run.task.train is not None
        self._run, self.problems = run, run.task.train.problems
        self.tokenizer = run.task.tokenizer

    @contextmanager
    def awake(self) -> Iterator[None]:
        yield
        self._run.monitor.end_sampling(self._run.next_call("awake")["logprob_gap"])

    def rollout(
        self, prompts: int | Sequence[Problem], *, prefixes: Any = None, log: bool = True, **settings: Any
    ) -> list[Group]:
        chosen = options.of_call(self._run.args, self._run.task, prompts, prefixes, **settings)
        call = self._run.next_call("rollout", monitor.describe_prompts(prompts), settings=chosen.describe())
        problems = prompts if isinstance(prompts, Sequence) else [self.problems[x["problem"]] for x in call["groups"]]
        groups = self._groups(call, problems)
        self._run.state.update(call["counters"])
        self._run.monitor.add(prompts, chosen, groups, log)
        self._run.check_logprobs(groups)
        return groups

    def from_texts(self, problems: Sequence[Problem], texts: Sequence[options.TextOrIds]) -> list[Response]:
        given = options.responses_from(self._run.args, self._run.task, problems, texts)
        call = self._run.next_call("from_texts", monitor.describe_texts(given))
        responses = [response for (response,) in self._groups(call, problems)]
        self._run.monitor.add_texts(responses)
        return responses

    def evaluation_sets(self) -> Iterator[tuple[str, list[Group]]]:
        for name in self._run.replay.span.launches[-1]["task"]["evaluation_sets"]:
            call = self._run.next_call("evaluation_sets", name)
            groups = self._groups(call, [Problem(**x, chat=self._run.task.chat) for x in call["problems"]])
            self._run.monitor.add_evaluation(name, groups)
            yield name, groups

    def record(self, response: Response) -> dict[str, Any]:
        return self._run.task.as_text(response)

    def _groups(self, call: dict[str, Any], problems: Sequence[Problem]) -> list[Group]:
        limit = self._run.args.max_new_tokens
        return [from_plain(group, problem, limit) for group, problem in zip(call["groups"], problems, strict=True)]


def _describe(calls: list[dict[str, Any]]) -> str:
    return "".join(
        f"sampler.{x['name']}({'' if x['arguments'] is None else x['arguments']})"[:200]
        + (f" with {x['settings']}" if "settings" in x else "")
        for x in calls
    )
