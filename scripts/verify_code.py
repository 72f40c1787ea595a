"""The reward `code`: the fraction of tests that a response's program passes. Reward files import it."""

from plain_rlvr.sandbox import caller
from plain_rlvr.verifiers.code_tests import (
    INSTRUCTION,
    TIMEOUT,
    all_or_nothing,
    check_answer,
    check_setup,
    extract,
    score,
)

__all__ = ["INSTRUCTION", "TIMEOUT", "all_or_nothing", "check_answer", "check_setup", "extract", "run_python", "score"]

_SHOWING_ERRORS = """
try:
    exec(compile({program!r}, "<code>", "exec"), {{"__name__": "__main__"}})
except Exception as error:
    print(f"{{type(error).__name__}}: {{error}}")
"""


def run_python(program: str, cpu_seconds: int = 1) -> str:
    """For tools: run a program in the sandbox. Returns what it printed, and then the error that ended it, if any."""
    outcome = caller.run({"kind": "script", "program": _SHOWING_ERRORS.format(program=program)}, b"", cpu_seconds)
    return outcome.stdout.decode(errors="replace") + (f"Stopped: {outcome.failure}" if outcome.failure else "")
