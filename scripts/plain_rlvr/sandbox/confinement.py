"""Confine this process permanently: drop privileges, and limit resources, files (Landlock) and syscalls (seccomp)."""

import ctypes
import errno
import os
import re
import resource
import signal
import socket
import struct
import sys
import tempfile
from pathlib import Path
from typing import Any

MAX_OUTPUT = 8 << 20
_MAX_MEMORY = 1 << 30
_MAX_OPEN_FILES = 64

_LIBC = ctypes.CDLL(None, use_errno=True)
_PR_SET_PDEATHSIG = 1
_PR_SET_SECCOMP = 22
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION = 0x20080522


def confine(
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
        resource.RLIMIT_FSIZE: MAX_OUTPUT + 1,  # The extra byte shows that the limit was exceeded.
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
    """Give up every capability permanently, so that root cannot raise its limits."""
    _call(_LIBC.prctl, _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call(_LIBC.capset, struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24))


def missing_protections() -> dict[str, str]:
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


# Landlock: which files can be opened. The numbers are those of linux/landlock.h.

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


def readable_paths(packages: str) -> dict[Path, int]:
    """Map what a program may open outside its folder to its rights there: Python, NumPy and shared libraries.

    Files are granted one by one, because the folders that hold them may also hold the user's data or checkout.
    """
    standard_library = Path(os.__file__).parent
    paths = {standard_library: _READ_DIR, Path(os.devnull): _READ_FILE | _WRITE_FILE}
    whole = [path for path in standard_library.iterdir() if not path.name.endswith("-packages")]
    whole += [Path(path) for path in sys.path if path.endswith(("lib-dynload", ".zip"))]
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


def landlock_ruleset(paths: dict[Path, int], folder: str | None) -> int:
    """Build a ruleset that denies all but these paths, and plain files and folders in `folder`."""
    version = _call(_LIBC.syscall, _LANDLOCK_CREATE_RULESET, None, 0, 1)
    # Later versions add truncation, ioctl, TCP and signals, which seccomp guards here on every version.
    handled = _FIRST_VERSION_RIGHTS | (_REFER if version >= 2 else 0)
    ruleset = _call(_LIBC.syscall, _LANDLOCK_CREATE_RULESET, struct.pack("Q", handled), 8, 0)
    if folder is not None:
        rights = _READ_FILE | _WRITE_FILE | _READ_DIR | _MAKE_FILE | _MAKE_DIR | _REMOVE_FILE | _REMOVE_DIR | _REFER
        paths = paths | {Path(folder): rights}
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
    _call(_LIBC.syscall, _LANDLOCK_RESTRICT_SELF, landlock_ruleset({}, None), 0)


# seccomp: which system calls can be made. What is not listed fails, so there is no socket, fork, exec, kill,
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
