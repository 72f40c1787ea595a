"""Run untrusted Python under Landlock, seccomp and resource limits, without root or a container.

    caller --file descriptors--> supervisor --fork--> confined child, which runs one job of sandbox_guest.py

A supervisor is a fresh interpreter with an empty environment, kept between runs because a fork is cheaper than a
start. It passes descriptors on without reading them, so no child inherits a test's data in its memory. It also
outlives a killed caller just long enough to end the child and remove its folder.

docs/code.md lists the limits, and what the sandbox does not contain.

Contents: 1. the caller, 2. the supervisor, 3. confinement, 4. Landlock, 5. seccomp.
"""

import atexit
import contextlib
import ctypes
import errno
import gc
import importlib.util
import json
import os
import re
import resource
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import sandbox_guest

OPT_OUT = "PLAIN_RLVR_UNSAFE_CODE"
WALL_SECONDS_PER_CPU_SECOND = 3

_MAX_MEMORY = 1 << 30
_MAX_OUTPUT = 8 << 20
_MAX_WRITTEN = 64 << 20
_MAX_FILES = 256
_MAX_OPEN_FILES = 64
_MAX_THREADS = 64
_POLL_SECONDS = 0.01
_LIBC = ctypes.CDLL(None, use_errno=True)


# 1. The caller


@dataclass(frozen=True)
class Result:
    """How one job ended."""

    failure: str | None
    """None if the job exited with status 0 within every limit, else the reason."""
    stdout: bytes
    reply: bytes
    """What the job wrote to its channel."""


def run(job: dict[str, Any], stdin: bytes = b"", cpu_seconds: int = 1) -> Result:
    """Run one job in a fresh, confined process."""
    with _nameless_file() as channel, _started(job, stdin, channel.fileno(), cpu_seconds) as child:
        return Result(child.wait(), _contents(child.stdout), _contents(channel))


def run_pair(program: dict[str, Any], checker: dict[str, Any], cpu_seconds: int = 1) -> str | None:
    """Run two jobs in separate sandboxes, joined by their channels. Returns the reason if either fails."""
    program_end, checker_end = socket.socketpair()
    # The checker waits for the program, so its clock must run out later.
    checker_seconds = 3 * cpu_seconds
    with (
        program_end,
        checker_end,
        _started(program, b"", program_end.fileno(), cpu_seconds) as program_child,
        _started(checker, b"", checker_end.fileno(), checker_seconds) as checker_child,
    ):
        # Each job learns of the other's end only once no other process holds its channel.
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
        self.owner = os.getpid()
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
        arguments = [os.path.abspath(__file__), str(theirs.fileno()), tempfile.gettempdir(), packages]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-s", "-S", "-B", "-X", "utf8", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,  # A kill aimed at the caller's process group must leave it to clean up.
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
        return self.owner == os.getpid() and self._process.poll() is None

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
        return "output limit" if printed > _MAX_OUTPUT else failure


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
    """A file that no path leads to, in memory where the system allows it."""
    in_memory = hasattr(os, "memfd_create")
    with open(os.memfd_create("sandbox"), "w+b") if in_memory else tempfile.TemporaryFile() as file:
        file.write(content)
        file.seek(0)
        yield file


def _contents(file: IO[bytes]) -> bytes:
    """Read back what a child wrote."""
    file.seek(0)
    return file.read(_MAX_OUTPUT)


# 2. The supervisor


def _supervise(connection: socket.socket, temporary_root: str, packages: str) -> None:
    """Serve the caller until it hangs up, then exit. Returns only in a child, once that is confined."""
    # Schedulers signal every process of a job, and the trainer still needs scores to finish its step.
    for ignored in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(ignored, lambda *_: None)
    signalled, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)

    missing = _missing_protections()
    readable = _readable_paths(packages) if "Landlock" not in missing else {}
    sys.path[:] = [*sys.path[1:], packages] if packages else sys.path[1:]
    os.environ.pop("LD_LIBRARY_PATH", None)
    sandbox_guest.preload()
    gc.freeze()  # Otherwise each child's collector would touch, and so copy, every page.

    supervisor = os.getpid()
    message: Any = list(missing.values())
    folder, ruleset = "", None
    try:
        while True:
            if not os.path.isdir(folder) or os.listdir(folder):
                _remove(folder)
                if ruleset is not None:
                    os.close(ruleset)
                folder = tempfile.mkdtemp(prefix="plain-rlvr-sandbox-", dir=temporary_root)
                ruleset = _landlock_ruleset(readable, folder) if "Landlock" not in missing else None
            connection.sendall(json.dumps(message).encode() + b"\n")

            request, descriptors, _, _ = socket.recv_fds(connection, 32, 5)
            if not request:
                break
            child = os.fork()
            if child == 0:
                connection.close()
                _confine(supervisor, descriptors, folder, int(request), ruleset, "seccomp" not in missing)
                return
            for descriptor in descriptors:
                os.close(descriptor)
            message = _watch(child, folder, int(request), connection, signalled)
    except ConnectionError:
        pass
    finally:
        if os.getpid() == supervisor:
            _remove(folder)
    sys.exit()


