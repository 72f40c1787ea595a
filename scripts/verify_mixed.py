"""An example reward for data that mixes math and code: each row goes to the verifier that can read its answer.

    python grpo.py --data mixed.jsonl --reward scripts/verify_mixed.py

To choose by a column instead, copy this file, write `score(response, answer, row)` and look at `row["ability"]`.
There is no `extract`, because a response alone does not say which verifier it is for.
"""

import re
from types import ModuleType
from typing import Any

import verify_code
import verify_math
from plain_rlvr.rewards.worker import untimed

INSTRUCTION = (
    "If the task asks for a program, end with the whole program in one ```python code block. "
    "Otherwise, put your final answer within \\boxed{}."
)
TIMEOUT = verify_math.TIMEOUT

# Math answers such as {1, 2} and [0, 1] can be JSON too, so look for the keys.
_TESTS = re.compile(r'\s*(\{.*"(inputs|asserts|test)"\s*:|(\[\s*")?assert\b)', re.DOTALL)


def score(response: str, answer: Any, prompt: str | None = None) -> float:
    """The fraction of tests passed for a code row, and 1 or 0 for a math row."""
    if _verifier(answer) is verify_math:
        return verify_math.score(response, answer, prompt)
    # Each test has its own time limit, and together they may take longer than a math answer should.
    with untimed(verify_code.TIMEOUT):
        return verify_code.score(response, answer)


def check_answer(answer: Any) -> None:
    """Raise ValueError if the row's verifier cannot read its answer."""
    _verifier(answer).check_answer(answer)


def check_setup() -> None:
    """Refuse to start where programs cannot be isolated."""
    verify_code.check_setup()


def _verifier(answer: Any) -> ModuleType:
    """Code if the answer holds tests, else math."""
    if isinstance(answer, list):
        holds_tests = any(str(item).lstrip().startswith("assert") for item in answer)
    else:
        holds_tests = isinstance(answer, dict) or _TESTS.match(str(answer)) is not None
    return verify_code if holds_tests else verify_math
