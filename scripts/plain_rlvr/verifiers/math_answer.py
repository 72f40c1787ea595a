"""The math reward: 1 if a response's final answer means the same as the reference, else 0.

This file finds the final answer. math_read.py turns an answer into a structure, math_equal.py compares two of
them, and math_symbolic.py asks math-verify about what is left. docs/rewards.md lists the rules.
"""

import re
from dataclasses import dataclass

from plain_rlvr.verifiers import math_clean, math_equal, math_read
from plain_rlvr.verifiers.thinking import after_thinking

INSTRUCTION = r"Reason step by step, and put your final answer in \boxed{}."
TIMEOUT = 10.0

_MAX_CUES = 50
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
# A lower-case "answer:" inside a sentence is not a cue, as in "let us check the answer: 6 * 7 = 42".
_LINE_CUE = re.compile(
    r"""
      (?: Answer | ANSWER | (?i:final\ answer) | ^[\ \t#*>-]*answer | answer\ is ) (?:\ is)? [\ *]* [:：] \**
    | ^[\ \t#*]* (?i:(?:final\ )?answer) [\ *]* $
    | (?<!\#) \#{4} (?!\#)
    """,
    re.MULTILINE | re.VERBOSE,
)
_LINE = re.compile(r"\s*(\$\$.*?\$\$|\\\[.*?\\\]|[^\n]*)", re.DOTALL)
_HEADING = re.compile(r"\**(?:\d+[.)] +\**)?[A-Za-z]")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[A-Z])")
_HEDGE = re.compile(r"\b(?:or|either|alternatively|maybe|perhaps|possibly|might|(?:could|may|can) (?:also )?be)\b")
_CORRECTION = re.compile(r"\b(?:wait|actually|mistake|wrong|incorrect|correction|rather|no)\b")
_NOT_CONTENT = re.compile(r"\\[a-z]+|\b(?:and|the|final|answer|is)\b|\b[a-z](?:_\w)?\s*=|[\W_]")


@dataclass(frozen=True)
class _Marked:
    """An answer that the response marks as final, and where it stands."""

    text: str
    start: int
    end: int


def score(response: str, answer: str) -> float:
    """1 if the response's final answer equals the reference, else 0."""
    final = _final_answer(response)
    return float(final is not None and math_equal.equal(_reference(answer), final))


def extract(response: str) -> str | None:
    """The final answer, written so that equal plain numbers are equal strings, or None if there is none."""
    final = _final_answer(response)
    return None if final is None else math_read.canonical(final) or None


def check_answer(answer: object) -> None:
    """Raise ValueError for a reference that no response could match, or only a verbatim copy."""
    if isinstance(answer, bool) or not isinstance(answer, str | int | float):
        raise ValueError(f"it is a {type(answer).__name__}, not text; for tests of programs, use --reward code")
    math_equal.check_readable(_reference(str(answer)))


def _reference(answer: str) -> str:
    """The reference itself, or its final answer if it is a whole worked solution."""
    answer = str(answer)
    if "####" in answer or _BOX.search(answer):
        return _final_answer(answer) or answer
    return answer


def _final_answer(response: str) -> str | None:
    """The last marked answer after any thinking block, joined by "or" to any others that are offered with it."""
    text = after_thinking(response)
    boxes = _boxes(text)
    marked = sorted(boxes + _answer_lines(text, boxes), key=lambda answer: answer.start)
    if not marked or not marked[-1].text.strip():
        return None

    offered = [marked.pop()]
    while marked and _offered_together(text[marked[-1].end : offered[0].start]):
        offered.insert(0, marked.pop())
    before = text[max(0, offered[0].start - 40) : offered[0].start]
    if re.search(r"(?:\bnot|n't|\\neq?)(?: be)?(?:[ $]|\\\()*\Z", before):
        return None
    answers = [answer.text.strip() for answer in offered]
    answers += _unmarked_rivals(before, text[offered[-1].end : offered[-1].end + 80])
    return " or ".join(dict.fromkeys(answer for answer in answers if answer))


def _boxes(text: str) -> list[_Marked]:
    """The outermost boxes. One that is never closed comes last, and is empty."""
    boxes: list[_Marked] = []
    position = 0
    while box := _BOX.search(text, position):
        if text.startswith("{", box.end()):
            close = math_clean.closing(text, box.end())
            if close is None:
                # Text that follows in a later paragraph may still give a proper answer.
                paragraph_end = text.find("\n\n", box.end())
                content, position = "", len(text) if paragraph_end < 0 else paragraph_end
            else:
                content, position = text[box.end() + 1 : close], close + 1
        else:
            digits = re.match(r"\d*", text[box.end() : box.end() + 40])
            content = digits[0] if digits else ""
            position = box.end() + len(content)
        boxes.append(_Marked(content, box.start(), position))
    return boxes


def _answer_lines(text: str, boxes: list[_Marked]) -> list[_Marked]:
    """What follows each `Answer:` or `####`, unless it holds a box, which speaks for itself."""
    lines: list[_Marked] = []
    # A model stuck in a loop can write thousands of cues.
    for cue in list(_LINE_CUE.finditer(text))[-_MAX_CUES:]:
        line = _LINE.match(text, cue.end())
        assert line is not None
        if any(box.start < line.end() and cue.start() < box.end for box in boxes):
            continue
        is_heading = cue[0] == "####" and _HEADING.match(line[1]) and text[line.end() :].strip()
        if is_heading or _LINE_CUE.search(line[1]):
            continue
        answer, *remarks = _SENTENCE_END.split(line[1], maxsplit=1)
        if remarks and (_HEDGE.search(remarks[0].lower()) or _CORRECTION.search(remarks[0].lower())):
            answer = line[1]
        lines.append(_Marked(answer, cue.start(), line.end()))
    return lines


def _offered_together(between: str) -> bool:
    """Whether the text between two marked answers leaves the first one standing beside the second.

    It does if it only joins them or hedges. More working, or a correction, makes the second replace the first.
    """
    if len(between) > 120:
        return False
    between = between.lower()
    if _CORRECTION.search(between):
        return False
    return bool(_HEDGE.search(between)) or not _NOT_CONTENT.sub("", between)


def _unmarked_rivals(before: str, after: str) -> list[str]:
    r"""Numbers offered just outside the marks, as in `10 or \boxed{12}` and `\boxed{12}, or maybe 13`."""
    number = r"-?\d[\d,]*(?:[./]\d+)?(?:\\?%)?"
    filler = r"(?:[\s,.$()]|\\[()\[\]]|\\text\{|\})*"
    softener = r"(?:(?:maybe|perhaps|possibly) )"
    leading = re.search(rf"(?<![\w{{^/.])({number})(?:[ ,$]|\\\))*\bor {softener}?(?:[ $]|\\\()*\Z", before)
    trailing = re.match(rf"{filler}(?:or {softener}?|{softener}){filler}({number})", after, re.IGNORECASE)
    return [rival[1].rstrip(",") for rival in (leading, trailing) if rival]
