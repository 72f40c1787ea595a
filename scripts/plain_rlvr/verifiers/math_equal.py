"""Decide whether a final answer means the same as the reference.

Structures, plain numbers and words are compared here. Only other expressions go on to SymPy.
"""

import functools
import re
from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType

from plain_rlvr.rewards.worker import untimed
from plain_rlvr.verifiers.math_clean import check_escapes, clean, is_tractable, without_markup
from plain_rlvr.verifiers.math_read import (
    RELATION,
    Compound,
    Parsed,
    Value,
    is_word,
    read,
    split_option,
    values,
    without_lead_in,
)

_MAX_WORDS = 12
_LEIBNIZ = re.compile(r"\\frac\{ ?d(?:\^\{(\d)\})? ?([a-zA-Z]) ?\}\{ ?d ?([a-zA-Z])(?:\^\{\1\})? ?\}")
# After "(C) 12", a letter offers a second option, unless it is the numeral I or a unit such as the J of "5 J".
_OTHER_OPTION = re.compile(r"\b(?:or|[A-E]|(?<!\d )[FGHJK])\b|\(I\)|^is (?:not|wrong|incorrect)")
# These may be left out beside a unit: "15 m" is "15 m north", and 20° is 20°C.
_UNIT_DETAILS = {f"{name}^1" for name in ("north", "south", "east", "west", "deg", "C", "F")}


def equal(reference: str, prediction: str, in_percent: bool = True) -> bool:
    """Tell whether two answers in LaTeX or plain text mean the same. With `in_percent`, a bare 25 may mean 25%."""
    if reference.strip() == prediction.strip():
        return bool(reference.strip())
    if not is_tractable(reference) or not is_tractable(prediction):
        return False
    reference, prediction = clean(reference), clean(prediction)
    if not reference or not prediction:
        return False
    # dy/dx is y', provided that every derivative is by the same variable.
    if len({match[3] for match in _LEIBNIZ.finditer(reference + prediction)}) == 1:
        reference, prediction = (
            _LEIBNIZ.sub(lambda match: match[2] + "'" * int(match[1] or 1), text) for text in (reference, prediction)
        )
    if reference == prediction or _equal_as_options(reference, prediction, in_percent):
        return True
    shortened = without_lead_in(prediction)
    return shortened is not None and _equal_as_options(reference, shortened, in_percent)


def check_readable(reference: str) -> None:
    """Raise ValueError unless every part of the reference is a number, a short phrase or an expression."""
    check_escapes(reference)
    if not is_tractable(reference):
        raise ValueError("it is too long or too deeply nested to be a final answer")
    if not clean(reference):
        raise ValueError("it is empty")
    for value in values(read(split_option(clean(reference))[1] or clean(reference))):
        if value.number is not None or _clock_or_ratio(value.text):
            continue
        if _has_words(value.text) or _letters(value.text):
            if len(reference.split()) > _MAX_WORDS:
                raise ValueError("it is running text, not a final answer")
        elif not _symbolic().is_readable(value.text):
            raise ValueError(f"{value.text!r} is not LaTeX that the verifier knows, so only a copy of it would match")


def _equal_as_options(reference: str, prediction: str, in_percent: bool) -> bool:
    """Compare two cleaned answers that may name an option. "(C) 12" equals "C" and "12", but not "(D) 12"."""
    (gold_letter, gold), (given_letter, given) = split_option(reference), split_option(prediction)
    if gold_letter and given_letter and gold_letter != given_letter:
        return False
    if gold and given:
        return _equal_cleaned(gold, given, in_percent)
    if gold_letter and given_letter:
        return not _OTHER_OPTION.search(gold + given)
    return _equal_cleaned(reference, prediction, in_percent)