def _watch(child: int, folder: str, cpu_seconds: int, connection: socket.socket, signalled: int) -> str | None:
    """Wait for a child, killing it if it passes a limit or the caller hangs up. Returns the reason if it failed."""
    deadline = time.monotonic() + WALL_SECONDS_PER_CPU_SECOND * cpu_seconds
    failure = None
    while failure is None:
        ready, _, _ = select.select([connection.fileno(), signalled], [], [], _POLL_SECONDS)
        if signalled in ready:
            os.read(signalled, 4096)
        failure = "the caller hung up" if connection.fileno() in ready else _passed_limit(child, folder, deadline)
        if failure is not None:
            os.kill(child, signal.SIGKILL)
        ended, status = os.waitpid(child, os.WNOHANG if failure is None else 0)
        if ended:
            break
    # Without seccomp, the child may have started others.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(status)
    if failure is not None or code == 0:
        return failure
    return f"exit status {code}" if code > 0 else f"signal {-code}"


def _passed_limit(child: int, folder: str, deadline: float) -> str | None:
    """Check the limits that the kernel cannot enforce for one unprivileged process."""
    # Time spent queueing for a core is not the program's, and counting it would tie rewards to the machine's load.
    queued_seconds = _process_counter(child, "schedstat", r"\d+ (\d+)") / 1e9
    if time.monotonic() > deadline + queued_seconds:
        return "wall time limit"
    if _process_counter(child, "status", r"\nThreads:\s+(\d+)") > _MAX_THREADS:
        return "thread limit"
    if _process_counter(child, "io", r"wchar: (\d+)") > _MAX_WRITTEN or _too_full(folder):
        return "disk limit"
    return None


def _process_counter(pid: int, file: str, pattern: str) -> int:
    """Read one number from /proc, or 0 where the system does not keep it."""
    try:
        match = re.search(pattern, Path(f"/proc/{pid}/{file}").read_text(errors="replace"))
    except OSError:
        return 0
    return int(match[1]) if match else 0


def _too_full(folder: str) -> bool:
    """Whether a folder holds too many entries or bytes, or has parts that cannot be counted."""
    pending, entries, size = [folder], 0, 0
    while pending:
        try:
            with os.scandir(pending.pop()) as listing:
                for entry in listing:
                    entries += 1
                    size += entry.stat(follow_symlinks=False).st_size
                    if entries > _MAX_FILES or size > _MAX_WRITTEN:
                        return True
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            return True
    return False


def _remove(folder: str) -> None:
    """Delete a child's folder. Unlike shutil.rmtree, these tools cope with any depth and any modes."""
    try:
        os.rmdir(folder)
    except FileNotFoundError:
        pass
    except OSError:
        tools = {"PATH": f"{os.defpath}:/run/current-system/sw/bin"}
        subprocess.run(["chmod", "-R", "u+rwx", folder], env=tools, check=False)
        subprocess.run(["rm", "-rf", folder], env=tools, check=False)


# 3. Confinement

_PR_SET_PDEATHSIG = 1
_PR_SET_SECCOMP = 22
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION = 0x20080522


