"""The steps of a run: when to evaluate, log, save and stop. A resumed run equals an unbroken one."""

import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from tqdm import tqdm

from plain_rlvr import source_code
from plain_rlvr.console import require, say, warn
from plain_rlvr.data.templates import read_template
from plain_rlvr.distributed import devices, launch, machine
from plain_rlvr.rollout.response import UNSCORED
from plain_rlvr.settings import Args
from plain_rlvr.storage import atomic, resume, run_config, run_folder, tensor_files
from plain_rlvr.train import checkpoint, evaluation, progress, recorder
from plain_rlvr.train.evaluation import Evaluator
from plain_rlvr.train.setup import Setup


@dataclass
class _Snapshot:
    """All but the weights of the last finished step. It lasts only as long as the weights are that step's."""

    progress: dict[str, Any]
    backlog: dict[str, Any] | None
    updates_from: int  # the calls of `update_from` until then
    was_tried: bool = False  # whether saving it has been tried


class Run(Setup):
    """A set-up with a run folder: it counts the steps, evaluates, logs, saves and resumes. Rank 0 keeps the folder."""

    can_resume = True

    def __init__(
        self,
        args: Args,
        reference: bool | str | Sequence[str] = False,
        critic: str | None = None,
        critic_ranks: int = 0,
        moving_reference: bool = False,
    ) -> None:
        require(args.data, "--data is empty; name a file, a folder or a Hub id")
        run_config.require_no_secret(args)
        defining_file = resume.script_file(args)
        name, args.out = Path(defining_file or "run").stem, resume.folder_name(args)
        resume.keep_recorded(args)  # for settings that were made in Python
        super().__init__(args, reference, critic, critic_ranks, moving_reference)
        self._path, self.monitor.has_steps = Path(args.out), True
        self._folder = run_folder.RunFolder(self._path, not args.skip_checks) if self.ranks.rank == 0 else None
        self._require_lock = self._folder.require_lock if self._folder else lambda: None

        def open_folder(find_damage: atomic.FindDamage) -> tuple[run_folder.State, int | None]:
            assert self._folder is not None
            try:
                record = self._record(name, next(iter(launch.callers), defining_file))
                return self._folder.open(args, record, find_damage), self._folder.resume_step
            except SystemExit:
                self.close()  # or a notebook would keep the lock, and refuse the corrected command
                raise

        self._opened_as, self._saved_step = checkpoint.inspect_on_first_rank(self.ranks, open_folder)
        require(self._path.is_dir(), f"rank {self.ranks.rank} does not see --out {args.out}; use a shared file system")
        self._step: int = self._saved_step or 0
        self._snapshot: _Snapshot | None = None
        if self._opened_as == run_folder.State.FINISHED:
            say(f"{args.out} has finished its {args.steps} steps; a larger --steps extends it.")
            self.close()
            raise SystemExit(0)
        self._keep_models(self._path, self._require_lock)

    def steps(self, sampler: Evaluator) -> Iterator[int]:
        """Load the newest checkpoint, or evaluate the untrained model, and count the remaining steps from 1."""
        metrics: dict[str, Any] = {}
        if self._opened_as == run_folder.State.RESUMABLE:
            files = checkpoint.load(self._path, self._step, self.models.values())
            self._restore(files["progress"]["state"])
            if "backlog" in files:
                self._restore_backlog(files["backlog"])
            metrics = files["progress"]["metrics"]
            say(f"Resuming {self.args.out} after step {self._step}.")
        is_evaluated = "time/eval" in metrics  # a checkpoint from the middle of an evaluation has no result of it
        if self._folder:
            self._folder.start_logs(self._step, is_evaluated)
        self.recorder.begin_run()
        with closing(self), launch.catching_signals(self.interrupted.set):
            # The hook sees every optimizer, also one that a script has made for itself.
            with register_optimizer_step_pre_hook(self._before_update), self._saving_on_failure():
                self._conclude(sampler, metrics, is_evaluated)
                remaining, quiet = range(self._step + 1, self.args.steps + 1), True if self.ranks.rank else None
                for step in tqdm(remaining, initial=self._step, total=self.args.steps, unit="step", disable=quiet):
                    self._began = time.perf_counter()
                    self.recorder.begin_step()
                    if self.backlog:
                        self.backlog.is_new_step = True
                    yield step
                    require(
                        self._step < step or not self._snapshot or self._can_save(),
                        "call update_from before run.end_step, so that the step's checkpoint holds its result",
                    )
            if self._save():
                self._export()
            if self._folder and self.args.plot:
                self._plot()
            if self._folder:
                say(progress.summary(self._path))
                progress.suggest_check(self._path, self._step)
        self.ranks.gather(None)  # no rank leaves, and so ends the job, while rank 0 still writes

    def end_step(self, sampler: Evaluator, batch: Any) -> None:
        """Evaluate, log and save as is due."""
        shown = self.monitor.end_step(batch.responses)
        record = self.recorder.end_step(batch)
        if self._folder:  # also if the weights are not finite, so that the step can be looked into
            recorder.write(self._folder, self._step + 1, record, keep=self.args.keep_rollouts != "none")
        self.metrics.count("memory/peak_gb", devices.take_peak_gb(self.ranks.device))
        metrics = self.metrics.collect(self.ranks)
        self._add_speeds(metrics, sum(len(response.ids) for response in batch.responses))
        if "sampler/fresh_logprob_gap" in metrics:  # for a step in which the script logs none, as in critic warm-up
            metrics.setdefault("sampler/logprob_gap", metrics["sampler/fresh_logprob_gap"])
        finite = [model.is_finite() for model in self.models.values()]
        require(
            all(self.ranks.gather(all(finite))),
            f"the weights or their outputs are not finite after step {self._step + 1}, so it is not saved. Earlier "
            "checkpoints are intact; resume with a lower learning rate and --accept-changes",
        )
        rows = self.ranks.share_out(lambda part: [self.task.as_text(x) | more for x, more in part], shown)
        self._step += 1
        if self._folder:
            self._folder.append("samples.jsonl", self._step, rows)
        self._conclude(sampler, metrics)
        if self.args.save_every and self._step % self.args.save_every == 0:
            self._save()
        if self._is_interrupted() and self._step < self.args.steps:
            self.stop("Interrupted.")

    def stop(self, message: str) -> NoReturn:
        """Save the run as it was after the last step and end the program. All ranks call this.

        After a step's first update nothing is saved, since half-updated weights belong to no step.
        """
        self._sleep()
        if self._save():
            if not self._is_interrupted():
                self._export()
            message += f" Step {self._step} is saved in {self.args.out}; the same command resumes."
        self.close()
        self.ranks.gather(None)
        raise SystemExit(message if self._folder else 1)

    def close(self) -> None:
        """End the verifier's workers and wandb, and unlock the folder. `steps` does this when it ends in any way."""
        self.task.reward.close()
        if self._folder:
            self._folder.close()

    def _add_speeds(self, metrics: dict[str, float], batch_tokens: int) -> None:
        for name in ("time/sample", "time/sync", "time/score"):  # a step need not sample
            metrics.setdefault(name, 0.0)
        metrics["time/step"] = time.perf_counter() - self._began
        metrics["time/update"] = metrics["time/step"] - metrics["time/sample"]
        metrics["throughput/update"] = batch_tokens / metrics["time/update"] / self.ranks.world_size
        if metrics["time/sample"]:
            metrics["throughput/sample"] = metrics.get("tokens/sampled", 0) / metrics["time/sample"] / self.ranks.actors

    def _is_interrupted(self) -> bool:
        return any(self.ranks.gather(self.interrupted.is_set()))

    def _count_updates_from(self) -> int:
        return sum(model.times_updated_from for model in self.models.values())

    def _before_update(self, optimizer: Any, *_: Any) -> None:
        self.recorder.before_update(optimizer)
        self._snapshot = None

    def _can_save(self) -> bool:
        return self._snapshot is not None and self._snapshot.updates_from == self._count_updates_from()

    def _restore_backlog(self, saved: dict[str, Any]) -> None:
        """Take up a checkpoint's waiting groups, unless --accept-changes has let in a change that they depend on."""
        (data, *settings), (saved_data, *saved_settings) = self._backlog_settings(), saved["settings"]
        kept = 0
        if self.backlog and self.task.train and settings == saved_settings:
            self.backlog.load_state_dict(saved, self.task.train.problems, self.task.encode, self.args.max_new_tokens)
            kept = len(self.backlog.groups)
            for group in self.backlog.groups if data != saved_data else ():
                for response in group:
                    if not response.has_failed:  # its reference may have changed, so it is scored again
                        response.result = UNSCORED
        if dropped := len(saved["groups"]) - kept:
            warn(f"{dropped} waiting groups are dropped, since they were sampled for other prompts or settings")

    def _backlog_settings(self) -> list[Any]:
        assert self.task.train is not None
        names = ("group_size", "max_prompt_tokens", "max_new_tokens", "max_turns", "temperature")
        return [self.task.train.fingerprint, self.task.spec.digest, *(getattr(self.args, x) for x in names)]

    def _conclude(self, sampler: Evaluator, metrics: dict[str, Any], is_evaluated: bool = False) -> None:
        """Make this the point that a checkpoint returns to, evaluate if that is due and not done, and log the step."""
        saved = {"state": tensor_files.snapshot(self.state), "metrics": metrics, "origins": self.origins}
        backlog = self.backlog.state_dict() | {"settings": self._backlog_settings()} if self.backlog else None
        self._snapshot = _Snapshot(saved, backlog, self._count_updates_from())
        due = self.task.evaluation and (self._step % self.args.eval_every == 0 or self._step == self.args.steps)
        if due and not is_evaluated:
            scores, shown = evaluation.evaluate(sampler, self.task, self.metrics)
            self.monitor.take_calls()  # the script has not made them
            if self.args.keep_best:
                self._keep_if_best(scores)
            metrics |= scores
            if self._folder:
                self._folder.append("eval_samples.jsonl", self._step, shown)
        if self._folder and metrics:
            self._folder.log_step(self._step, metrics)
            say(progress.describe_step(self._step, self.args.steps, metrics))

    def _keep_if_best(self, scores: dict[str, float]) -> None:
        accuracies = {name.rpartition("/")[0]: value for name, value in scores.items() if "/avg@" in name}
        accuracy, fingerprint = statistics.mean(accuracies.values()), evaluation.fingerprint(self.args, self.task)
        if accuracy > self.ranks.gather(self._folder and self._folder.best_accuracy(fingerprint, self._step))[0]:
            notes = {"step": self._step, "accuracy": accuracy, "sets": accuracies, "fingerprint": fingerprint}
            best, policy = self._path / "best", self.models["policy"]
            checkpoint.export_policy(best, self._step, policy, self.args, self.task, self._require_lock, notes)

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """Save the last finished step if the script's loop is left early, by all ranks, before the next update.

        An exception in the loop's body closes the generator `steps`, and so arrives here as GeneratorExit.
        """
        try:
            yield
        except BaseException:
            is_second_ctrl_c = self.interrupted.is_set()
            was_tried = self._snapshot is not None and self._snapshot.was_tried
            is_unsaved = self._step not in (0, self._saved_step) and not was_tried
            try:
                if is_unsaved and not is_second_ctrl_c and self.ranks.all_arrive("leaving", seconds=10):
                    self._sleep()
                    if self._save(prune=False):
                        say(f"Step {self._step} is saved in {self.args.out}; the same command resumes.")
            except (Exception, SystemExit) as error:  # it must not hide the first one
                warn(f"step {self._step} could not be saved ({error})")
            raise

    def _save(self, prune: bool = True) -> bool:
        """Write a checkpoint of the last finished step, unless the weights are no longer, or not yet, that step's."""
        snapshot = self._snapshot
        if snapshot:
            snapshot.was_tried = True
        if not all(self.ranks.gather(self._can_save())) or not snapshot:
            return False
        if self._saved_step != self._step:
            files = {"progress": snapshot.progress, "backlog": snapshot.backlog}
            checkpoint.save(self._path, self._step, files, self.models.values(), self.ranks, self._require_lock)
            self._saved_step = self._step
            # After a gradient that was not finite, the older checkpoints may be the last good ones.
            skipped = any(snapshot.progress["metrics"].get(f"{name}/skipped_updates") for name in self.models)
            if self._folder and prune and not skipped:
                self._folder.prune(self.args.keep_checkpoints)
        return True

    def _export(self) -> None:
        checkpoint.export(self._path, self._step, self.models["policy"], self.args, self.task, self._require_lock)

    def _plot(self) -> None:
        from plain_rlvr.reports import curves  # matplotlib is slow to import

        self._require_lock()
        try:
            curves.plot([self._path], self._path / "curves.png")
        except SystemExit as error:
            warn(f"--plot drew nothing ({error})")

    def _record(self, name: str, script: str | None) -> run_config.Launch:
        train, reward, on_cpu = self.task.train, self.task.reward, not devices.is_accelerator(self.ranks.device)
        assert train is not None
        contents = {"the script": name, "--data": train.fingerprint, "--reward": reward.fingerprint}
        contents |= {role: x["identity"] for role, x in self.origins.items() if role.startswith("reference")}
        if file := self.args.response_template:
            contents["--response-template"] = source_code.digest_json(read_template(file, "--response-template"))
        facts = {
            "contents": contents,
            "origins": self.origins,
            "chat_template": self.task.chat.template,
            "tokenizer": {
                "vocabulary": source_code.digest_json(sorted(self.task.tokenizer.get_vocab().items())),
                "chat template": source_code.digest_json(
                    self.task.chat.template == "auto" and self.task.tokenizer.chat_template
                ),
                "stop ids": sorted(self.task.stop_ids),
            },
            "task": self.task.describe(),
            "machine": machine.describe(),
            "layout": {
                "parallel": self.plan.parallel,
                "compute_dtype": str(self.plan.dtype).removeprefix("torch."),
                "activation_checkpointing": self.plan.activation_checkpointing,
                # On a CPU the default follows each batch's prompts.
                "micro_batch_tokens": self.args.micro_batch_tokens if on_cpu else self.plan.micro_batch_tokens,
            },
            "flags": self.args.command_line,
            "ranks": self.ranks.world_size,
            "threads": torch.get_num_threads(),
        }
        path = Path(script).resolve() if script and Path(script).is_file() else None
        return run_config.make(self.args, path, reward.files, facts)
