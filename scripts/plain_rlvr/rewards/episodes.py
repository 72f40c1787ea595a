"""In a reward worker: an `Env` answers the model's turns. A file's `TOOLS` and `reply` are an `Env` without state."""

import contextlib
import importlib
import math
import random
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any

from plain_rlvr.console import mask_secrets
from plain_rlvr.rewards.values import Reward, as_text, quoted, read_reply, read_reward, shortened
from plain_rlvr.rewards.worker import RewardError, untimed

Message = dict[str, Any]


@dataclass(frozen=True)
class Question:
    """A finished turn of the model, with all that a worker needs to answer it."""

    messages: list[Message]  # up to that turn
    row: dict[str, Any]
    offered: list[str] | None = None  # the tools that the prompt shows, by default all
    episode: int | None = None  # a number for the response, if the file's `Env` answers it
    seed: int = 0
    history: Sequence[tuple[list[Message], Reward | None]] = ()  # each earlier turn with its reply, and its reward
    max_characters: float = math.inf  # a longer answer cannot fit into the response


@dataclass(frozen=True)
class Feedback:
    """Without messages, the response ends."""

    messages: list[Message]
    reward: Reward | None = None
    tool_errors: list[str] = field(default_factory=list)  # one for each call, and empty where the call worked
    is_too_long: bool = False  # then its messages stay in the worker


def tool_answer(name: str | None, output: str = "", error: str = "") -> Feedback:
    """A template may show the tool's name as it is, so give none that the model made up."""
    message = {"role": "tool", "content": mask_secrets(f"Error: {error}" if error else output)}
    return Feedback([message | {"name": name} if name else message], tool_errors=[shortened(error)])


def joined(answers: Sequence[Feedback]) -> Feedback:
    """The answers to several tool calls, as one."""
    messages = [message for answer in answers for message in answer.messages]
    errors = [error for answer in answers for error in answer.tool_errors]
    return Feedback(messages, tool_errors=errors, is_too_long=any(answer.is_too_long for answer in answers))


class Episodes:
    """The `Env` of each response that this worker is answering."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module
        self._envs: dict[int, Any] = {}
        self._generators: dict[int, tuple[Any, Any]] = {}
        if hasattr(module, "Env"):  # now, since a short time limit would kill every new worker in this import
            importlib.import_module("numpy.random")

    def answer(self, question: Question, timeout: float) -> Feedback:
        if question.episode is None:
            answer = self._answer(_Reply(self._module, question), question.messages[-1], question.offered)
        else:
            with self._own_generators(question.episode, question.seed):
                if question.episode not in self._envs:
                    self._build(question.episode, question, timeout)
                answer = self._answer(self._envs[question.episode], question.messages[-1], question.offered)
        length = sum(len(message["content"].strip()) for message in answer.messages)  # a template may strip them
        return replace(answer, messages=[], is_too_long=True) if length > question.max_characters else answer

    def close(self, episode: int) -> None:
        env = self._envs.pop(episode, None)
        self._generators.pop(episode, None)
        if hasattr(env, "close"):
            env.close()

    def close_all(self) -> None:
        for episode in list(self._envs):
            try:
                self.close(episode)
            except Exception as error:  # the pool has hung up, and the others still need closing
                print(f"warning: Env.close failed with {mask_secrets(repr(error))}", file=sys.stderr)

    def _build(self, episode: int, question: Question, timeout: float) -> None:
        """Make the `Env`, and replay any turns that another one has answered. Each has a time limit of its own."""
        with untimed(timeout):
            env = self._envs[episode] = self._module.Env(question.row, question.seed)
        for (turn, *reply), reward in question.history:
            with untimed(timeout):
                again = self._answer(env, turn, question.offered)
            if (again.messages, again.reward and again.reward["score"]) != (reply, reward and reward["score"]):
                raise RewardError(
                    f"a rebuilt Env answered the turn {quoted(turn['content'])} otherwise than before; "
                    "let nothing but its row, its seed and the model's turns decide what it does"
                )

    def _answer(self, env: Any, turn: Message, offered: list[str] | None) -> Feedback:
        if calls := turn.get("tool_calls"):
            tools = {tool.__name__: tool for tool in getattr(self._module, "TOOLS", None) or ()}
            tools |= {name: getattr(env, name) for name in getattr(env, "TOOLS", None) or ()}
            tools = {name: tool for name, tool in tools.items() if offered is None or name in offered}
            return joined([_call(tools, **call["function"]) for call in calls])
        outcome = env.step(turn["content"])
        if not isinstance(outcome, tuple | list) or len(outcome) != 3:
            raise RewardError(f"Env.step returned {quoted(outcome)}; return (reply, reward, done)")
        reply, reward, done = outcome
        return Feedback([] if done else read_reply(reply), read_reward(reward, is_a_part=True))

    @contextlib.contextmanager
    def _own_generators(self, episode: int, seed: int) -> Iterator[None]:
        """Games use Python's and NumPy's global generators, so the episodes of a worker would disturb each other."""
        import numpy as np  # most workers never need it

        if episode in self._generators:
            random.setstate(self._generators[episode][0])
            np.random.set_state(self._generators[episode][1])
        else:
            random.seed(seed)
            np.random.seed(seed)
        yield
        self._generators[episode] = random.getstate(), np.random.get_state()


class _Reply:
    """The file's `reply` as an `Env`. Since it has no state, any worker can make one for any turn."""

    def __init__(self, module: ModuleType, question: Question) -> None:
        self._reply, self._question = getattr(module, "reply", None), question

    def step(self, text: str) -> tuple[Any, float, bool]:
        return self._reply(self._question.messages, self._question.row) if callable(self._reply) else None, 0, False


def _call(tools: dict[str, Any], name: str, arguments: dict[str, Any]) -> Feedback:
    if name not in tools:
        return tool_answer(None, error=as_text(f"there is no tool {name}; the tools are {', '.join(tools)}"))
    try:
        return tool_answer(name, as_text(tools[name](**arguments)))
    except (Exception, SystemExit) as error:
        return tool_answer(name, error=as_text(f"{type(error).__name__}: {error}"))