def _equal_cleaned(reference: str, prediction: str, in_percent: bool) -> bool:
    """Compare two cleaned answers under each way of reading them."""
    gold, given = read(reference), read(prediction)
    if not in_percent:
        gold, given = _as_fractions(gold), _as_fractions(given)
    if _same(gold, given):
        return True
    if re.search(r"\d,\d{3}", f"{reference} {prediction}") and isinstance(gold, Compound) != isinstance(
        given, Compound
    ):
        return _same(read(reference, thousands=False), read(prediction, thousands=False))
    # The same equation, inequality or set can be arranged in ways that share no structure.
    both_relate = all(len(re.findall(RELATION, text)) == 1 for text in (reference, prediction))
    # Two values of one name, as in `x = 4` and `x = 5`, have been compared above.
    same_name = gold.name and gold.name == given.name and isinstance(gold, Value) and isinstance(given, Value)
    if both_relate and not same_name:
        return _symbolic().same_relation(reference, prediction)
    if re.search(r"\\(?:cup|cap|setminus|backslash)", reference + prediction):
        return _symbolic().same_set(reference, prediction)
    if r"\begin" in reference and r"\begin" in prediction and isinstance(gold, Compound) != isinstance(given, Compound):
        return _symbolic().same_expression(reference, prediction)  # One matrix has a factor in front.
    return False


def _as_fractions(answer: Parsed) -> Parsed:
    """Turn each percentage into a fraction, so that 25% equals 0.25 but not 25."""
    if isinstance(answer, Compound):
        return replace(answer, items=tuple(_as_fractions(item) for item in answer.items))
    if "%" not in answer.units:
        return answer
    number = None if answer.number is None else answer.number / 100
    return replace(answer, text=f"({answer.text})/100", number=number, units=frozenset({"fraction"}))


def _same(gold: Parsed, given: Parsed) -> bool:
    """Compare two structures, part by part."""
    if gold.name and given.name and _letter_of(gold.name) != _letter_of(given.name):
        return False
    if isinstance(gold, Compound) and gold.kind == "equal":
        return _same(gold.items[-1], given)
    if isinstance(given, Compound) and given.kind == "equal":
        return all(_same(gold, side) for side in given.items)
    if isinstance(gold, Value) and isinstance(given, Value):
        if _same_value(gold, given):
            return True
        products = [Value(value.as_product) if value.as_product else value for value in (gold, given)]
        return products != [gold, given] and all(value.number is None for value in products) and _same_value(*products)
    if isinstance(gold, Value) or isinstance(given, Value):
        return False

    if gold.kind == given.kind == "set":
        if _is_assignment(gold) and _is_assignment(given):
            return _same_in_order(_by_name(gold), _by_name(given))
        # `x = 1, y = 2` fixes an order, while `x_1 = 1, x_2 = 2` only numbers the solutions.
        if _is_assignment(gold, by_letter=True) or _is_assignment(given, by_letter=True):
            return _same_in_order(gold.items, given.items)
    if {gold.kind, given.kind} <= {"set", "union"}:
        # A list of ranges, such as "x < 0 or x > 1", is their union.
        return _same_in_any_order(gold.items, given.items)
    if gold.kind == given.kind:
        return _same_in_order(gold.items, given.items)
    gold_entries, given_entries = _coordinates(gold), _coordinates(given)
    return gold_entries is not None and given_entries is not None and _same_in_order(gold_entries, given_entries)


def _same_in_order(gold: Sequence[Parsed], given: Sequence[Parsed]) -> bool:
    return len(gold) == len(given) and all(_same(left, right) for left, right in zip(gold, given, strict=True))


def _same_in_any_order(gold: Sequence[Parsed], given: Sequence[Parsed]) -> bool:
    if len(gold) != len(given):
        return False
    unmatched = list(given)
    for item in gold:
        partner = item if item in unmatched else next((other for other in unmatched if _same(item, other)), None)
        if partner is None:
            return False
        unmatched.remove(partner)
    return True


def _letter_of(name: str) -> str:
    """A name without its subscript or argument, which two writers seldom choose alike."""
    return re.split(r"(?<=.)[_(]", name)[0]


def _is_assignment(group: Compound, by_letter: bool = False) -> bool:
    """Whether a list gives one value to each of several names, as `x = 1, y = 2` does."""
    names = {_letter_of(item.name) if by_letter else item.name for item in group.items}
    return len(names) == len(group.items) > 1 and "" not in names


