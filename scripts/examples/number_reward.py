"""The demo's reward for whole numbers, without an import of ours, so that it also serves reference.py as common.py."""

import re

INSTRUCTION = "Answer in one short sentence."


def score(response: str, answer: str) -> float:
    """1 if the response ends a sentence and its last number is the answer."""
    numbers = re.findall(r"-?\d+(?:[.,]\d+)*", response)
    return float(response.rstrip().endswith((".", "!")) and numbers[-1:] == [answer])
