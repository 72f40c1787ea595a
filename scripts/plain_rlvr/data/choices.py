"""Multiple choice: the options go into the question under letters, and the answer becomes the right one's letter."""

import re
import string
from typing import Any

from plain_rlvr.data.cells import Answer, as_text, from_text

_LABEL = re.compile(r"\(?([A-Z])\s?[.):]\s*(.*)", re.DOTALL)


def add_choices(question: str, answer: Answer, written_answer: Any, cell: Any) -> tuple[str, Answer]:
    """Add the options of a cell to a question that does not show them yet. Raises ValueError if they are ambiguous."""
    options = from_text(cell)
    if not isinstance(options, list | dict):
        return (question if as_text(cell) in question else f"{question}\n{as_text(cell)}"), answer
    labelled = _labelled(options)
    if not all(re.search(rf"\b{re.escape(label)}\W{{1,4}}{re.escape(text)}", question) for label, text in labelled):
        question = "\n".join([question, *(f"{label}. {text}" for label, text in labelled)])
    return question, _label_of(answer, isinstance(written_answer, int), labelled) if labelled else answer


def _labelled(options: list | dict) -> list[tuple[str, str]]:
    """Each option's label and text. Options without a label of their own get letters."""
    if isinstance(options, dict) and {"label", "text"} <= options.keys():
        pairs = list(zip(options["label"], options["text"], strict=True))
    elif isinstance(options, dict):
        pairs = [(label, text) for label, text in options.items() if text is not None]
    elif all(isinstance(option, dict) and {"label", "text"} <= option.keys() for option in options):
        pairs = [(option["label"], option["text"]) for option in options]
    elif len(options) > len(string.ascii_uppercase):
        raise ValueError(f"there are {len(options)} choices, too many for letters; use --prompt-template")
    else:
        pairs = list(zip(string.ascii_uppercase, options, strict=False))
        own = [(match[1], match[2]) for _, option in pairs if (match := _LABEL.fullmatch(as_text(option)))]
        pairs = own if [label for label, _ in own] == [label for label, _ in pairs] else pairs
    return [(as_text(label), as_text(text)) for label, text in pairs]


def _label_of(answer: Answer, is_integer: bool, labelled: list[tuple[str, str]]) -> Answer:
    """An answer may be a label, an index from 0 or an option's text. A JSON integer is an index where it can be."""
    labels = [label for label, _ in labelled]
    if not isinstance(answer, str) or answer in labels:
        return answer
    by_text = [label for label, text in labelled if text == answer][:1]
    by_index = labels[int(answer) : int(answer) + 1] if answer.isdecimal() else []
    if by_text and by_index and by_text != by_index and not is_integer:
        raise ValueError(f"the answer {answer} may be an index or the text of a choice; write the choice's letter")
    if answer.isdecimal() and not by_text and not by_index:
        raise ValueError(f"the answer {answer} is no index from 0 of {len(labels)} choices; write the choice's letter")
    return (by_index or by_text or [answer])[0]
