"""Judge a final answer by its question, so that restating or contradicting the question earns no reward.

Where the task is to evaluate, simplify or factor a formula, that formula already equals the reference. Comparing
values would reward a response for repeating it, so here the spellings are compared.
"""

import re
from collections import Counter
from fractions import Fraction

from plain_rlvr.verifiers.math_clean import clean, is_tractable, without_markup
from plain_rlvr.verifiers.math_equal import equal
from plain_rlvr.verifiers.math_read import bare, read, split_option, values

_DELIMITER = re.compile(r"(?<!\\)\$|\\[()\[\]]|\n\n")
# In plain text, words and punctuation end a formula. `xy` and `abc` are products.
_PROSE = re.compile(r"(?<![\\a-zA-Z])(?:by\b|(?![abcdxyz]+\b)[a-zA-Z]{2,}),?|[.:] |\?")
_SYMBOL = re.compile(r"(\d*\.?\d+)|(\\[a-zA-Z]+|[a-zA-Z^!|/:=<>-])")
_OPERATORS = {"x": "*", "times": "*", "multiplied by": "*", "divided by": "/", "plus": "+", "minus": "-"}
_ASKS_TO_CHOOSE = re.compile(r"\b(?:(?<!for )(?<!, )which|(?:larg|bigg|small|great)e(?:r|st)|lesser)\b", re.IGNORECASE)
_ASKS_TO_REWRITE = r"(?i:\b(?:simplify|reduce|convert|express|(?:re)?write|factor(?:i[sz]\w+)?)\b)[^.\d]{0,30}"
_ASKS_TO_REDUCE = re.compile("simplif|simplest|reduce|lowest terms", re.IGNORECASE)
_ASKS_FOR_FORM = r"(?:as an?|in) (?:\w+ )?(?:decimal|fraction|percent|mixed|scientific|lowest|simplest)"
_PERCENT = re.compile("[%％]|p(?:er|or|our) ?ci?ent|prozent|процент|百分")
_ASKS_FOR_SHARE = re.compile(r"(?i)\b(?:how likely|what(?:'s| is| was)[\w' ]* (?:chance|likelihood|\w+ rate))\b")
_LISTED_OPTION = re.compile(r"(?<![\w(])\(? ?([A-K]) ?[).:](.*?)(?= \(? ?[A-K] ?[).:]|$)")


def speaks_of_percentages(prompt: str, reference: str) -> bool:
    """Tell whether a bare 25 may mean 25%. It may not in "20% of 125 apples are red. How many are red?"."""
    question = prompt.lower().rpartition("how many")[2]
    if re.fullmatch(r"0?\.\d+|\\frac.*\}|\d+/\d+", clean(reference)):  # Nor is a probability of 0.25 ever 0.25%.
        question = question.rpartition("probability")[2]
    elif _ASKS_FOR_SHARE.search(prompt):
        return True
    return bool(re.search("percentage|in per ?cent", prompt.lower()) or _PERCENT.search(question))


def mislabels(final: str, prompt: str) -> bool:
    """Tell whether an answer such as "(C) 14" gives one option's letter and another option's value."""
    letter, value = split_option(clean(final)) if is_tractable(final) else ("", "")
    if not letter or not value:
        return False
    lines = [without_markup(clean(line)) for line in prompt.splitlines()]
    options = [option for line in lines for option in _LISTED_OPTION.findall(line)]
    letters = [label for label, text in options if equal(value, text)]
    return bool(letters) and letter not in letters


def restates(final: str, reference: str, prompt: str) -> bool:
    """Whether a final answer that equals the reference only repeats the question.

    The answer repeats a formula of the question if it has all of that formula's symbols, in any order, and its symbols
    differ less from the formula's than from the reference's. Partly finished work on that formula counts as well,
    such as `17 * 20 + 51` for `17 * 23`.
    """
    if not is_tractable(final) or not is_tractable(reference):
        return False
    # The opening sentence, as in "Ann has 3 cats.", may hold the right number by chance.
    if " " in final and final.endswith((".", "?", "!")) and prompt.lstrip().startswith(final):
        return True
    final, reference = bare(final), bare(reference)
    given, gold = _symbols(final), _symbols(reference)
    if given == gold:
        return False
    formulas = _formulas(prompt)
    if _ASKS_TO_CHOOSE.search(prompt) and any(_symbols(formula) == given for formula in formulas):
        return False
    is_unfinished = _is_unfinished(final, reference, prompt)
    for formula in formulas:
        asked = _symbols(formula)
        is_copy = asked <= given and (given - asked).total() < (given - gold).total() + (gold - given).total()
        if asked and (is_copy or is_unfinished) and _is_task(formula, prompt) and equal(reference, formula):
            return True
    return False


def _is_unfinished(final: str, reference: str, prompt: str) -> bool:
    r"""Tell whether an answer has work left that the reference has not, as `340 + 51` and `\sqrt2 + \sqrt8` have."""
    if any(value.number is None for value in values(read(reference))):
        given, gold = _symbols(final), _symbols(reference)
        return "(" not in reference and any(given[symbol] > gold[symbol] > 0 for symbol in (r"\sqrt", r"\pi", "i"))
    for value in values(read(final)):
        if value.number is None:
            return True
        fraction = re.search(r"(\d+)(?:\} ?\{| ?/ ?)(\d+)", value.text)
        is_reducible = fraction and int(fraction[2]) != value.number.denominator
        if is_reducible and (value.number.denominator == 1 or _ASKS_TO_REDUCE.search(prompt)):
            return True
    return False


def _formulas(prompt: str) -> set[str]:
    """The prompt's formulas: the text between math delimiters or between words, and each side of any equation."""
    for word, sign in _OPERATORS.items():
        prompt = re.sub(rf"(?<=\d) {word} (?=\d)", f" {sign} ", prompt)
    pieces = [clean(piece) for piece in _DELIMITER.split(prompt)]
    pieces += [part for piece in pieces for part in _PROSE.split(piece)]
    pieces += [side for piece in pieces for side in piece.split("=")]
    return {piece.strip(" ,.") for piece in pieces if is_tractable(piece)}


def _symbols(text: str) -> Counter[Fraction | str]:
    """The numbers, letters and operators of a cleaned answer, without its names and units or the signs + and ×."""
    text = " ".join(without_markup(value.text) for value in values(read(text)))
    symbols = _SYMBOL.findall(text.replace(r"\frac", "/").replace(r"\cdot", " "))
    return Counter(Fraction(number) if number else other for number, other in symbols)


def _is_task(formula: str, prompt: str) -> bool:
    """Whether a formula leaves work to do. A number in its simplest form is just data, unless it is to be rewritten."""
    for value in values(read(formula)):
        symbols = _symbols(value.text.lstrip("-"))
        if symbols.total() > 1 and (value.number is None or symbols != _symbols(str(abs(value.number)))):
            return True
    number = rf"(?<![\d.]){re.escape(formula)}(?!\.?\d)"
    return re.search(rf"{_ASKS_TO_REWRITE}{number}|{number} (?:\w+ )?{_ASKS_FOR_FORM}", clean(prompt)) is not None