def _confine(
    supervisor: int,
    descriptors: list[int],
    folder: str,
    cpu_seconds: int,
    ruleset: int | None,
    use_seccomp: bool,
) -> None:
    """Turn a fork of the supervisor into a sandbox. Nothing here can be undone from inside."""
    signal.set_wakeup_fd(-1)
    for handled in (signal.SIGTERM, signal.SIGCHLD, signal.SIGXFSZ):
        signal.signal(handled, signal.SIG_DFL)
    os.setsid()
    os.chdir(folder)
    os.environ.update(HOME=folder, TMPDIR=folder)
    tempfile.tempdir = None

    if sys.platform == "linux":
        _drop_privileges()
        _call(_LIBC.prctl, _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        if os.getppid() != supervisor:
            os._exit(1)
    if ruleset is not None:
        _call(_LIBC.syscall, _LANDLOCK_RESTRICT_SELF, ruleset, 0)
    for target, descriptor in enumerate(descriptors):
        os.dup2(descriptor, target)
    os.closerange(len(descriptors), max(*descriptors, ruleset or 0) + 1)

    limits = {
        resource.RLIMIT_CPU: cpu_seconds,
        resource.RLIMIT_FSIZE: _MAX_OUTPUT + 1,  # One byte more shows that the limit was passed.
        resource.RLIMIT_NOFILE: _MAX_OPEN_FILES,
        resource.RLIMIT_CORE: 1,  # Unlike 0, this also keeps Linux from piping a dump to a crash reporter.
    }
    if sys.platform == "linux":
        limits[resource.RLIMIT_AS] = _MAX_MEMORY
    for kind, limit in limits.items():
        _, ceiling = resource.getrlimit(kind)
        value = limit if ceiling == resource.RLIM_INFINITY else min(limit, ceiling)
        resource.setrlimit(kind, (value, value))
    if use_seccomp:
        _apply_seccomp()


def _drop_privileges() -> None:
    """Give up every capability, for good, so that root cannot raise its limits."""
    _call(_LIBC.prctl, _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call(_LIBC.capset, struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24))


def _missing_protections() -> dict[str, str]:
    """Try each protection in a throw-away process. Maps those that fail to a description for the user."""
    protections = {
        "Landlock": (_try_landlock, "Landlock, which guards files (it needs Linux 5.13 with landlock in lsm=)"),
        "seccomp": (_apply_seccomp, "seccomp, which guards the network and processes (Linux on x86_64 or aarch64)"),
    }
    missing = {}
    for name, (apply, description) in protections.items():
        child = os.fork()
        if child == 0:
            try:
                if sys.platform == "linux":
                    _drop_privileges()
                    apply()
                    os._exit(0)
            finally:
                os._exit(1)
        if os.waitpid(child, 0)[1] != 0:
            missing[name] = description
    return missing


def _call(function: Any, *arguments: int | bytes | None) -> int:
    """Call a C function that reports failure through errno. Variadic ones need integers at full width."""
    result = function(*(ctypes.c_long(value) if isinstance(value, int) else value for value in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


# 4. Landlock: which files can be opened. The numbers are those of linux/landlock.h.

_LANDLOCK_CREATE_RULESET = 444
_LANDLOCK_ADD_RULE = 445
_LANDLOCK_RESTRICT_SELF = 446
_WRITE_FILE = 1 << 1
_READ_FILE = 1 << 2
_READ_DIR = 1 << 3
_REMOVE_DIR = 1 << 4
_REMOVE_FILE = 1 << 5
_MAKE_DIR = 1 << 7
_MAKE_FILE = 1 << 8
_REFER = 1 << 13
_FIRST_VERSION_RIGHTS = _REFER - 1


def _readable_paths(packages: str) -> dict[Path, int]:
    """Map what a program may open outside its folder to its rights there: Python, NumPy and shared libraries.

    Files are granted one by one, because the folders that hold them may also hold the user's data or checkout.
    """
    standard_library = Path(os.__file__).parent
    paths = {standard_library: _READ_DIR, Path(os.devnull): _READ_FILE | _WRITE_FILE}
    whole = [path for path in standard_library.iterdir() if not path.name.endswith("-packages")]
    whole += [Path(path) for path in sys.path[1:] if path.endswith(("lib-dynload", ".zip"))]
    whole += [Path("/etc/ld.so.cache"), Path("/dev/urandom")]
    if packages:
        paths[Path(packages)] = _READ_DIR
        whole += [Path(packages, "numpy"), Path(packages, "numpy.libs")]

    loaded = re.findall(r"(/.*)/[^/\n]+\.so[.\d]*$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    library_folders = {*loaded, f"{sys.base_prefix}/lib", *os.environ.get("LD_LIBRARY_PATH", "").split(":")}
    for library_folder in library_folders - {""}:
        libraries = Path(library_folder).glob("*.so*")
        whole += [path for path in libraries if re.search(r"\.so[.\d]*$", path.name) and os.path.isfile(path)]
    return paths | {path: _READ_FILE | _READ_DIR if os.path.isdir(path) else _READ_FILE for path in whole}


def _landlock_ruleset(paths: dict[Path, int], folder: str | None) -> int:
    """Build a ruleset that denies all but these paths, and plain files and folders in `folder`."""
    version = _call(_LIBC.syscall, _LANDLOCK_CREATE_RULESET, None, 0, 1)
    # Later versions add truncation, ioctl, TCP and signals, which seccomp guards here on every version.
    handled = _FIRST_VERSION_RIGHTS | (_REFER if version >= 2 else 0)
    ruleset = _call(_LIBC.syscall, _LANDLOCK_CREATE_RULESET, struct.pack("Q", handled), 8, 0)
    if folder is not None:
        own = _READ_FILE | _WRITE_FILE | _READ_DIR | _MAKE_FILE | _MAKE_DIR | _REMOVE_FILE | _REMOVE_DIR | _REFER
        paths = paths | {Path(folder): own}
    for path, rights in paths.items():
        try:
            descriptor = os.open(path, os.O_PATH)
        except OSError:
            continue
        _call(_LIBC.syscall, _LANDLOCK_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights & handled, descriptor), 0)
        os.close(descriptor)
    return ruleset


def _try_landlock() -> None:
    """Raise unless Landlock works here."""
    _call(_LIBC.syscall, _LANDLOCK_RESTRICT_SELF, _landlock_ruleset({}, None), 0)


# 5. seccomp: which system calls can be made. What is not listed fails, so there is no socket, fork, exec, kill,
# chmod, chown, utime, xattr, link, ptrace or io_uring.

_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}  # Column below, and AUDIT_ARCH value.

# fmt: off
_SYSCALLS: dict[str, tuple[int, int | None]] = {
    # Open files
    "read": (0, 63), "write": (1, 64), "readv": (19, 65), "writev": (20, 66), "pread64": (17, 67),
    "pwrite64": (18, 68), "lseek": (8, 62), "close": (3, 57), "dup": (32, 23), "dup2": (33, None), "dup3": (292, 24),
    "pipe2": (293, 59), "ftruncate": (77, 46), "fsync": (74, 82), "fcntl": (72, 25), "ioctl": (16, 29),
    # Looking at paths
    "stat": (4, None), "fstat": (5, 80), "lstat": (6, None), "newfstatat": (262, 79), "statx": (332, 291),
    "access": (21, None), "faccessat": (269, 48), "faccessat2": (439, 439), "readlink": (89, None),
    "readlinkat": (267, 78), "getdents64": (217, 61), "getcwd": (79, 17), "chdir": (80, 49),
    # Paths, as far as Landlock allows
    "open": (2, None), "openat": (257, 56), "mkdir": (83, None), "mkdirat": (258, 34), "rmdir": (84, None),
    "unlink": (87, None), "unlinkat": (263, 35), "rename": (82, None), "renameat": (264, 38), "renameat2": (316, 276),
    # Memory
    "brk": (12, 214), "mmap": (9, 222), "munmap": (11, 215), "mremap": (25, 216), "mprotect": (10, 226),
    "madvise": (28, 233),
    # Threads
    "clone": (56, 220), "futex": (202, 98), "set_robust_list": (273, 99), "rseq": (334, 293),
    "sched_yield": (24, 124), "sched_getaffinity": (204, 123), "exit": (60, 93), "exit_group": (231, 94),
    # Its own signals and clocks
    "rt_sigaction": (13, 134), "rt_sigprocmask": (14, 135), "rt_sigreturn": (15, 139), "sigaltstack": (131, 132),
    "restart_syscall": (219, 128), "alarm": (37, None), "setitimer": (38, 103), "nanosleep": (35, 101),
    "clock_nanosleep": (230, 115), "clock_gettime": (228, 113), "clock_getres": (229, 114), "gettimeofday": (96, 169),
    "times": (100, 153), "getrusage": (98, 165),
    # Waiting, and the socket pair with which asyncio wakes itself
    "poll": (7, None), "ppoll": (271, 73), "select": (23, None), "pselect6": (270, 72), "epoll_create1": (291, 20),
    "epoll_ctl": (233, 21), "epoll_wait": (232, None), "epoll_pwait": (281, 22), "socketpair": (53, 199),
    "sendto": (44, 206), "recvfrom": (45, 207), "getsockname": (51, 204),
    # Facts about itself
    "getpid": (39, 172), "getppid": (110, 173), "gettid": (186, 178), "getuid": (102, 174), "geteuid": (107, 175),
    "getgid": (104, 176), "getegid": (108, 177), "getrandom": (318, 278), "uname": (63, 160), "sysinfo": (99, 179),
    "prlimit64": (302, 261),
}
# fmt: on

_Condition = tuple[int, int, int]  # Argument i, masked, equals a value.
_ALL_BITS = 0xFFFFFFFF
_CLONE_THREAD = 0x10000
_MAP_SHARED = 0x1
_MAP_ANONYMOUS = 0x20


def _open_conditions(flags: int) -> list[list[_Condition]]:
    """Allow O_TRUNC only with write access, which Landlock checks. It empties a file even in a read-only open."""
    return [[(flags, os.O_TRUNC, 0)], [(flags, os.O_ACCMODE, os.O_WRONLY)], [(flags, os.O_ACCMODE, os.O_RDWR)]]


# These calls are allowed only if one of their lists of conditions holds in full.
_CONDITIONS: dict[str, list[list[_Condition]]] = {
    "open": _open_conditions(flags=1),
    "openat": _open_conditions(flags=2),
    "clone": [[(0, _CLONE_THREAD, _CLONE_THREAD)]],
    # Writes through a shared mapping of a file would not count towards the disk limit.
    "mmap": [[(3, _MAP_SHARED, 0)], [(3, _MAP_ANONYMOUS, _MAP_ANONYMOUS)]],
    # F_DUPFD, F_GETFD, F_SETFD, F_GETFL, F_SETFL and F_DUPFD_CLOEXEC. Others can lock files and send signals.
    "fcntl": [[(1, _ALL_BITS, command)] for command in (0, 1, 2, 3, 4, 1030)],
    # TCGETS, FIONBIO, FIONCLEX and FIOCLEX.
    "ioctl": [[(1, _ALL_BITS, request)] for request in (0x5401, 0x5421, 0x5450, 0x5451)],
    # A datagram socket could send to any address.
    "socketpair": [[(0, _ALL_BITS, socket.AF_UNIX), (1, 0xF, socket.SOCK_STREAM)]],
    # Its own limits, not those of another process.
    "prlimit64": [[(0, _ALL_BITS, 0)]],
}

_LOAD, _AND, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06  # Classic BPF.
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16  # In struct seccomp_data.
_ALLOW, _FAIL_WITH, _KILL = 0x7FFF0000, 0x00050000, 0x80000000
_CLONE3 = 435


def _instruction(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    """One struct sock_filter."""
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)


def _rule(number: int, conditions: list[_Condition], verdict: int) -> list[bytes]:
    """Instructions that return `verdict` if the call matches, and otherwise fall through to the next rule."""
    rule = [_instruction(_RETURN, verdict)]
    for argument, mask, value in conditions:
        rule[:0] = [
            _instruction(_LOAD, _ARGUMENTS_OFFSET + 8 * argument),
            _instruction(_AND, mask),
            _instruction(_JUMP_IF_EQUAL, value, skip_if_false=len(rule)),
        ]
    return [_instruction(_LOAD, _NUMBER_OFFSET), _instruction(_JUMP_IF_EQUAL, number, skip_if_false=len(rule)), *rule]


def _seccomp_filter(machine: str) -> bytes:
    """Compile the tables above for one architecture."""
    column, architecture = _ARCHITECTURES[machine]
    instructions = [
        _instruction(_LOAD, _ARCHITECTURE_OFFSET),
        _instruction(_JUMP_IF_EQUAL, architecture, skip_if_true=1),
        _instruction(_RETURN, _KILL),
    ]
    for name, numbers in _SYSCALLS.items():
        number = numbers[column]
        if number is not None:
            for conditions in _CONDITIONS.get(name, [[]]):
                instructions += _rule(number, conditions, _ALLOW)
    # A filter cannot read clone3's flags. On ENOSYS, the C library falls back to clone.
    instructions += _rule(_CLONE3, [], _FAIL_WITH | errno.ENOSYS)
    instructions.append(_instruction(_RETURN, _FAIL_WITH | errno.EPERM))
    return b"".join(instructions)


def _apply_seccomp() -> None:
    """Put this process under the filter."""
    instructions = _seccomp_filter(os.uname().machine)
    buffer = ctypes.create_string_buffer(instructions)
    program = struct.pack("HP", len(instructions) // 8, ctypes.addressof(buffer))
    _call(_LIBC.prctl, _PR_SET_SECCOMP, 2, program, 0, 0)  # SECCOMP_MODE_FILTER


if __name__ == "__main__":
    _supervise(socket.socket(fileno=int(sys.argv[1])), *sys.argv[2:])
    # At the top level, so that a program ends as any script does: threads joined, exit hooks run, files flushed.
    sandbox_guest.main()
