"""Rows from `FILE.py:function`. It runs in a fresh, seeded process, which neither sees nor disturbs the trainer."""

import importlib.util
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from plain_rlvr import COMMANDS, python_command
from plain_rlvr.console import mask_secrets
from plain_rlvr.data.files import Source

MAX_ROWS = 1_000_000
NAME = re.compile(r"(.+\.py)(?::([^/]*))?")
_PROGRAM = "from plain_rlvr.data import functions; functions.write_rows(*sys.argv[1:])"

shared: dict[str, str] = {}
"""While a run reads its task: what each function gave on the first rank."""


def json_lines(source: Source) -> str:
    path, function = NAME.findall(os.path.expanduser(source.name))[0]
    if not (function and os.path.isfile(path)):
        source.fail("names no function in an existing file", "check the path, and write FILE.py:function")
    with tempfile.NamedTemporaryFile("r") as out:
        command = python_command(["-B"], _PROGRAM, Path(path).resolve(), function, out.name)
        status = subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": "0"}, stdout=2).returncode
        text = out.read()
    if status:
        cause = text or f"its process ended with status {status}"
        source.fail(cause, f"{function}() must yield at most {MAX_ROWS:,} rows, each a dict of JSON values")
    return text


def write_rows(path: str, function: str, out: str) -> None:
    """In the child process: write the rows to `out`, or else what went wrong."""
    import numpy

    random.seed(function)  # by name, so that train() and test() differ
    numpy.random.seed(list(function.encode()))
    sys.path[:] = [os.path.dirname(path), *sys.path, str(COMMANDS)]  # as for a reward file
    lines: list[str] = []
    try:
        spec = importlib.util.spec_from_file_location("data_file", path)
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        for row in getattr(module, function)():
            if not isinstance(row, dict) or len(lines) == MAX_ROWS:
                raise ValueError(f"it yielded {mask_secrets(repr(row)):.60}")
            lines.append(json.dumps(row))
    except BaseException as error:
        places = [f" (line {x.lineno})" for x in traceback.extract_tb(error.__traceback__) if x.filename == path]
        first_line = mask_secrets(str(error)).strip().partition("\n")[0]
        cause = f"after {len(lines):,} rows, {type(error).__name__}: {first_line:.300}{''.join(places[-1:])}"
        Path(out).write_text(cause, errors="replace")
        sys.exit(1)
    Path(out).write_text("\n".join(lines))
