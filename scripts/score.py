"""Score responses with a reward file, in a pool of worker processes that can be killed.

    python scripts/score.py REWARD FILE.jsonl

REWARD is `math`, `dapo`, `code`, `last-number`, `FILE.py` or `FILE.py:function`. Each row of FILE.jsonl holds a
`response` and an `answer`. One JSON line per row goes to stdout, and a summary to stderr.

A reward file defines `score(response, answer)` or `score(response, answer, row)`, which returns a number in [0, 1].
It may also define `extract`, `check_answer`, `check_setup`, `INSTRUCTION` and `TIMEOUT`: see docs/rewards.md.

Only the workers import the reward file, so a reward that hangs or crashes costs one response and not the run.
"""

import argparse
import contextlib
import fcntl
import hashlib
import importlib.util
import inspect
import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, Self

_SCRIPTS = Path(__file__).resolve().parent
_BUILT_IN = {
    "math": _SCRIPTS / "verify_math.py",
    "dapo": _SCRIPTS / "verify_dapo.py",
    "code": _SCRIPTS / "verify_code.py",
    "last-number": _SCRIPTS / "verify_last_number.py",
}
_DEFAULT_TIMEOUT = 30.0
_LOAD_TIMEOUT = 300.0  # Imports from a busy network file system can take minutes.
_MAX_DEFAULT_WORKERS = 32
_CHUNK = 64
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_WORKER_PROGRAM = "import sys; sys.path.insert(0, sys.argv[1]); import score; score._serve(*sys.argv[2:])"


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
class _Failure:
    """Stands in for the reply to a request that raised, ran out of time or killed its worker."""

    status: str
    cause: str


# The pool, in the calling process


class Pool:
    """Persistent workers that each hold one reward file. Any thread may call it; calls take turns.

    `workers` defaults to this rank's share of the node's cores. `timeout` is in seconds per response, counted from
    when a worker takes it up, and defaults to the file's `TIMEOUT`.
    """

    def __init__(self, reward: str, workers: int | None = None, timeout: float | None = None) -> None:
        if workers is not None and workers < 1:
            raise SystemExit(f"error: --reward-workers is {workers}; give a number from 1 up")
        if timeout is not None and not timeout > 0:
            raise SystemExit(f"error: --reward-timeout is {timeout}; give a number of seconds above 0")
        self._reward = reward
        self._path, self._function = _locate(reward)
        self._lock = threading.Lock()
        self.workers = workers or _default_workers()
        self.fingerprint = _fingerprint(self._path, self._function)

        # One worker is enough to check the file. The others start when a batch needs them.
        self._running = [_Worker(self._path, self._function)]
        try:
            features = self._loaded(self._running[0].receive())
            self.instruction: str | None = features["instruction"]
            self.has_extract: bool = features["has_extract"]
            self.takes_row: bool = features["takes_row"]
            self.timeout: float = timeout or features["timeout"]
            self._checks_answers: bool = features["checks_answers"]
            (refusal,) = self._map("check_setup", [()], _LOAD_TIMEOUT)
            self._loaded(refusal)
        except BaseException:
            self.close()
            raise

    def score(
        self,
        responses: Sequence[str],
        answers: Sequence[Any],
        rows: Sequence[dict[str, Any]] | None = None,
    ) -> list[Result]:
        """Score each response against its answer. The results are in the same order."""
        if rows is None or not self.takes_row:
            rows = [{}] * len(responses)
        replies = self._map("score", list(zip(responses, answers, rows, strict=True)), self.timeout)
        return [
            Result(0.0, reply.status, None, reply.cause) if isinstance(reply, _Failure) else reply for reply in replies
        ]

    def unreadable(self, answers: Sequence[Any]) -> dict[int, str]:
        """Map the index of each reference that the file's `check_answer` rejects to the reason."""
        if not self._checks_answers:
            return {}
        # A round trip costs more than checking an integer, so only chunks that fail are checked answer by answer.
        chunks = [range(start, min(start + _CHUNK, len(answers))) for start in range(0, len(answers), _CHUNK)]
        replies = self._map("check_answers", [tuple(answers[i] for i in chunk) for chunk in chunks], self.timeout)
        suspects = [index for chunk, reply in zip(chunks, replies, strict=True) if reply is not None for index in chunk]
        replies = self._map("check_answers", [(answers[index],) for index in suspects], self.timeout)
        return {index: reply.cause for index, reply in zip(suspects, replies, strict=True) if reply is not None}

    def close(self) -> None:
        """End the workers, and whatever they started."""
        with self._lock:
            for worker in self._running:
                worker.connection.close()
            for worker in self._running:
                worker.stop(grace=1.0)
            self._running = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _map(self, method: str, calls: Sequence[tuple], timeout: float) -> list[Any]:
        """Call a method of `_RewardFile` once per tuple of arguments. A call that fails yields a `_Failure`."""
        waiting = deque(enumerate(calls))
        replies: dict[int, Any] = {}
        with self._lock:
            try:
                while len(replies) < len(calls):
                    while len(self._running) < min(self.workers, len(calls) - len(replies)):
                        self._running.append(_Worker(self._path, self._function))
                    for worker in self._running:
                        if waiting and worker.idle:
                            index, arguments = waiting[0]
                            if worker.send(index, (method, arguments), timeout):
                                waiting.popleft()
                    self._collect(replies)
            finally:
                # After an interrupt, a late reply must not be taken for part of the next batch.
                for worker in self._running:
                    if worker.job is not None:
                        worker.stop()
                self._running = [worker for worker in self._running if not worker.stopped]
        return [replies[index] for index in range(len(calls))]

    def _collect(self, replies: dict[int, Any]) -> None:
        """Wait for the next reply or deadline, file every reply that has come, and drop the workers that ended."""
        working = [worker for worker in self._running if not worker.idle and not worker.stopped]
        patience = min((worker.seconds_left() for worker in working), default=0.0)
        ready = wait([worker.connection for worker in working], patience)
        for worker in working:
            if worker.connection not in ready and worker.seconds_left() > 0:
                continue
            job = worker.job
            reply = worker.receive()
            if job is None:
                self._loaded(reply)
            elif not isinstance(reply, _Clock):
                replies[job] = reply
        self._running = [worker for worker in self._running if not worker.stopped]

    def _loaded(self, reply: Any) -> Any:
        """Pass on a reply from a worker's start-up, or stop the run if it is a failure."""
        if isinstance(reply, _Failure):
            raise SystemExit(f"error: --reward {self._reward} cannot be used: {reply.cause}")
        return reply


