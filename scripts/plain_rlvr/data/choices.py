"""Multiple choice: lettered options are added to the question, and the answer becomes the correct option's letter."""

import re
import string
from typing import Any

from plain_rlvr.data.cells import as_text, from_text

_CellsByLabel = dict[str, Any]
"""A question's options, as in {"A": "cat", "B": "dog"}."""
_LABEL = re.compile(r"\(?([A-Z])\s?[.):]\s*(.*)", re.DOTALL)


def read_options(cell: Any) -> _CellsByLabel:
    """The options in a cell that holds a list or dict, or {} for any other cell. Unlabelled options get letters."""
    options = from_text(cell)
    if isinstance(options, dict) and all(isinstance(options.get(key), list) for key in ("label", "text")):
        options = dict(zip(options["label"], options["text"], strict=True))
    elif isinstance(options, list) and all(isinstance(x, dict) and {"label", "text"} <= x.keys() for x in options):
        options = {option["label"]: option["text"] for option in options}
    elif isinstance(options, list) and len(options) <= len(string.ascii_uppercase):
        labelled = {match[1]: match[2] for option in options if (match := _LABEL.fullmatch(as_text(option)))}
        options = dict(zip(string.ascii_uppercase, options, strict=False))
        options = labelled if list(labelled) == list(options) else options
    if not isinstance(options, dict) or any(len(str(label)) != 1 for label in options):
        return {}
    return {str(label): option for label, option in options.items()}


def add_options(question: str, options: _CellsByLabel) -> str:
    """Append the non-empty options, unless the question already shows them."""
    texts = {label: as_text(option) for label, option in options.items() if as_text(option)}
    if all(re.search(rf"\b{re.escape(label)}\W{{1,4}}{re.escape(text)}", question) for label, text in texts.items()):
        return question
    return "\n".join([question, *(f"{label}. {text}" for label, text in texts.items())])


def label_of(answer: str, written: Any, options: _CellsByLabel) -> tuple[str, bool]:
    """The label that an answer means, and whether it was an index from 0. Raises ValueError if that is not clear.

    The answer may be a label, an option's text or an index. `written` is its cell in the file: a number there is an
    index if the options are text, and an option's value if they are numbers.
    """
    if not answer or answer in options:
        return answer, False
    by_text = [label for label, option in options.items() if as_text(option) == answer][:1]
    if not (number := re.fullmatch(r"(-?\d+)(?:\.0)?", answer)):
        return (by_text or [answer])[0], False
    are_numbers = any(isinstance(option, int | float) for option in options.values())
    index = int(number[1])
    by_index = [] if are_numbers or index < 0 else list(options)[index : index + 1]
    if by_text and by_index and by_text != by_index and isinstance(written, str):
        raise ValueError(f"the answer {answer} may be an index or the text of a choice; write the choice's letter")
    if not by_text and not by_index and index != -1:  # -1 marks a row without a label
        raise ValueError(f"the answer {answer} is neither a choice nor a 0-based index; write the choice's letter")
    return (by_index or by_text or [""])[0], bool(by_index)
