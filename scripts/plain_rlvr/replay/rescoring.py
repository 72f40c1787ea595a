"""Call a run's reward again: in a process of its own, directly and in order, with nothing of the pool between."""

import inspect
import json
import os
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from plain_rlvr import COMMANDS, python_command
from plain_rlvr.rewards.values import shortened

Case = dict[str, Any]
"""A response's `answer`, `row`, `prompt` and `messages`, and its `recorded` score, correctness and answer."""

_PROGRAM = "from plain_rlvr.replay import rescoring; rescoring.serve(*sys.argv[1:])"
_DOUBTED, _REPEATS = 8, 8  # so many of the cases that differ are each tried so many more times


def count_differing(path: Path, function: str, cases: list[Case], environment: dict[str, str]) -> int | str:
    """Count the cases for which the reward now gives another result, or say why that cannot be known."""
    with tempfile.TemporaryDirectory() as folder:
        verdict = Path(folder, "verdict.json")
        subprocess.run(
            python_command(["-B"], _PROGRAM, path, function, verdict),
            input=json.dumps(cases).encode(),
            stdout=2,
            env={"OMP_NUM_THREADS": "1", **os.environ, "PYTHONHASHSEED": "0", **environment},  # as a run's workers have
        )
        return json.loads(verdict.read_bytes()) if verdict.exists() else "the reward ended its process"


def serve(path: str, function: str, verdict: str) -> None:
    cases = json.load(sys.stdin)
    sys.path[:] = [os.path.dirname(path), *sys.path, str(COMMANDS)]
    try:
        found = _compare(runpy.run_path(path, run_name="reward_file"), function, cases)
    except (Exception, SystemExit) as error:
        found = f"the reward fails here ({type(error).__name__}: {shortened(error)[:200]})"
    Path(verdict).write_text(json.dumps(found))


def _compare(reward: dict[str, Any], function: str, cases: list[Case]) -> int | str:
    """A reward that differs from the record is believed only if it then agrees with itself."""
    wanted = {"row", "prompt", "messages"}.intersection(list(inspect.signature(reward[function]).parameters)[2:])

    def call(number: int) -> list[Any]:
        case = json.loads(json.dumps(cases[number]))  # the reward may change what it is given
        text = case["messages"][-1]["content"]
        result = reward[function](text, case["answer"], **{name: case[name] for name in wanted})
        result = result if isinstance(result, Mapping) else {"score": result}
        extracted = reward["extract"](text) if reward.get("extract") else None
        numbers = float(result["score"]), float(result.get("correct", result["score"]))
        return [*numbers, None if extracted is None else shortened(extracted)]

    if "check_setup" in reward:
        reward["check_setup"]()
    results = [call(number) for number in range(len(cases))]
    differing = [number for number, case in enumerate(cases) if results[number] != case["recorded"]]
    again = [*differing[:_DOUBTED] * _REPEATS, *range(len(cases))] if differing else []
    if any(call(number) != results[number] for number in again):
        return "the reward gives different results for one response"
    return len(differing)
