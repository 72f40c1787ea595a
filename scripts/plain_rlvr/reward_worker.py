"""A reward worker's own process: it holds one reward file, answers the pool's requests, and ends with its parent."""

import contextlib
import fcntl
import importlib.util
import inspect
import math
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_DEFAULT_TIMEOUT = 30.0


@dataclass(frozen=True)
class Result:
    """What became of one response."""

    score: float
    status: str
    """One of "ok", "no_answer" (`extract` found nothing and the score is 0), "timeout" and "error"."""
    extracted: str | None
    """What the reward file's `extract` found in the response."""
    error: str = ""


@dataclass(frozen=True)
class Failure:
    """Stands in for the reply to a request that raised, ran out of time or killed its worker."""

    status: str
    cause: str


@dataclass(frozen=True)
class Clock:
    """A notice to the pool: an `untimed` block begins, with so many seconds of its own, or it has ended (None)."""

    seconds: float | None


_pool_connection: Connection | None = None


@contextlib.contextmanager
def untimed(seconds: float = math.inf) -> Iterator[None]:
    """For reward files: do one-off work, such as a slow import, outside the current response's time limit.

    Otherwise a short limit would kill every new worker in the middle of the same import. The block has no limit
    but `seconds`.
    """
    if _pool_connection is not None:
        _pool_connection.send(Clock(seconds))
    try:
        yield
    finally:
        if _pool_connection is not None:
            _pool_connection.send(Clock(None))


class _RewardError(Exception):
    """The reward file breaks the contract."""


class _RewardFile:
    """An imported reward file. The pool calls its public methods by name."""

    def __init__(self, path: Path, function: str) -> None:
        sys.path.insert(0, str(path.parent))
        spec = importlib.util.spec_from_file_location("reward_file", path)
        assert spec is not None and spec.loader is not None
        self._module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self._module)

        if not callable(getattr(self._module, function, None)):
            raise _RewardError(f"{path.name} has no function {function}; define {function}(response, answer)")
        self._score = getattr(self._module, function)
        self._extract = getattr(self._module, "extract", None)
        if inspect.iscoroutinefunction(self._score):
            raise _RewardError(f"{function} is async; make it a plain function, which may call asyncio.run")
        signature = inspect.signature(self._score)
        self._takes_row = "row" in signature.parameters
        try:
            signature.bind("response", "answer", **({"row": {}} if self._takes_row else {}))
        except TypeError:
            raise _RewardError(
                f"{function}({', '.join(signature.parameters)}) has the wrong signature; "
                f"write {function}(response, answer) or {function}(response, answer, row)"
            ) from None

    def features(self) -> dict[str, Any]:
        """Describe the optional parts of the file."""
        instruction = getattr(self._module, "INSTRUCTION", None)
        if not isinstance(instruction, str | None):
            raise _RewardError(f"INSTRUCTION is {instruction!r}; make it a string")
        timeout = getattr(self._module, "TIMEOUT", _DEFAULT_TIMEOUT)
        if not isinstance(timeout, int | float) or not timeout > 0:
            raise _RewardError(f"TIMEOUT is {timeout!r}; make it a number of seconds above 0")
        return {
            "instruction": instruction,
            "timeout": float(timeout),
            "takes_row": self._takes_row,
            "has_extract": self._extract is not None,
            "checks_answers": hasattr(self._module, "check_answer"),
        }

    def score(self, response: str, answer: Any, row: dict[str, Any]) -> Result:
        """Score one response, and check that the score is a number in [0, 1]."""
        value = self._score(response, answer, row=row) if self._takes_row else self._score(response, answer)
        if not hasattr(value, "__float__") or not 0 <= float(value) <= 1:
            raise _RewardError(f"a score of {value!r:.60}, which is not a number in [0, 1]")
        if self._extract is None:
            return Result(float(value), "ok", None)
        extracted = self._extract(response)
        if extracted is None:
            return Result(float(value), "ok" if float(value) > 0 else "no_answer", None)
        return Result(float(value), "ok", str(extracted))

    def check_answers(self, *answers: Any) -> None:
        """Raise at the first reference that the file cannot read."""
        try:
            for answer in answers:
                self._module.check_answer(answer)
        except ValueError as error:
            raise _RewardError(str(error)) from None

    def check_setup(self) -> None:
        """Raise if the file refuses to run here."""
        if hasattr(self._module, "check_setup"):
            self._module.check_setup()


def serve(path: str, function: str, connection_fd: str, lifeline_fd: str) -> None:
    """Load the reward file, then answer requests until the pool hangs up."""
    global _pool_connection
    # Schedulers signal every process of a job, and the trainer still needs scores to finish its step and save.
    # Unlike SIG_IGN, a handler is not passed on to the programs that a reward starts.
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    _die_with_parent(int(lifeline_fd))
    for descriptor in (connection_fd, lifeline_fd):
        os.set_inheritable(int(descriptor), False)
    connection = Connection(int(connection_fd))

    with contextlib.suppress(EOFError, OSError):
        try:
            reward = _RewardFile(Path(path), function)
            features = reward.features()
        except BaseException as error:
            connection.send(_failure(error, path))
            return
        connection.send(features)
        _pool_connection = connection
        while True:
            method, arguments = connection.recv()
            try:
                reply = getattr(reward, method)(*arguments)
            except BaseException as error:
                reply = _failure(error, path)
            connection.send(reply)


def _die_with_parent(lifeline: int) -> None:
    """Have this process group killed when the pool's end of the pipe closes, as it does however the pool ends."""
    if sys.platform == "linux":
        # The kernel sends the signal, so this works while a huge multiplication holds the GIL. PR_SET_PDEATHSIG
        # would fire too early: when the thread that started the worker ends.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        return

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def _failure(error: BaseException, path: str) -> Failure:
    """Describe an exception in one line, with the last place in the reward file that it passed through."""
    message = " ".join(str(error).split())[:1000]
    if isinstance(error, _RewardError):
        return Failure("error", message)
    if isinstance(error, SystemExit) and isinstance(error.code, str):
        return Failure("error", message.removeprefix("error: "))
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    place = f" ({Path(path).name}, line {lines[-1]})" if lines else ""
    return Failure("error", f"{type(error).__name__}: {message}{place}")
