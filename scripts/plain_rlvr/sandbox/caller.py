"""The sandbox's API: run a job through a supervisor, and return its output and how it ended. Jobs share nothing."""

import atexit
import contextlib
import importlib.util
import json
import os
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from plain_rlvr import python_command
from plain_rlvr.console import user_error
from plain_rlvr.sandbox.confinement import MAX_OUTPUT

OPT_OUT = "PLAIN_RLVR_UNSAFE_CODE"
TIME_LIMIT_FAILURES = ("signal 9", "wall time limit")  # The kernel enforces the CPU limit with SIGKILL.

# The job is run at the top level, so that a program ends as any script does: threads joined, exit hooks run.
_SUPERVISOR_PROGRAM = """
from plain_rlvr.sandbox import guest, supervisor
supervisor.supervise(*sys.argv[1:])
guest.main()
"""


@dataclass(frozen=True)
class Outcome:
    """How one job ended."""

    failure: str | None
    """None if the job exited with status 0 within every limit, else the reason."""
    stdout: bytes
    reply: bytes
    """What the job wrote to its channel."""


def seconds_per_test() -> int:
    """Read the CPU time that one test may use: 6 s, or 2 s under PLAIN_RLVR_CODE_SECONDS=2."""
    value = os.environ.get("PLAIN_RLVR_CODE_SECONDS", "6")
    if not value.isdecimal() or int(value) < 1:
        raise user_error(f"PLAIN_RLVR_CODE_SECONDS is {value!r}; give a whole number of seconds, at least 1")
    return int(value)


def run(job: dict[str, Any], stdin: bytes = b"", cpu_seconds: int = 1) -> Outcome:
    """Run one job in a fresh, confined process."""
    with _nameless_file() as channel, _started(job, stdin, channel.fileno(), cpu_seconds) as child:
        return Outcome(child.wait(), _contents(child.stdout), _contents(channel))


def run_pair(program: dict[str, Any], checker: dict[str, Any], cpu_seconds: int = 1) -> str | None:
    """Run two jobs in separate sandboxes, joined by their channels. Returns the reason if either fails."""
    program_end, checker_end = socket.socketpair()
    # The checker waits for the program, so it needs a longer time limit.
    checker_seconds = 3 * cpu_seconds
    with (
        program_end,
        checker_end,
        _started(program, b"", program_end.fileno(), cpu_seconds) as program_child,
        _started(checker, b"", checker_end.fileno(), checker_seconds) as checker_child,
    ):
        # Close our copies, or a job would not see end-of-file when the other one exits.
        program_end.close()
        checker_end.close()
        failures = program_child.wait(), checker_child.wait()
    return failures[0] or failures[1]


def check_isolation() -> list[str]:
    """Name the protections that this system lacks. Raises RuntimeError if there are any, unless the user opted out."""
    supervisor = _Supervisor()
    supervisor.close()
    return supervisor.missing


class _Supervisor:
    """The caller's handle on one supervisor process, which runs one child at a time."""

    def __init__(self) -> None:
        self._owner = os.getpid()
        self._socket, theirs = socket.socketpair()
        self._replies = self._socket.makefile("rb")
        environment = {
            "LC_ALL": "C",
            "PYTHONHASHSEED": "0",
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "MALLOC_ARENA_MAX": "1",  # Otherwise each thread reserves 64 MiB of the address space.
        }
        # Some clusters' Pythons do not start without this.
        if "LD_LIBRARY_PATH" in os.environ:
            environment["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]
        numpy = importlib.util.find_spec("numpy")
        packages = str(Path(numpy.origin).parents[1]) if numpy and numpy.origin else ""
        arguments = [theirs.fileno(), tempfile.gettempdir(), packages]
        with theirs:
            self._process = subprocess.Popen(
                python_command(["-s", "-S", "-B", "-X", "utf8"], _SUPERVISOR_PROGRAM, *arguments),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,  # It must survive a kill of the caller's process group, to clean up.
            )
        self.missing: list[str] = self.receive()
        if self.missing and os.environ.get(OPT_OUT) != "1":
            self.close()
            raise RuntimeError(
                f"generated code cannot be isolated here. Missing: {'; '.join(self.missing)}. "
                f"On a disposable machine that holds no secrets, set {OPT_OUT}=1 to run it anyway"
            )

    def send(self, cpu_seconds: int, descriptors: list[int]) -> None:
        """Start a child on these descriptors: stdin, stdout, stderr, channel and job."""
        socket.send_fds(self._socket, [str(cpu_seconds).encode()], descriptors)

    def receive(self) -> Any:
        """Wait for the next message."""
        line = self._replies.readline()
        if not line:
            self.close()
            raise RuntimeError(f"the sandbox's supervisor ended with status {self._process.returncode}")
        return json.loads(line)

    def alive(self) -> bool:
        """Whether this process may still use the supervisor. A fork of the caller may not."""
        return self._owner == os.getpid() and self._process.poll() is None

    def close(self) -> None:
        """Hang up, and wait until the child and its folder are gone."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._replies.close()
        self._socket.close()
        self._process.wait()


@dataclass(frozen=True)
class _Child:
    """The caller's handle on a running job."""

    supervisor: _Supervisor
    stdout: IO[bytes]
    stderr: IO[bytes]

    def wait(self) -> str | None:
        """Wait for the end, and return the reason if the job failed."""
        failure = self.supervisor.receive()
        printed = sum(os.fstat(file.fileno()).st_size for file in (self.stdout, self.stderr))
        return "output limit" if printed > MAX_OUTPUT else failure


_idle_supervisors: list[_Supervisor] = []


@contextlib.contextmanager
def _started(job: dict[str, Any], stdin: bytes, channel: int, cpu_seconds: int) -> Iterator[_Child]:
    """Start a job. The block must call `wait`, or raise, which kills the job."""
    supervisor = _take_supervisor()
    try:
        with (
            _nameless_file(stdin) as stdin_file,
            _nameless_file() as stdout,
            _nameless_file() as stderr,
            _nameless_file(json.dumps(job).encode()) as job_file,
        ):
            descriptors = [stdin_file.fileno(), stdout.fileno(), stderr.fileno(), channel, job_file.fileno()]
            supervisor.send(cpu_seconds, descriptors)
            yield _Child(supervisor, stdout, stderr)
    except BaseException:
        supervisor.close()
        raise
    _idle_supervisors.append(supervisor)


def _take_supervisor() -> _Supervisor:
    """Reuse an idle supervisor, or start one."""
    with contextlib.suppress(IndexError):
        while True:
            supervisor = _idle_supervisors.pop()
            if supervisor.alive():
                return supervisor
    return _Supervisor()


@atexit.register
def _close_supervisors() -> None:
    """End this process's idle supervisors."""
    while _idle_supervisors:
        supervisor = _idle_supervisors.pop()
        if supervisor.alive():
            supervisor.close()


@contextlib.contextmanager
def _nameless_file(content: bytes = b"") -> Iterator[IO[bytes]]:
    """An anonymous file, in memory where the system allows it."""
    in_memory = hasattr(os, "memfd_create")
    with open(os.memfd_create("sandbox"), "w+b") if in_memory else tempfile.TemporaryFile() as file:
        file.write(content)
        file.seek(0)
        yield file


def _contents(file: IO[bytes]) -> bytes:
    """Read back what a child wrote."""
    file.seek(0)
    return file.read(MAX_OUTPUT)
