"""The scorer that the DAPO paper (arXiv 2503.14476) trained with, quirks included, for reproducing its results.

It compares the last `Answer:` line with the reference as strings, after a fixed clean-up. So for 42 it accepts
`Answer: $42$` and `Answer: x = 42`, but not `Answer: 42.`, `Answer: 042` or a bare `\\boxed{42}`. For anything but
a reproduction, use `--reward math`.
"""

import re

from plain_rlvr.verifiers.math_clean import check_escapes

INSTRUCTION = "Work through the problem step by step. End with a line of its own in the form `Answer: <your answer>`."

_TAIL_CHARACTERS = 300
_ANSWER_LINE = re.compile(r"answer\s*:\s*([^\n]+)", re.IGNORECASE)

# Both tables apply in order, and anywhere in the text: "a " is also removed from the end of a word.
_REPLACED = (
    ("an ", ""),
    ("a ", ""),
    (".$", "$"),
    (r"\$", ""),
    ("\\ ", ""),
    (" ", ""),
    ("mbox", "text"),
    (r",\text{and}", ","),
    (r"\text{and}", ","),
    (r"\text{m}", r"\text{}"),
)
_DELETED = r"""
    square ways integers dollars mph inches hours km units \ldots sue points feet minutes digits cents degrees cm gm
    pounds meters meals edges students childrentickets multiples \text{s} \text{.} \text{}^2 \text{}^3 \text{}
    \mathrm{th} ^\circ ^{\circ} \; ,\! {,} " \dots
"""


def score(response: str, answer: str) -> float:
    """1 if the response's last `Answer:` line equals the reference once both are cleaned up, else 0."""
    return float(extract(response) == _normalize(answer))


def extract(response: str) -> str | None:
    """The cleaned-up prediction, or None where the paper's code reports `[INVALID]`."""
    lines = _ANSWER_LINE.findall(response[-_TAIL_CHARACTERS:])
    return _normalize(lines[-1]) if lines else None


def check_answer(answer: object) -> None:
    """Raise ValueError for a reference that the clean-up cannot use."""
    if not isinstance(answer, str):
        raise ValueError(f"it is a {type(answer).__name__}, not text; for tests of programs, use --reward code")
    check_escapes(answer)
    if not _normalize(answer):
        raise ValueError("nothing is left of it after the clean-up")


def _normalize(text: str) -> str:
    """The clean-up that predictions and references share."""
    text = text.rpartition("=")[2]
    for old, new in _REPLACED:
        text = text.replace(old, new)
    for word in _DELETED.split():
        text = text.replace(word, "")

    if span := re.search(r"\$(.*?)\$", text):
        text = span[1]
    for command in ("text", "textbf", "overline"):
        text = re.sub(rf"\\{command}\{{(.*?)\}}", r"\1", text)
    text = re.sub(r"\\boxed\{(.*)\}", r"\1", text)

    text = re.sub(r"frac([^{])(.)", r"frac{\1}{\2}", text)
    text = re.sub(r"sqrt([^{])", r"sqrt{\1}", text)
    text = text.replace("$", "")
    if text.replace(",", "").isdigit():
        text = text.replace(",", "")
    return text.strip()
