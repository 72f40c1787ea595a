"""A run's problems, tokenizer and reward. Whatever keeps them from working together is found before weights load."""

import math
import threading
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from plain_rlvr.console import require, say
from plain_rlvr.data import overlap, problems, prompts, sources
from plain_rlvr.data.cells import Problem
from plain_rlvr.model import model_files
from plain_rlvr.rewards.pool import Pool
from plain_rlvr.rewards.spec import RewardSpec
from plain_rlvr.rewards.worker import Result
from plain_rlvr.rollout.response import Response
from plain_rlvr.rollout.turns import Turns
from plain_rlvr.settings import DATA_SETTINGS, Args

_NO_LIMIT = 2**31


class Task:
    """What is asked of the model, what is replied to it, and how its answers are scored.

    `launch` is the config of the launch that this one resumes. A task that `replays` that launch starts no workers,
    scores nothing and has no evaluation sets.
    """

    def __init__(
        self,
        args: Args,
        interrupted: threading.Event | None = None,
        launch: dict[str, Any] | None = None,
        replays: bool = False,
    ) -> None:
        self._args = args
        if launch and replays:
            self.spec = RewardSpec.from_config(launch["task"])
        else:
            self.reward = Pool(args.reward, args.reward_workers, args.reward_timeout, interrupted, args.max_turns > 1)
            self.spec = self.reward.spec
        files = model_files.locate(args.model)
        self.tokenizer, self.vocab_size = files.tokenizer(), files.config().vocab_size
        self._context = getattr(files.config(), "max_position_embeddings", None) or _NO_LIMIT
        self.chat = prompts.chat_format(
            args.chat_template, args.chat_template_kwargs, args.continue_final_message, args.template_date
        )
        self.stop_ids = files.stop_ids(self.tokenizer, self.chat)
        self.turns = Turns(args, self.spec, self.tokenizer, self.chat, self.stop_ids)
        self._sees_row = self.spec.takes_row or self.turns.has_env or (self.spec.has_reply and self.turns.limit > 1)

        self.train: problems.Problems | None = None
        self.evaluation: dict[str, Sequence[Problem]] = {}
        self.longest_prompt = args.max_prompt_tokens
        """The most tokens that a prompt can have, in training or in evaluation."""
        self._unreadable: dict[bytes, str] = {}  # for evaluation's references that cannot be scored, the reason
        self._left_out: list[int] = []
        if launch and replays:
            self.train = self._load(args.data).without(launch["task"].get("left_out", ()))
        else:
            self.turns.connect(self.reward)
            self._load_all(launch)

    def encode(self, problem: Problem, whole: bool = False) -> list[int]:
        """Tokenise a prompt as the model sees it. --max-prompt-tokens is for training; evaluation asks it `whole`."""
        if whole:
            return prompts.encode(problem, self.tokenizer, self._context)
        limit = self._args.max_prompt_tokens
        ids = prompts.encode(problem, self.tokenizer, limit if self._args.long_prompts == "cut" else limit + 1)
        require(
            len(ids) <= limit,
            f"the prompt {problem.question[:60]!r} is over --max-prompt-tokens {limit}; shorten it, raise the limit, "
            "or truncate it from the left with --long-prompts cut",
        )
        return ids

    def score(self, responses: Sequence[Response]) -> list[Result]:
        """Score each response by its last turn, so that a tool's output cannot earn the reward."""
        if not self._unreadable:
            return self._call_reward(responses)
        reasons = [self._unreadable.get(problems.short_key(response.problem.answer)) for response in responses]
        results = iter(self._call_reward([x for x, reason in zip(responses, reasons, strict=True) if not reason]))
        return [Result(0.0, "error", None, reason) if reason else next(results) for reason in reasons]

    def accepts(self, pairs: Sequence[tuple[Response, Response]]) -> list[bool]:
        """Tell for each pair whether its first response is right when the second one's answer is the reference."""
        if self.turns.has_env or not all(isinstance(response.problem.answer, str) for response, _ in pairs):
            return [False] * len(pairs)  # an answer cannot stand in for a game or for code tests
        posed = [replace(x, problem=replace(x.problem, answer=other.extracted)) for x, other in pairs]
        return [result.correct == 1 for result in self._call_reward(posed, retries=False)]

    def as_text(self, response: Response) -> dict[str, Any]:
        """A response as text, with its prompt, reference answer and score. Of several turns, `response` is the last."""
        record = {
            "question": response.problem.question,
            "prompt": self.tokenizer.decode(response.prompt_ids.tolist()),
            "response": self.turns.last(response),
            "answer": response.problem.answer,
            "score": response.score,
            "correct": response.correct,
            "status": response.result.status,
            "truncated": response.truncated,
            "extracted": response.result.extracted,
            "parts": {name: part if math.isfinite(part) else None for name, part in response.result.parts.items()},
            "error": response.result.error,
        }
        if not response.on_policy:
            record |= {"on_policy": False}
        if self.turns.limit > 1:
            record |= {"turns": response.turns, "messages": self.turns.messages(response)}
        if self.turns.has_env:
            record |= {"turn_rewards": response.turn_rewards}
        return record

    def describe(self) -> dict[str, Any]:
        """Collect what a replay or a comparison has to know of the reward file and the data, for config.json."""
        return self.spec.to_config() | {
            "left_out": self._left_out,
            "evaluation_sets": list(self.evaluation),
            "eval_contents": self._evaluation_contents,
        }

    def announce_evaluation(self) -> None:
        """Say how evaluation samples, since the scripts' defaults differ and the accuracy follows them."""
        args = self._args
        seed = args.seed if args.eval_seed is None else args.eval_seed
        say(f"Evaluating at temperature {args.temperature:g} and top-p {args.eval_top_p:g}, with seed {seed}.")

    def _call_reward(self, responses: Sequence[Response], retries: bool = True) -> list[Result]:
        dialogues, asked = [self.turns.messages(x) for x in responses], [x.problem for x in responses]
        texts, answers = [dialogue[-1]["content"] for dialogue in dialogues], [problem.answer for problem in asked]
        rows, questions = [problem.row for problem in asked], [problem.question for problem in asked]
        earned = [list(filter(None, x.earned)) for x in responses] if self.turns.has_env else None
        return self.reward.score(texts, answers, rows, questions, dialogues, earned, retries=retries)

    def _load_all(self, launch: dict[str, Any] | None) -> None:
        """Read the training and evaluation problems, check them, and leave out what must not be trained on."""
        args = self._args
        if args.data:
            self.train = self._load(args.data)
            self.turns.require_tools_shown(self.train.problems)
        sets = {}
        for source, name in sources.short_names(args.eval_data if args.eval_every else ()).items():
            sets[name] = self._load(source, is_evaluation=True)
            self.turns.require_tools_shown(sets[name].problems)
            self.evaluation[name] = sets[name].problems[: args.eval_problems]
        self._evaluation_contents = {name: loaded.fingerprint for name, loaded in sets.items()}
        self.longest_prompt = max([args.max_prompt_tokens, *map(self._longest_prompt_of, sets)])
        for name, asked in self.evaluation.items():
            for place, reason in self._find_unreadable(asked, f"so the score of {name} will be a range").items():
                self._unreadable[problems.short_key(asked[place].answer)] = reason
        if self.train:
            self._left_out = self._leave_out(self.train, sets, launch)
            self.train = self.train.without(self._left_out)

    def _load(self, source: str | Sequence[str], is_evaluation: bool = False) -> problems.Problems:
        """Read problems, and print their report."""
        args = self._args
        options = {name: getattr(args, name) for name in DATA_SETTINGS}
        flag = "--eval-data" if is_evaluation else "--data"
        if is_evaluation:
            options["max_prompt_tokens"] = _NO_LIMIT
        if args.instruction is None:
            options["instruction"] = "" if args.chat_template == "none" else self.spec.instruction or ""
        options["tools"] = self.turns.tools
        options["template_is_optional"] = bool(self.train) or getattr(args, "template_is_optional", False)
        options |= {"distinct_rows": self._sees_row, "converts_tests": self.spec.converts_tests}
        loaded = problems.load(source, self.tokenizer, flag=flag, needs_answer=not self.turns.has_env, **options)
        say(loaded.report)
        return loaded

    def _longest_prompt_of(self, name: str) -> int:
        """Measure an evaluation set's prompts. Each must leave room for a response in the model's context."""
        length, question = max((len(self.encode(x, whole=True)), x.question) for x in self.evaluation[name])
        require(
            length + self._args.max_new_tokens <= self._context,
            f"the prompt {question[:60]!r} of {name} has {length} tokens or more, so with --max-new-tokens "
            f"{self._args.max_new_tokens} it exceeds the model's context of {self._context}. An evaluation set is "
            "scored whole: lower --max-new-tokens, or evaluate on a file without that problem",
        )
        return length

    def _find_unreadable(self, asked: Sequence[Problem], consequence: str) -> dict[int, str]:
        """Map the place of each problem whose reference is missing, or that the reward cannot read, to the reason."""
        answers = [problem.answer for problem in asked]
        found = {place: f"unreadable reference: {cause}" for place, cause in self.reward.unreadable(answers).items()}
        if not self.turns.has_env and self._args.answer_key != "none":
            found |= {place: "the row has no answer" for place, answer in enumerate(answers) if answer is None}
        if found:
            first = asked[min(found)]
            count = f"--reward {self._args.reward} cannot read {len(found)} of the reference answers"
            example = f"{str(first.answer)[:80]!r} in {first.source} ({found[min(found)]})"
            require(len(found) < len(asked), f"{count}, such as {example}; check --reward and --answer-key")
            say(f"  {count}, {consequence}. The first is {example}")
        return found

    def _leave_out(
        self, train: problems.Problems, sets: dict[str, problems.Problems], launch: dict[str, Any] | None
    ) -> list[int]:
        """Choose the training problems to leave out: those that cannot be scored, or that evaluation repeats.

        A resumed run keeps its choice, and adds to it only for an evaluation set that is new to it. A run of a release
        that left nothing out goes on so.
        """
        settled: Collection[str] = ()
        if launch and self._trains_as(launch, train):
            task = launch.get("task", {})
            found = set(task.get("left_out", ()))
            settled = (task["eval_contents"] if "left_out" in task else self._evaluation_contents).values()
        else:
            found = set(self._find_unreadable(train.problems, "whose problems are left out of training"))
        for name, loaded in sets.items():
            repeated = overlap.repeats(train.problems, loaded.problems, self._sees_row)
            is_meant = self._args.keep_overlap or loaded.origins <= train.origins
            if not is_meant and loaded.fingerprint not in settled:
                found |= repeated
            if repeated:
                fate = "left out of training; --keep-overlap keeps them" if repeated <= found else "trained on"
                say(f"  {len(repeated)} training problems also occur in {name}, and are {fate}")
        require(
            len(found) < len(train.problems),
            "every training problem also occurs in --eval-data; evaluate on other problems, or add --keep-overlap",
        )
        return sorted(found)

    def _trains_as(self, launch: dict[str, Any], train: problems.Problems) -> bool:
        """Whether a launch had this data, this reward and this --keep-overlap."""
        return (
            launch["contents"]["--data"] == train.fingerprint
            and launch.get("task", {}).get("digest", self.spec.digest) == self.spec.digest
            and launch["settings"].get("keep_overlap", False) == self._args.keep_overlap
        )