@dataclass(frozen=True)
class _Clock:
    """A worker's notice that it is entering or leaving `untimed`."""

    paused: bool


class _Worker:
    """The pool's handle on one worker process, which is loading, idle, on a job or stopped."""

    def __init__(self, path: Path, function: str) -> None:
        self.connection, their_connection = Pipe()
        their_lifeline, self._lifeline = Pipe(duplex=False)
        descriptors = [their_connection.fileno(), their_lifeline.fileno()]
        arguments = [str(argument) for argument in (_SCRIPTS, path, function, *descriptors)]
        # The child inherits this mask, which protects it until it has set its own handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _WORKER_PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=2,  # A reward's prints stay visible without mixing into the scores on stdout.
                pass_fds=descriptors,
                env={"OMP_NUM_THREADS": "1", **os.environ},
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            their_connection.close()
            their_lifeline.close()
        self.job: int | None = None
        self.idle = False
        self.stopped = False
        self._timeout = _LOAD_TIMEOUT
        self._deadline = time.monotonic() + _LOAD_TIMEOUT

    def seconds_left(self) -> float:
        """Time until the deadline, capped because `wait` cannot take an infinite one."""
        return max(0.0, min(self._deadline - time.monotonic(), 3600.0))

    def send(self, job: int, request: tuple, timeout: float) -> bool:
        """Start a job. Returns False if the worker died while idle, so that another can have the job."""
        self.job, self.idle = job, False
        try:
            self.connection.send(request)
        except OSError:
            self.stop()
            return False
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        return True

    def receive(self) -> Any:
        """Return the next message, or a `_Failure` if the worker dies or reaches its deadline first."""
        if not self.connection.poll(self.seconds_left()):
            self.stop()
            return _Failure("timeout", f"no result within {self._timeout:g} s")
        try:
            message = self.connection.recv()
        except (EOFError, OSError):
            self.stop(grace=1.0)
            code = self._process.returncode
            how = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit status {code}"
            return _Failure("error", f"the worker process died ({how})")
        if isinstance(message, _Clock):
            self._deadline = time.monotonic() + (_LOAD_TIMEOUT if message.paused else self._timeout)
        else:
            self.job, self.idle = None, True
        return message

    def stop(self, grace: float = 0.0) -> None:
        """Kill the worker's process group, after giving the worker `grace` seconds to end by itself."""
        if self.stopped:
            return
        self.job, self.idle, self.stopped = None, False, True
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self.connection.close()
        self._lifeline.close()


def _locate(reward: str) -> tuple[Path, str]:
    """Resolve a value of --reward to a file and the name of a function in it."""
    name, colon, function = reward.rpartition(":")
    if not colon or not function.isidentifier():
        name, function = reward, "score"
    path = _BUILT_IN.get(name, Path(name).expanduser())
    if not path.exists() and _SCRIPTS / name in _BUILT_IN.values():
        path = _SCRIPTS / name
    if not path.is_file() or path.suffix != ".py":
        raise SystemExit(
            f"error: --reward {reward}: there is no Python file {path}; "
            f"give one of {', '.join(_BUILT_IN)}, or FILE.py, or FILE.py:function"
        )
    return path.resolve(), function


def _fingerprint(path: Path, function: str) -> str:
    """Identify a reward, so that a resumed run can tell whether it has changed."""
    for name, built_in in _BUILT_IN.items():
        if path == built_in:
            return name if function == "score" else f"{name}:{function}"
    return hashlib.sha256(path.read_bytes() + b"\0" + function.encode()).hexdigest()[:16]


