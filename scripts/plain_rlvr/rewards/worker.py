"""A reward worker's own process: it holds one reward file, answers the pool's requests, and ends with its parent."""

import contextlib
import fcntl
import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from plain_rlvr.console import mask_secrets

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass(frozen=True)
class Result:
    """What became of one response."""

    score: float
    status: str
    """One of "ok", "no_answer" (`extract` found nothing and `correct` is 0), "timeout" and "error"."""
    extracted: str | None
    """What the reward file's `extract` found in the response."""
    error: str = ""
    correct: float = math.nan
    """How right the response is, from 0 to 1, whatever else `score` rewards. It defaults to `score`."""
    parts: dict[str, float] = field(default_factory=dict, hash=False)
    """The other numbers that the reward returned."""

    def __post_init__(self) -> None:
        if math.isnan(self.correct):
            object.__setattr__(self, "correct", self.score)


@dataclass(frozen=True)
class Failure:
    """Stands in for the reply to a request that raised, ran out of time or killed its worker."""

    status: str
    cause: str
    can_retry: bool = False  # an exception or a death may pass, unlike a broken contract or a time-out


@dataclass(frozen=True)
class Clock:
    """A notice to the pool: an `untimed` block begins, with so many seconds of its own, or it has ended (None)."""

    seconds: float | None
    at: float = field(default_factory=time.monotonic)  # the pool may read it much later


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


class RewardError(Exception):
    """The reward file breaks the contract."""


def serve(load: Callable[..., Any], path: str, function: str, connection_fd: str, lifeline_fd: str) -> None:
    """Load the reward file, then answer requests until the pool hangs up."""
    global _pool_connection
    # Schedulers signal every process of a job, and the trainer still needs scores to finish its step and save.
    # Unlike SIG_IGN, a handler is not passed on to the programs that a reward starts.
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    os.register_at_fork(  # a fork does keep the handlers, so it gets the usual ones before any signal can reach it
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS),
        after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS),
        after_in_child=_become_a_normal_process,
    )
    _die_with_parent(int(lifeline_fd))
    for descriptor in (connection_fd, lifeline_fd):
        os.set_inheritable(int(descriptor), False)
    connection = Connection(int(connection_fd))

    with contextlib.suppress(EOFError, OSError):
        try:
            reward = load(Path(path), function, connection.recv())
        except BaseException as error:
            connection.send(_failure(error, path))
            return
        connection.send(None)  # ready
        _pool_connection = connection
        with contextlib.closing(reward):
            while True:
                method, arguments = connection.recv()
                try:
                    reply = getattr(reward, method)(*arguments)
                except BaseException as error:
                    reply = _failure(error, path)
                connection.send(reply)


def _become_a_normal_process() -> None:
    global _pool_connection
    _pool_connection = None
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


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
    message = " ".join(mask_secrets(str(error)).split())[:1000]
    if isinstance(error, RewardError):
        return Failure("error", message)
    if isinstance(error, SystemExit) and isinstance(error.code, str):
        return Failure("error", message.removeprefix("error: "), can_retry=True)
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    place = f" ({Path(path).name}, line {lines[-1]})" if lines else ""
    return Failure("error", f"{type(error).__name__}: {message}{place}", can_retry=True)
