"""A run's problems, tokenizer and reward. Whatever keeps them from working together is found before weights load."""

import math
import threading
from collections.abc import Sequence
from typing import Any

from plain_rlvr.console import require, say, warn
from plain_rlvr.data import overlap, problems, prompts, sources
from plain_rlvr.data.cells import Problem
from plain_rlvr.model import model_files
from plain_rlvr.rewards.pool import Pool
from plain_rlvr.rewards.worker import Result
from plain_rlvr.rollout.response import Response
from plain_rlvr.rollout.turns import Turns
from plain_rlvr.settings import DATA_SETTINGS, Args


class Task:
    """What is asked of the model, what is replied to it, and how its answers are scored."""

    def __init__(self, args: Args, interrupted: threading.Event | None = None, reward: Pool | None = None) -> None:
        self._args = args
        self.reward = reward or Pool(args.reward, args.reward_workers, args.reward_timeout, interrupted)
        files = model_files.locate(args.model)
        self.tokenizer, self.vocab_size = files.tokenizer(), files.config().vocab_size
        self.chat = prompts.chat_format(args.chat_template, args.chat_template_kwargs, args.continue_final_message)
        self.stop_ids = files.stop_ids(self.tokenizer, self.chat)
        self.turns = Turns(args, self.reward, self.tokenizer, self.chat, self.stop_ids)
        self._sees_row = self.reward.takes_row or self.turns.has_env or (self.reward.has_reply and self.turns.limit > 1)
        self._converts_tests = self.reward.reads_converted_tests()

        self.train: problems.Problems | None = None
        self.train = self._checked(self._load(args.data, "--data")) if args.data else None
        self.evaluation: dict[str, Sequence[Problem]] = {}
        self._evaluation_contents: dict[str, str] = {}
        for source, name in sources.short_names(args.eval_data if args.eval_every else ()).items():
            loaded = self._checked(self._load(source, "--eval-data"))
            self.evaluation[name] = loaded.problems[: args.eval_problems]
            self._evaluation_contents[name] = loaded.fingerprint
            if self.train:
                self._report_contamination(self.train, loaded, name)

    def encode(self, problem: Problem) -> list[int]:
        """The prompt, as the model sees it."""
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
        dialogues, asked = [self.turns.messages(x) for x in responses], [x.problem for x in responses]
        texts, answers = [dialogue[-1]["content"] for dialogue in dialogues], [problem.answer for problem in asked]
        earned = [list(filter(None, x.earned)) for x in responses] if self.turns.has_env else None
        return self.reward.score(texts, answers, [x.row for x in asked], [x.question for x in asked], dialogues, earned)

    def record(self, response: Response) -> dict[str, Any]:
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
        """All that a replay or a comparison has to know of the reward file and the evaluation, without loading them."""
        names = "instruction takes_row has_reply has_tools has_env ignores_env has_score stop digest"
        facts = {name: getattr(self.reward, name) for name in names.split()}
        more = {"tools": self.turns.tools, "converts_tests": self._converts_tests}
        return facts | more | {"evaluation_sets": list(self.evaluation), "eval_contents": self._evaluation_contents}

    def announce_evaluation(self) -> None:
        """Say how evaluation samples, since the scripts' defaults differ and the accuracy follows them."""
        args = self._args
        seed = args.seed if args.eval_seed is None else args.eval_seed
        say(f"Evaluating at temperature {args.temperature:g} and top-p {args.eval_top_p:g}, with seed {seed}.")

    def _report_contamination(self, train: problems.Problems, evaluation: problems.Problems, name: str) -> None:
        repeated = alike = overlap.overlap(train, evaluation)
        if alike and self._sees_row:
            rows = set(map(problems.row_key, train.problems))
            repeated = sum(problems.row_key(problem) in rows for problem in evaluation.problems)
        if repeated:
            warn(f"{repeated} evaluation problems of {name} also occur in the training data")
        if alike > repeated:
            say(f"{alike - repeated} rows of {name} repeat a training question, with other columns for the reward")

    def _load(self, source: str | Sequence[str], flag: str) -> problems.Problems:
        args = self._args
        options = {name: getattr(args, name) for name in DATA_SETTINGS}
        if args.instruction is None:
            options["instruction"] = "" if args.chat_template == "none" else self.reward.instruction or ""
        options["tools"] = self.turns.tools
        options["template_is_optional"] = bool(self.train) or getattr(args, "template_is_optional", False)
        options |= {"distinct_rows": self._sees_row, "converts_tests": self._converts_tests}
        return problems.load(source, self.tokenizer, flag=flag, needs_answer=not self.turns.has_env, **options)

    def _checked(self, loaded: problems.Problems) -> problems.Problems:
        """Print the report, and have the reward read the reference answers."""
        say(loaded.report)
        if unreadable := self.reward.unreadable([problem.answer for problem in loaded.problems]):
            index, reason = next(iter(unreadable.items()))
            example = loaded.problems[index]
            message = (
                f"--reward {self._args.reward} cannot read {len(unreadable)} of the reference answers, "
                f"such as {str(example.answer)[:80]!r} in {example.source}: {reason}"
            )
            require(len(unreadable) < len(loaded.problems), f"{message}; check --reward and --answer-key")
            warn(message)
        return loaded
