"""A run's problems, tokenizer and reward. Whatever keeps them from working together is found before weights load."""

import math
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from plain_rlvr.console import require, say
from plain_rlvr.data import problems, prompts, sources
from plain_rlvr.data.cells import Problem
from plain_rlvr.data.files import Source
from plain_rlvr.data.rows import RewardNeeds
from plain_rlvr.model import model_files
from plain_rlvr.rewards.pool import Pool
from plain_rlvr.rewards.spec import RewardSpec
from plain_rlvr.rewards.worker import Result
from plain_rlvr.rollout import left_out
from plain_rlvr.rollout.response import Response
from plain_rlvr.rollout.turns import Turns
from plain_rlvr.settings import Args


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
        self._context = getattr(files.config(), "max_position_embeddings", None) or problems.NO_LIMIT
        self.chat = prompts.chat_format(args)
        self.stop_ids = files.stop_ids(self.tokenizer, self.chat)
        self.turns = Turns(args, self.spec, self.tokenizer, self.chat, self.stop_ids)
        replies = self.spec.has_reply and self.turns.limit > 1
        self._needs = RewardNeeds(
            instruction=self.spec.instruction,
            tools=self.turns.tools,
            sees_row=self.spec.takes_row or self.turns.has_env or replies,
            converts_tests=self.spec.converts_tests,
            needs_answer=not self.turns.has_env,
        )

        self.train: problems.Problems | None = None
        self.evaluation: dict[str, Sequence[Problem]] = {}
        self.longest_prompt = args.max_prompt_tokens  # in tokens; an evaluation set may raise it
        self._unreadable: dict[bytes, str] = {}  # why an evaluation reference cannot be scored, by its key
        self._left_out: set[int] = set()
        data = [Source(args.data)] if isinstance(args.data, str) else list(map(Source, args.data))
        if launch and replays:
            self.train = self._load(data, args.max_prompt_tokens)
            self.train.problems.leave_out(set(launch["task"].get("left_out", ())))
        else:
            self.turns.connect(self.reward)
            self._load_all(data, launch)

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
        readable = [response for response, reason in zip(responses, reasons, strict=True) if not reason]
        results = iter(self._call_reward(readable))
        return [Result(0.0, "error", None, reason) if reason else next(results) for reason in reasons]

    def accepts(self, pairs: Sequence[tuple[Response, Response]]) -> list[bool]:
        """Tell for each pair whether its first response is right when the second one's answer is the reference."""
        if self.turns.has_env or not all(isinstance(response.problem.answer, str) for response, _ in pairs):
            return [False] * len(pairs)  # an answer cannot stand in for a game or for code tests
        posed = []
        for response, other in pairs:
            posed.append(replace(response, problem=replace(response.problem, answer=other.extracted)))
        return [result.correct == 1 for result in self._call_reward(posed, retries=False)]

    def as_text(self, response: Response) -> dict[str, Any]:
        """Describe a response with its prompt, reference and score. The key "response" holds only the last turn."""
        described = {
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
            described["on_policy"] = False
        if self.turns.limit > 1:
            described |= {"turns": response.turns, "messages": self.turns.messages(response)}
        if self.turns.has_env:
            described["turn_rewards"] = response.turn_rewards
        return described

    def describe(self) -> dict[str, Any]:
        """Collect what a replay or a comparison has to know of the reward file and the data, for config.json."""
        return self.spec.to_config() | {
            "left_out": sorted(self._left_out),
            "evaluation_sets": list(self.evaluation),
            "eval_contents": self._evaluation_contents,
        }

    def announce_evaluation(self) -> None:
        """Say how evaluation samples, since the scripts' defaults differ and the accuracy follows them."""
        args = self._args
        seed = args.seed if args.eval_seed is None else args.eval_seed
        say(f"Evaluating at temperature {args.temperature:g} and top-p {args.eval_top_p:g}, with seed {seed}.")

    def load_evaluation_set(self, source: str) -> problems.Problems:
        args = self._args
        is_optional = bool(self.train) or getattr(args, "template_is_optional", False)  # it was written for training
        return self._load([Source(source, args.evaluation_flag, is_evaluation=True, template_is_optional=is_optional)])

    def _call_reward(self, responses: Sequence[Response], retries: bool = True) -> list[Result]:
        dialogues = [self.turns.messages(response) for response in responses]
        texts = [dialogue[-1]["content"] for dialogue in dialogues]
        answers = [response.problem.answer for response in responses]
        rows = [response.problem.row for response in responses]
        questions = [response.problem.question for response in responses]
        earned = [list(filter(None, response.earned)) for response in responses] if self.turns.has_env else None
        return self.reward.score(texts, answers, rows, questions, dialogues, earned, retries=retries)

    def _load_all(self, data: list[Source], launch: dict[str, Any] | None) -> None:
        """Read the training and evaluation problems, check them, and leave out what must not be trained on."""
        args = self._args
        if args.data:
            self.train = self._load(data, args.max_prompt_tokens)
            self.turns.require_tools_shown(self.train.problems)
        sets = {}
        for given, name in sources.short_names(args.eval_data if args.eval_every else ()).items():
            sets[name] = self.load_evaluation_set(given)
            self.turns.require_tools_shown(sets[name].problems)
            self.evaluation[name] = sets[name].problems[: args.eval_problems]
        self._evaluation_contents = {name: loaded.fingerprint for name, loaded in sets.items()}
        self.longest_prompt = max([args.max_prompt_tokens, *map(self._longest_prompt_of, sets)])
        for name, asked in self.evaluation.items():
            outcome = f"so the score of {name} will be a range"
            for index, reason in left_out.unreadable(asked, args, self.reward, self._needs, outcome).items():
                self._unreadable[problems.short_key(asked[index].answer)] = reason
        if self.train:
            self._left_out = left_out.choose(self.train, sets, args, self.reward, self._needs, launch)
            self.train.problems.leave_out(self._left_out)

    def _load(self, named: list[Source], max_prompt_tokens: int = problems.NO_LIMIT) -> problems.Problems:
        loaded = problems.load(named, self.tokenizer, self._args, self._needs, max_prompt_tokens)
        say(loaded.report)
        return loaded

    def _longest_prompt_of(self, name: str) -> int:
        """Measure an evaluation set's prompts. Each must leave room for a response in the model's context."""
        asked = self.evaluation[name]
        length, question = max((len(self.encode(problem, whole=True)), problem.question) for problem in asked)
        require(
            length + self._args.max_new_tokens <= self._context,
            f"the prompt {question[:60]!r} of {name} has {length} tokens or more, so with --max-new-tokens "
            f"{self._args.max_new_tokens} it exceeds the model's context of {self._context}. An evaluation set is "
            "scored whole: lower --max-new-tokens, or evaluate on a file without that problem",
        )
        return length