def _default_workers() -> int:
    """This rank's share of the cores that the job may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A container sees all of its host's cores, whatever its quota. With no quota, the file says "max".
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(1, min(cores // ranks, _MAX_DEFAULT_WORKERS))


def check_results(results: Sequence[Result]) -> None:
    """Stop the run if the reward failed on most of a batch, or finished on none of it."""
    errors = [result.error for result in results if result.status == "error"]
    timeouts = [result.error for result in results if result.status == "timeout"]
    if 2 * len(errors) > len(results):
        cause, _ = Counter(errors).most_common(1)[0]
        raise SystemExit(
            f"error: --reward failed on {len(errors)} of {len(results)} responses, most often with {cause}; "
            "mend the reward, which should return 0 for a response that it cannot judge"
        )
    if timeouts and len(errors) + len(timeouts) == len(results):
        raise SystemExit(
            f"error: --reward timed out on {len(timeouts)} of {len(results)} responses ({timeouts[0]}) "
            "and scored none; raise --reward-timeout or make the reward faster"
        )


# The worker, in its own process

_pool_connection: Connection | None = None


@contextlib.contextmanager
def untimed() -> Iterator[None]:
    """For reward files: do one-off work, such as a slow import, outside the current response's time limit.

    Otherwise a short limit would kill every new worker in the middle of the same import.
    """
    if _pool_connection is not None:
        _pool_connection.send(_Clock(paused=True))
    try:
        yield
    finally:
        if _pool_connection is not None:
            _pool_connection.send(_Clock(paused=False))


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


def _serve(path: str, function: str, connection_fd: str, lifeline_fd: str) -> None:
    """Load the reward file, then answer requests until the pool hangs up."""
    global _pool_connection
    # Schedulers signal every process of a job, and the trainer still needs scores to finish its step and save.
    # Unlike SIG_IGN, a handler is not passed on to the programs that a reward starts.
    for stop_signal in _STOP_SIGNALS:
        signal.signal(stop_signal, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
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


def _failure(error: BaseException, path: str) -> _Failure:
    """Describe an exception in one line, with the last place in the reward file that it passed through."""
    message = " ".join(str(error).split())[:1000]
    if isinstance(error, _RewardError):
        return _Failure("error", message)
    if isinstance(error, SystemExit) and isinstance(error.code, str):
        return _Failure("error", message.removeprefix("error: "))
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    place = f" ({Path(path).name}, line {lines[-1]})" if lines else ""
    return _Failure("error", f"{type(error).__name__}: {message}{place}")


# The command line


def score_file(reward: str, path: str) -> None:
    """Print one JSON line per row of a JSONL file, in order, and a summary on stderr."""
    rows = _read_rows(path)
    # JSON files often hold a math answer as a number, and rewards are promised a string.
    answers = [str(row["answer"]) if isinstance(row["answer"], int | float) else row["answer"] for row in rows]
    with Pool(reward) as pool:
        unreadable = pool.unreadable(answers)
        results = pool.score([row["response"] for row in rows], answers, rows)
    for result in results:
        print(json.dumps(asdict(result)))

    for index, reason in list(unreadable.items())[:5]:
        print(f"warning: the answer of row {index + 1} is unreadable: {reason}", file=sys.stderr)
    statuses = Counter(result.status for result in results)
    mean = sum(result.score for result in results) / len(results)
    print(
        f"{len(results)} rows, mean score {mean:.4f}; correct: {sum(result.score == 1 for result in results)}, "
        f"no answer: {statuses['no_answer']}, timed out: {statuses['timeout']}, errors: {statuses['error']}, "
        f"unreadable answers: {len(unreadable)}",
        file=sys.stderr,
    )
    check_results(results)


def _read_rows(path: str) -> list[dict[str, Any]]:
    """Read a JSONL file whose rows each hold a response and an answer."""
    try:
        lines = Path(path).read_bytes().splitlines()
    except OSError as error:
        raise SystemExit(f"error: cannot read {path}: {error.strerror}; give a JSONL file") from None
    rows = []
    mend = 'each line must look like {"response": "...", "answer": ...}'
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except ValueError as error:
            raise SystemExit(f"error: {path}, line {number} is not JSON ({error}); {mend}") from None
        if not isinstance(row, dict) or not isinstance(row.get("response"), str):
            raise SystemExit(f'error: {path}, line {number} has no "response" text; {mend}')
        if "answer" not in row:
            raise SystemExit(f'error: {path}, line {number} has no "answer"; {mend}')
        rows.append(row)
    if not rows:
        raise SystemExit(f"error: {path} has no rows; {mend}")
    return rows


def main(reward: str | None = None) -> None:
    """Run the command line of this script or, given `reward`, that of one reward file."""
    parser = argparse.ArgumentParser(description="Score each row of a JSONL file, and print one JSON line per row.")
    if reward is None:
        parser.add_argument("reward", help=f"{', '.join(_BUILT_IN)}, FILE.py or FILE.py:function")
    parser.add_argument("file", help='a JSONL file whose rows have "response" and "answer"')
    args = parser.parse_args()
    score_file(reward or args.reward, args.file)


if __name__ == "__main__":
    # Workers send instances of `score.Result` and `score._Failure`, which are not this copy's classes.
    import score

    score.main()