def _by_name(group: Compound) -> list[Parsed]:
    return sorted(group.items, key=lambda item: item.name)


def _coordinates(group: Compound) -> Sequence[Parsed] | None:
    """The entries of a point, whether it is a tuple, a vector or `x = 1, y = 2`. None for anything else."""
    if group.kind == "()" or (group.kind == "[]" and len(group.items) > 2):
        return group.items
    if group.kind == "set" and _is_assignment(group):
        return _by_name(group)
    if group.kind == "matrix":
        cells = [cell for row in group.items if isinstance(row, Compound) for cell in row.items]
        if len(group.items) in (1, len(cells)):
            return cells
    return None


def _same_value(gold: Value, given: Value) -> bool:
    """Compare two single answers. Units may be left out, but may not disagree."""
    fewer, more = sorted((gold.units, given.units), key=len)
    if any(unit.startswith("unit") for unit in fewer | more):  # "Square units" are any area.
        fewer, more = (frozenset(unit.partition("^")[2] for unit in units) for units in (fewer, more))
    if fewer and not fewer <= more <= fewer | _UNIT_DETAILS:
        return False
    if "%" in more - fewer and gold.has_suffix and given.has_suffix:  # 25% is not 25 apples.
        return False
    if gold.number is not None and given.number is not None:
        # Where one side has no percent sign, the question may have asked for a percentage or for a fraction.
        if "%" in gold.units - given.units:
            return given.number in (gold.number, gold.number / 100)
        if "%" in given.units - gold.units:
            return gold.number in (given.number, given.number / 100)
        return gold.number == given.number
    if _clock_or_ratio(gold.text) and _clock_or_ratio(given.text):
        return _clock_or_ratio(gold.text) == _clock_or_ratio(given.text)
    # A space between digits matters: `1 1/2` is not `11/2`.
    spelled = [re.sub(r"(?<!\d) | (?!\d)", "", without_markup(value.text)) for value in (gold, given)]
    if spelled[0] == spelled[1]:
        return bool(spelled[0])
    if _has_words(gold.text) or _has_words(given.text):
        return _phrase(gold.text) == _phrase(given.text)
    if _letters(gold.text) and _letters(given.text):
        is_product = re.fullmatch("[a-dmnp-z]+", "".join(spelled)) and sorted(spelled[0]) == sorted(spelled[1])
        return bool(is_product) or _letters(gold.text) == _letters(given.text)
    # A plain number is passed as a fraction, since the LaTeX parser cannot read 1e-5.
    texts = (value.text if value.number is None else str(value.number) for value in (gold, given))
    return _symbolic().same_expression(*texts)


def _clock_or_ratio(text: str) -> list[int]:
    """The parts of `4:30` or `1:2:3`. They are never divided, since 4:30 is not 2:15."""
    return [int(part) for part in text.split(":")] if re.fullmatch(r"\d+(?: ?: ?\d+)+", text) else []


def _has_words(text: str) -> bool:
    """Whether some of the text is language and not mathematics."""
    letters = re.findall(r"(?<![\\a-zA-Z])[a-zA-Z]+", re.sub(r"\\(?:begin|end)\{\w+\}", "", text))
    return r"\text" in text or not text.isascii() or any(len(run) > 3 and is_word(run) for run in letters)


def _phrase(text: str) -> str:
    """The words in lower case, without spaces, a leading article or final punctuation."""
    words = without_markup(text).lower().strip("()\"'.!")
    return re.sub(r"^(?:the|an?) (?=[a-z]{3})|\s", "", words)


def _letters(text: str) -> str:
    """The text in lower case if it is nothing but letters, else an empty string."""
    return text.replace(" ", "").lower() if text.replace(" ", "").isalpha() else ""


@functools.cache
def _symbolic() -> ModuleType:
    """Import SymPy on first use: it costs each worker a second and 50 MB, and integer answers never need it."""
    with untimed():
        from plain_rlvr.verifiers import math_symbolic

    return math_symbolic
