"""A right answer earns 1, and ending on the boxed answer earns a bonus. Accuracy counts only the first.

python dapo.py --preset gpu --reward scripts/examples/format_reward.py
"""

import re

import verify_math

INSTRUCTION = verify_math.INSTRUCTION
extract = verify_math.extract
check_answer = verify_math.check_answer


def score(response: str, answer: str, prompt: str | None) -> dict[str, float]:
    correct = verify_math.score(response, answer, prompt)
    well_formed = extract(response) is not None and re.search(r"\\boxed\{.+\}\W*\Z", response[-500:]) is not None
    return {"score": correct + 0.2 * well_formed, "correct": correct, "format": well_formed}
