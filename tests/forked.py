"""Run a Python command in a fork of a server that has imported the libraries, which takes a new interpreter 6 seconds.

The command imports the project itself, and the ranks that torchrun starts for it are forks of it in turn. A fork
cannot show what a program imports, how Python shuts down, or the effect of variables that libraries read on import.
"""

import contextlib
import gc
import logging
import multiprocessing
import os
import runpy
import signal
import site
import subprocess
import sys
import sysconfig
import tempfile
import traceback
from pathlib import Path

LIBRARIES = """torch._dynamo torch.distributed.fsdp torch.distributed.run peft tyro._parsers
transformers.models.llama.modeling_llama transformers.models.auto.tokenization_auto"""
_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())

_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(LIBRARIES.split())


class Process:
    """A running command, with the commonest methods of `subprocess.Popen`. `stdout` and `stderr` name files."""

    def __init__(self, argv, cwd=".", env=None, stdout=os.devnull, stderr=None):
        self.args = [str(word) for word in argv]
        assert self.args[0] == sys.executable
        place = os.path.abspath(cwd), dict(os.environ if env is None else env)
        self._process = _server.Process(target=_start, args=(self.args, *place, stdout, stderr))
        self._process.start()
        self.pid, self.kill, self.terminate = self._process.pid, self._process.kill, self._process.terminate

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=900):
        self._process.join(timeout)
        if self.poll() is None:
            self.kill()
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()


def run(argv, **options):
    """As `subprocess.run`, with the output captured as text."""
    with tempfile.TemporaryDirectory() as folder:
        stdout, stderr = Path(folder, "stdout"), Path(folder, "stderr")
        status = Process(argv, stdout=stdout, stderr=stderr, **options).wait()
        return subprocess.CompletedProcess(argv, status, stdout.read_text(), stderr.read_text())


def _start(argv, cwd, env, stdout, stderr):
    multiprocessing.set_start_method(None, force=True)  # the command is to have Python's default, and not ours
    os.chdir(cwd)
    for descriptor, path in {1: stdout, 2: stderr}.items():
        if path:
            os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    from torch.distributed.elastic.multiprocessing.subprocess_handler import subprocess_handler

    subprocess_handler.Popen = _fork_rank
    _become(argv, env)


def _fork_rank(args, env, **options):
    """`Popen` forks, redirects and calls `preexec_fn`. It waits until the fork closes its copy of a pipe."""

    def become_rank():
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            if callable(signal.getsignal(number)):  # as exec does, drop the launcher's handlers
                signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        logging.disable(logging.NOTSET)
        gc.enable()
        os.closerange(3, 1024)
        _become(list(args), env)

    return subprocess.Popen(args, env=env, preexec_fn=become_rank, restore_signals=False, **options)


def _become(argv, env):
    """Do what `python [-u] SCRIPT ...` or `python -m MODULE ...` does, and exit with its status."""
    gc.freeze()  # or the collector would touch, and so copy, all of the server's memory
    os.environ.clear()
    os.environ.update(env)
    sys.orig_argv, words = argv, argv[2:] if argv[1] == "-u" else argv[1:]
    first = os.getcwd() if words[0] == "-m" else str(Path(words[0]).resolve().parent)
    given = [entry for entry in env.get("PYTHONPATH", "").split(os.pathsep) if entry]
    sys.path[:] = [first, *given, *(entry for entry in sys.path if entry.startswith(_INSTALLED))]
    status = 1
    try:
        if words[0] == "-m":
            sys.argv = words[1:]
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = words
            runpy.run_path(os.path.abspath(words[0]), run_name="__main__")
        status = 0
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            status = stop.code or 0
        else:
            print(stop.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)
