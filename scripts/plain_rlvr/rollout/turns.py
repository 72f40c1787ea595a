"""A response's turns as text, and the replies between them. Sampled ids are never decoded and encoded again."""

import bisect
import functools
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from plain_rlvr.console import require
from plain_rlvr.data import prompts
from plain_rlvr.data.cells import ChatFormat, Problem, as_messages
from plain_rlvr.rewards.episodes import Feedback, Question, joined, tool_answer
from plain_rlvr.rewards.pool import Job, Pool
from plain_rlvr.rewards.spec import RewardSpec
from plain_rlvr.rewards.worker import Failure
from plain_rlvr.rollout import tool_calls
from plain_rlvr.rollout.response import Response
from plain_rlvr.settings import Args


class Turns:
    """Reads the model's turns, and answers them with the reward file's `Env`, `TOOLS` and `reply`."""

    def __init__(self, args: Args, spec: RewardSpec, tokenizer: Any, chat: ChatFormat, stop_ids: list[int]) -> None:
        self._args, self._spec = args, spec
        self._tokenizer, self._chat, self._stop_ids = tokenizer, chat, stop_ids
        self._reply_ids = functools.partial(prompts.encode_reply, tokenizer=tokenizer, chat=chat, stop_ids=stop_ids)
        self._thinking_ids = {}
        for index, token in tokenizer.added_tokens_decoder.items():
            if token.special and token.content in prompts.THINKING_TAGS:
                self._thinking_ids[index] = prompts.THINKING_TAGS[token.content]
        self._checked_roles: set[str] = set()
        self.has_env = spec.has_env and args.max_turns > 1
        self.stop_strings = (spec.stop or []) if args.max_turns > 1 else []
        self.limit = args.max_turns if spec.answers_turns else 1
        self.tools = spec.tools
        self._episodes: dict[Response, int] = {}
        self._numbers = itertools.count()
        self._closing: list[Job] = []

    def connect(self, pool: Pool) -> None:
        """Check that flags, reward file and chat template fit, and have `pool` answer turns. A replay has no pool."""
        self._pool = pool
        _require_nothing_ignored(self._args, self._spec)
        if self.tools:
            self._read_calls = tool_calls.reader(self._tokenizer, self._chat, self._args.response_template)
        if self.limit > 1:
            self._check_role("tool" if self.tools else "user")

    def require_tools_shown(self, problems: Sequence[Problem]) -> None:
        """Refuse prompts that name none of their tools, as when the chat template drops them. It checks about 100."""
        if not self.tools:
            return
        for index in range(0, len(problems), len(problems) // 100 + 1):
            problem = problems[index]
            names = _tool_names(problem.tools or self.tools)
            prompt = prompts.render(problem, self._tokenizer)
            require(
                any(re.search(rf"\b{re.escape(name)}\b", prompt) for name in names),
                f"the prompt for {problem.question[:60]!r} shows the model none of its tools ({', '.join(names)}); "
                "describe them by name in --system-prompt or in the data, or give a --chat-template that shows tools",
            )

    def last(self, response: Response) -> str:
        """Decode the model's newest turn for the reward: with its prefix, and no special token but thinking tags."""
        before, ids = _last_turn_ids(response)
        if ids[-1] in self._stop_ids:
            ids = ids[:-1]
        text = "" if response.replies else _prefill(response.problem)
        for tag, run in itertools.groupby(ids, self._thinking_ids.get):
            text += tag or self._tokenizer.decode(list(run), skip_special_tokens=True)
        # Thinking that the prompt opened and the model did not close must not pass for an answer.
        was_opened = re.search(r"(<think>|\[THINK\])\s*$", self._tokenizer.decode(before[-16:]))
        return f"<think>{text}" if was_opened and "think>" not in text else text

    def messages(self, response: Response) -> list[dict[str, Any]]:
        """List the prompt's messages and all that followed them, up to the model's newest turn."""
        messages = list(as_messages(response.problem.prompt))
        if _prefill(response.problem):
            messages.pop()  # the first turn includes it
        for reply in response.replies:
            messages += reply.messages
        return [*messages, {"role": "assistant", "content": self.last(response)}]

    def is_finished(self, response: Response) -> bool:
        """Tell whether the model's newest turn has ended, with a stop token or a `STOP` string."""
        if not response.turn_lengths[-1]:
            return False
        if int(response.ids[-1]) in self._stop_ids:
            return True
        return bool(self.stop_strings) and self._has_stop(response.last_turn_ids)

    def tokens_to_keep(self, response: Response, ids: Any) -> int:
        """Count the new `ids` that belong to the turn: all, or those up to the first that completes a `STOP`."""
        if not self.stop_strings:
            return len(ids)
        earlier, new = response.last_turn_ids, ids.tolist()
        return bisect.bisect_left(range(len(new)), True, key=lambda count: self._has_stop(earlier + new[:count]))

    def needs_answer(self, response: Response) -> bool:
        """Tell whether to answer the newest turn. Only an `Env` is shown the last turn that --max-turns allows."""
        return response.turns < self.limit or self.has_env

    def ask(self, response: Response) -> Callable[[], dict[str, Any]]:
        """Set the workers to answer a finished turn: the tools if it calls any, and else `step`.

        Returns a function that waits for them, and gives the arguments of `Response.add_reply` as JSON values.
        """
        question = self._question(response)
        turn = question.messages[-1]
        is_last = response.turns == self.limit
        calls = []
        try:
            if self.tools:
                before, text = map(self._tokenizer.decode, _last_turn_ids(response))
                calls = self._read_calls(text, before, response.problem.tools or self.tools)
        except ValueError as error:
            complaint = Feedback([]) if is_last else tool_answer(None, error=str(error))
            return lambda: self._encode_reply(response, turn, complaint)
        if calls and is_last:
            return dict  # no turn is left to read the output, so the tools do not run
        if calls:
            turn["tool_calls"] = calls
        if self.has_env or not calls:
            job = self._pool.ask(question)
            return lambda: self._encode_reply(response, turn, *self._pool.wait([job]))
        # With no state to lose, each call is a job of its own, and one that hangs or kills its worker is an error.
        jobs = [self._pool.ask(replace(question, messages=[{"tool_calls": [call]}], row={})) for call in calls]
        return lambda: self._encode_reply(response, turn, _with_errors(calls, self._pool.wait(jobs)))

    def poll(self) -> None:
        """Keep the workers busy while the engine samples."""
        if self.limit > 1:
            self._pool.poll()

    def leave(self, response: Response) -> None:
        """Give up the response's `Env`. If the response goes on in a later slice, another is built."""
        if response in self._episodes:
            self._closing.append(self._pool.close_episode(self._episodes.pop(response)))

    def leave_all(self) -> list[str]:
        """Wait until every `Env` is closed, and return the errors in that."""
        for response in list(self._episodes):
            self.leave(response)
        replies = self._pool.wait(self._closing)
        self._closing = []
        return [reply.cause for reply in replies if isinstance(reply, Failure)]

    @functools.cached_property
    def _longest_token(self) -> int:
        """Bound the characters that one token covers. At least 100, as a tokenizer may drop or merge some."""
        return max(100, *map(len, self._tokenizer.get_vocab()))

    def _has_stop(self, ids: list[int]) -> bool:
        text = self._tokenizer.decode(ids)
        return any(stop in text for stop in self.stop_strings)

    def _question(self, response: Response) -> Question:
        offered = _tool_names(response.problem.tools) if response.problem.tools else None
        max_characters = (response.limit - response.length_with_replies + 1) * self._longest_token
        question = Question(self.messages(response), response.problem.row, offered, max_characters=max_characters)
        if not self.has_env:
            return question
        if response not in self._episodes:
            self._episodes[response] = next(self._numbers)
        history = []
        for reply, reward in zip(response.replies, response.earned, strict=True):
            if reward or "tool_calls" in reply.messages[0]:
                history.append((reply.messages, reward))
        return replace(question, episode=self._episodes[response], seed=response.env_seed, history=history)

    def _encode_reply(self, response: Response, turn: dict[str, Any], answer: Feedback | Failure) -> dict[str, Any]:
        if isinstance(answer, Failure):
            return {"failure": vars(answer)}
        reply: dict[str, Any] = {"tool_errors": answer.tool_errors, "earned": [answer.reward] if self.has_env else []}
        if answer.is_too_long and response.turns < self.limit:
            return reply | {"truncated": True}
        if not answer.messages or response.turns == self.limit:
            return reply
        for message in answer.messages:
            self._check_role(message["role"])
        room = response.limit - response.length_with_replies
        ids = self._reply_ids(answer.messages, room=room, last_id=int(response.ids[-1]))
        if ids is None:
            return reply | {"truncated": True}
        return reply | {"ids": ids, "messages": [turn, *answer.messages]}

    def _check_role(self, role: str) -> None:
        """Refuse a chat template that silently skips the messages of `role`."""
        if role not in self._checked_roles:
            self._checked_roles.add(role)
            ids = self._reply_ids([{"role": role, "content": "123"}], room=2**20, last_id=self._stop_ids[0])
            cause = f"the chat template leaves out a {role} message after the model's turn"
            require("123" in self._tokenizer.decode(ids), f"{cause}; change --chat-template")


def _require_nothing_ignored(args: Args, spec: RewardSpec) -> None:
    """Refuse a run that would leave out a part of the reward file or a flag, such as `TOOLS` without --max-turns."""
    file, turns = f"--reward {args.reward}", args.max_turns
    require(
        spec.has_tools or not args.response_template,
        f"--response-template reads tool calls, but {file} has no TOOLS; define them, or leave the flag out",
    )
    if turns == 1:
        require(spec.has_score, f"the Env of {file} needs --max-turns above 1")
        require(
            args.is_given("max_turns") or not (spec.answers_turns or spec.ignores_env or spec.stop != []),
            f"{file} has Env, TOOLS, reply or STOP, which need --max-turns above 1; to ignore them, give --max-turns 1",
        )
        return
    require(
        not spec.ignores_env,
        f"the Env of {file} cannot be used; define or subclass it in the file itself, as Env(row, seed), and have no "
        "reply. If the class is only a helper, rename it",
    )
    require(spec.stop is not None, f"STOP in {file} is not a list of non-empty strings; make it one, or rename it")
    require(
        spec.answers_turns or spec.stop,
        f"--max-turns is {turns}, but {file} has no Env, TOOLS or reply; define one, or give --max-turns 1",
    )


def _tool_names(schemas: Sequence[dict[str, Any]]) -> list[str]:
    return [str(schema.get("function", schema).get("name")) for schema in schemas]


def _with_errors(calls: Sequence[dict[str, Any]], answers: Sequence[Feedback | Failure]) -> Feedback:
    outputs = []
    for call, answer in zip(calls, answers, strict=True):
        if isinstance(answer, Failure):
            answer = tool_answer(call["function"]["name"], error=answer.cause)
        outputs.append(answer)
    return joined(outputs)


def _last_turn_ids(response: Response) -> tuple[list[int], list[int]]:
    """Return the prompt or reply that opens the model's newest turn, and that turn."""
    if not response.replies:
        return response.prompt_ids.tolist(), response.prefix_ids.tolist() + response.last_turn_ids
    return response.replies[-1].ids.tolist(), response.last_turn_ids


def _prefill(problem: Problem) -> str:
    """Return the start of the response, under --continue-final-message."""
    last = as_messages(problem.prompt)[-1]
    return last["content"] if problem.chat.continues and last["role"] == "assistant" else ""
