"""A run's problems, tokenizer and reward. Whatever keeps them from working together is found before weights load."""

import itertools
import re
import threading
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from plain_rlvr import model_files, reward_pool
from plain_rlvr.console import require, say, warn
from plain_rlvr.data import overlap, problems, prompts, sources
from plain_rlvr.data.cells import Problem, as_messages
from plain_rlvr.reward_worker import Result
from plain_rlvr.settings import DATA_SETTINGS, Args


class Task:
    """What is asked of the model, and how its answers are scored."""

    def __init__(self, args: Args, interrupted: threading.Event | None = None) -> None:
        self._args = args
        self.reward = reward_pool.Pool(args.reward, args.reward_workers, args.reward_timeout, interrupted)
        self.tokenizer = model_files.load_tokenizer(args.model)
        self.chat = prompts.chat_format(args.chat_template, args.chat_template_kwargs, args.continue_final_message)
        self.stop_ids = model_files.load_stop_ids(args.model, self.tokenizer, self.chat)
        self._thinking_ids = {
            index: prompts.THINKING_TAGS[token.content]
            for index, token in self.tokenizer.added_tokens_decoder.items()
            if token.special and token.content in prompts.THINKING_TAGS
        }

        self.train: problems.Problems | None = None
        self.train = self._load(args.data, "--data") if args.data else None
        self.evaluation: dict[str, Sequence[Problem]] = {}
        for source, name in sources.short_names(args.eval_data if args.eval_every else ()).items():
            loaded = self._load(source, "--eval-data")
            self.evaluation[name] = loaded.problems[: args.eval_problems]
            if self.train and (repeated := overlap.overlap(self.train, loaded)):
                warn(f"{repeated} evaluation problems of {name} also occur in the training data")

    def encode(self, problem: Problem) -> list[int]:
        """The prompt, as the model sees it."""
        return prompts.encode(problem, self.tokenizer, self._args.max_prompt_tokens)

    def decode(self, problem: Problem, prompt_ids: Tensor, ids: list[int]) -> str:
        """A response, as the reward sees it: with its prefill and its thinking tags, but no other special token."""
        text = _prefill(problem)
        runs = itertools.groupby(ids[:-1] if ids[-1] in self.stop_ids else ids, self._thinking_ids.get)
        for tag, run in runs:
            text += tag or self.tokenizer.decode(list(run), skip_special_tokens=True)
        # Thinking that the prompt opened and the model did not close must not pass for an answer.
        prompt_end = self.tokenizer.decode(prompt_ids[-16:].tolist())
        is_open = re.search(r"(<think>|\[THINK\])\s*$", prompt_end) and "think>" not in text
        return f"<think>{text}" if is_open else text

    def score(self, texts: Sequence[str], asked: Sequence[Problem]) -> list[Result]:
        """Score each response to the problem in the same place."""
        dialogues: list[list[dict[str, Any]]] = []
        for text, problem in zip(texts, asked, strict=True):
            before = as_messages(problem.prompt)[: -1 if _prefill(problem) else None]
            dialogues.append([*before, {"role": "assistant", "content": text}])
        answers, rows = [problem.answer for problem in asked], [problem.row for problem in asked]
        return self.reward.score(texts, answers, rows, [problem.question for problem in asked], dialogues)

    def _load(self, source: str | Sequence[str], flag: str) -> problems.Problems:
        args = self._args
        options = {name: getattr(args, name) for name in DATA_SETTINGS}
        if args.instruction is None:
            options["instruction"] = "" if args.chat_template == "none" else self.reward.instruction or ""
        options["template_is_optional"] = bool(self.train) or getattr(args, "template_is_optional", False)
        loaded = problems.load(source, self.tokenizer, flag=flag, **options)
        say(loaded.report)
        if unreadable := self.reward.unreadable([problem.answer for problem in loaded.problems]):
            index, reason = next(iter(unreadable.items()))
            example = loaded.problems[index]
            message = (
                f"--reward {args.reward} cannot read {len(unreadable)} of the reference answers, "
                f"such as {str(example.answer)[:80]!r} in {example.source}: {reason}"
            )
            require(len(unreadable) < len(loaded.problems), f"{message}; check --reward and --answer-key")
            warn(message)
        return loaded


def _prefill(problem: Problem) -> str:
    """The start of the response, under --continue-final-message."""
    last = as_messages(problem.prompt)[-1]
    return last["content"] if problem.chat.continues and last["role"] == "assistant" else ""
