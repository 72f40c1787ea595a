"""The demo's reward: 1 if a response ends in "." or "!" and its last number has the reference's value, else 0.

It is lenient, because a model of 135M parameters almost never marks its final answer. Use `math` for real work.
"""

import re
from decimal import Decimal

from plain_rlvr.verifiers.math_restated import speaks_of_percentages
from plain_rlvr.verifiers.thinking import after_thinking

INSTRUCTION = "Answer in one short sentence."

_NUMBER = r"-?(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"


def extract(response: str) -> str | None:
    """The last number, written so that equal values are equal strings."""
    text = after_thinking(response)
    numbers = re.findall(rf"(?<!\d){_NUMBER}", text)
    return _plain(numbers[-1]) if numbers and text.rstrip().endswith((".", "!")) else None


def score(response: str, answer: str, prompt: str | None = None) -> float:
    """Compare the last number with the reference. "25%" is 25 only if `prompt` speaks of percentages or is unknown."""
    is_percentage = re.search(r"\d ?(?:\\?%|per ?cent)\D*$", response)
    if is_percentage and prompt and not speaks_of_percentages(prompt, str(answer)):
        return 0.0
    reference = _reference(answer)
    return float(reference is not None and extract(response) == reference)


def check_answer(answer: object) -> None:
    """Raise ValueError for a reference that no response could match."""
    if _reference(answer) is None:
        raise ValueError("it is not a plain number; --reward math reads fractions, units and expressions")


def _reference(answer: object) -> str | None:
    match = re.fullmatch(rf"\s*[+$]?({_NUMBER}(?:[eE][+-]?\d{{1,3}})?)\.?\s*", str(answer))
    return _plain(match[1]) if match else None


def _plain(number: str) -> str:
    """Digits without separators, an exponent or needless zeros."""
    value = Decimal(number.replace(",", ""))
    whole, _, fraction = f"{value:f}".partition(".")
    return f"{whole}.{fraction.rstrip('0')}".removesuffix(".") if value else "0"
