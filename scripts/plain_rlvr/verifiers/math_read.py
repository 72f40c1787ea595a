"""Parse a cleaned math answer into values and groups of values, without SymPy."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass, replace
from fractions import Fraction

from plain_rlvr.verifiers.math_clean import MAX_CHARACTERS, clean, depths, is_tractable, split, without_markup


@dataclass(frozen=True)
class Value:
    """One number, expression, equation or phrase."""

    text: str
    number: Fraction | None = None
    """Its exact value, if it is a plain number."""
    units: frozenset[str] = frozenset()
    name: str = ""
    """The variable that has this value: the `x` of `x = 5`."""
    as_product: str = ""
    """The other reading of `2 m`, whose unit may be a variable."""
    has_suffix: bool = False
    """Whether units or a label, such as "apples", follow the amount."""


@dataclass(frozen=True)
class Compound:
    """Several answers in one."""

    kind: str
    """One of "set" (also for bare lists), "union", "matrix", "row" and "equal", or the brackets, such as "[)"."""
    items: tuple["Value | Compound", ...]
    name: str = ""


Parsed = Value | Compound


def values(answer: Parsed) -> list[Value]:
    """The single answers in a structure. Of `2 + 3 = 5`, that is the result."""
    if isinstance(answer, Value):
        return [answer]
    return [value for item in answer.items[-1 if answer.kind == "equal" else 0 :] for value in values(item)]


# Numbers and units

_DECIMAL = r"(?:\d+\.?\d*|\.\d+)"
_COUNTING_WORDS = """
    zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen
    eighteen nineteen twenty
"""
_NUMBER_WORDS = {word: number for number, word in enumerate(_COUNTING_WORDS.split())}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "crore": 10**7, "bn": 10**9} | {
    f"{prefix}illion": 1000**power for power, prefix in enumerate(("m", "b", "tr", "quadr", "quint"), start=2)
}
# Words beside a number that stop it from being the answer: they deny it, bound it, doubt it or compute with it.
QUALIFIERS = re.compile(
    rf"""\b(?:
      no[nrt]? | never | cannot | \w+n't | except | but | unless | if | wrong | incorrect | false | impossible
    | or | n?either | maybe | perhaps | possibly | probably | might | could | guess | unsure | between | than
    | least | most | (?<!left\ )over | under | above | below | up\ to | plus | minus | negative | twice | double | half
    | tens | halves | (?:third|fourth|fifth|sixth|seventh|eighth|ninth|tenth)s | (?:{"|".join(_SCALES)})(?:th)?s?
    | squared | cubed | root | factorial | power | divided
    | thirty | forty | fifty | sixty | seventy | eighty | ninety | {"|".join(_NUMBER_WORDS)}
    )\b""",
    re.VERBOSE,
)
# Semicolons separate the units. Other words, such as "apples", are labels and are ignored.
_UNIT_TABLE = """
    mm millimeter millimetre; cm centimeter centimetre; m meter metre; km kilometer kilometre; in inch inches;
    ft foot feet; yd yard; mi mile; mg milligram; g gram; kg kilogram; oz ounce; lb pound; ml milliliter;
    l liter litre; gal gallon; s sec second; min minute; h hr hour; day; week; month; yr year; dollar usd; cent;
    deg degree; rad radian; am; pm; north; south; east; west; unit; ms millisecond; mol mole; erg; atm;
    cal calorie; kcal; J joule; kJ kilojoule; N newton; W watt; kW kilowatt; V volt; A amp ampere; Hz hertz; ohm;
    Pa pascal; K kelvin; C celsius coulomb; F fahrenheit farad; cup; pint; quart; ton tonne; rpm; % percentage
"""
_UNITS = {word: line.split()[0] for line in _UNIT_TABLE.split(";") for word in line.split()}
_POWERS = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
# Case matters in these: mV is not MV.
_SCIENTIFIC_UNIT = re.compile(r"[nu][mgs]|[pnu][FC]|[umkMG]?(?:eV|Hz|Pa|ohm|[JV])|[umkM][NWA]|angstrom|[MRL]sun")
_UNIT_SIGNS = (
    (r"\^\\circ", " degrees "),
    (r"\\frac ?\{([^{}]*)\} ?\{((?:[^{}]|\{[^{}]*\})*)\}", r" \1/\2"),
    (r"(?:\b([mkM]) *)?\\Omega", r"\1ohm"),
    (r"\\mu *", "u"),
    (r"\\AA|Å|\\mathring\{A\}", " angstrom "),
    (r" *_\{? *\\odot *\}?", "sun "),
    (r"(?<=[a-z]) squared\b", "^{2}"),
    (r"(?<=[a-z]) cubed\b", "^{3}"),
    (r"(?i)\bmph\b", "mi/h"),
    (r"(?i)\bkm?ph\b", "km/h"),
    (r"\b(k?m)(?=[sh] *\^\{-)", r"\1 "),
)
_MARKED_UNIT = re.compile(r"%|Å|\\AA|\\mathring|(?:\\mu ?|\\frac ?\{|/ ?)?\\text\{")
_UNIT_START = re.compile(rf"{_MARKED_UNIT.pattern}|\^\\circ|\\mu|\\Omega|(?<=[\d}} ])\(?[a-zA-Z]")
_UNIT_TEXT = re.compile(r"(?:[a-zA-Z %/.'()-]|\\cdot|(?<=[a-zA-Z ])\^\{(?:[23]|-[1-4])\})+")


def _plain_number(text: str) -> Fraction | None:
    """The value of an integer, decimal, fraction, mixed number, repeating decimal or number in scientific form."""
    text = text.strip()
    sign = -1 if text.startswith("-") else 1
    text = re.sub(r"^[+-] ?", "", text)
    text = re.sub(rf"\\frac ?\{{ ?(-?{_DECIMAL}) ?\}} ?\{{ ?(-?{_DECIMAL}) ?\}}", r" \1/\2", text).strip()
    if re.fullmatch(rf"{_DECIMAL}(?:[eE][+-]?\d{{1,3}})?", text):
        return sign * Fraction(text)
    if match := re.fullmatch(rf"(-?{_DECIMAL}) ?/ ?(-?{_DECIMAL})", text):
        return sign * Fraction(match[1]) / Fraction(match[2]) if Fraction(match[2]) else None
    if match := re.fullmatch(r"(\d+) +(\d+)/([1-9]\d*)", text):
        return sign * (int(match[1]) + Fraction(int(match[2]), int(match[3])))
    if match := re.fullmatch(rf"({_DECIMAL}) ?(?:\\cdot|x) ?10\^\{{([+-]?\d{{1,3}})\}}", text):
        return sign * Fraction(f"{match[1]}e{match[2]}")
    if match := re.fullmatch(r"(\d*)\.(\d*)\\(?:overline|bar|dot) ?\{?(\d+)\}?", text):
        whole, fixed, repeating = match.groups()
        tail = Fraction(int(repeating), 10 ** len(fixed) * (10 ** len(repeating) - 1))
        return sign * (Fraction(f"{whole}.{fixed}0") + tail)
    word = without_markup(text).lower()
    return sign * Fraction(_NUMBER_WORDS[word]) if word in _NUMBER_WORDS else None


def is_word(letters: str) -> bool:
    """Whether a run of letters looks like English, and not like a product of variables such as `abc` or `xy`."""
    is_product = re.fullmatch("[abcd]{3,4}|[abc]?[xyz]{2,3}", letters)
    return len(letters) > 2 and bool(re.search("[aeiouy]", letters)) and not is_product


def _unit_name(word: str) -> str | None:
    """The short name of a unit, in the singular or the plural."""
    return _UNITS.get(word) or (_UNITS.get(word[:-1]) if len(word) > 2 and word.endswith("s") else None)


def _units(text: str) -> frozenset[str]:
    """Name the units in some words with their powers: "meters per second" and "m s^{-1}" both give m^1 and s^-1."""
    text = re.sub(r"(?i)\b([ap])\.m\b", r"\1m", text.replace(r"\cdot", " "))
    text = re.split(r" (?:in|of|for|on|at|after) +[a-zA-Z]", text)[0]  # "5 cm in length" has no inches.
    powers: Counter[str] = Counter()
    sign, power = 1, 1
    for word, exponent in re.findall(r"([a-zA-Z]+|[%/])[ )]*(?:\^\{(-?\d)\})?", text):
        # A symbol that is not in the table, such as T or kWh, stands for itself.
        is_symbol = _SCIENTIFIC_UNIT.fullmatch(word) or re.fullmatch("[A-Z]|[a-z]{1,2}[A-Z][a-z]?", word)
        name = word if is_symbol and word not in ("L", "mL") else _unit_name(word.lower())
        if name == "%":
            return frozenset({"%"})
        if word in ("/", "per", "a", "an", "each", "every"):
            sign = -1
        elif name:
            powers[name] += sign * power * int(exponent or 1)
        power = _POWERS.get(word.lower(), 1)
    return frozenset(f"{name}^{power}" for name, power in powers.items()) - {"unit^1"}


def _value(text: str) -> Value:
    """Split a single answer into its amount and its units."""
    currency = frozenset({"dollar^1"} if r"\$" in text else ())
    text = text.replace(r"\$", "").strip()
    if (number := _plain_number(text)) is not None:
        return Value(text, number, currency)
    if match := re.fullmatch(r"(\d[0-9A-F.]*) ?_\{(\d+)\}", without_markup(text)):
        return Value(match[1], _plain_number(match[1]), frozenset({f"base {match[2]}"}))
    if match := re.fullmatch(r"(\d+) ?\^?\{? ?(?:st|nd|rd|th) ?\}?", without_markup(text)):
        return Value(match[1], Fraction(match[1]))

    for start in _UNIT_START.finditer(text, 1):
        amount, suffix = text[: start.start()], text[start.start() :]
        words = _unit_words(suffix)
        if not _UNIT_TEXT.fullmatch(words) or not _can_take_units(amount, suffix, words):
            continue
        number = _plain_number(amount)
        while number is not None and (scale := words.partition(" ")[0].lower().removesuffix("s")) in _SCALES:
            number *= _SCALES[scale]
            amount, words = str(number), words.partition(" ")[2].strip()
        if QUALIFIERS.search(words.lower()):
            break
        as_product = text if _is_symbols(suffix) else ""
        return Value(amount.strip(), number, currency | _units(words), as_product=as_product, has_suffix=True)
    return Value(text)


def _unit_words(suffix: str) -> str:
    r"""Spell units in plain letters, so that `\mu\text{m}` is "um" and `M_\odot` is "Msun"."""
    words = without_markup(suffix)
    for sign, spelling in _UNIT_SIGNS:
        words = re.sub(sign, spelling, words)
    return words.strip()


def _is_symbols(suffix: str) -> bool:
    r"""Whether it holds only single letters and signs such as `\mu`, which may as well be variables."""
    return not re.search(rf"{_MARKED_UNIT.pattern}|\\circ|(?<![\\a-zA-Z])[a-zA-Z]{{2}}|[ap]\.m|[AP]\.M", suffix)


def _can_take_units(amount: str, suffix: str, spelled: str) -> bool:
    """Whether the letters or sign after an amount are its units, and not more of the expression."""
    if not re.search(r"\d|\\pi", amount) or depths(amount)[-1] != 0:
        return False
    if suffix.startswith("^"):
        return not re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", amount)
    if _MARKED_UNIT.match(suffix):
        return True
    # Bare letters may be variables: `5 m`, `5cm` and `5 eggs` have units, but `5m` and `x + 5 m` do not.
    written = re.findall("[a-zA-Z]+", re.sub(r"\.([mM])|\\cdot", r"\1", spelled))
    words = [word.lower() for word in written]
    is_unit = [_unit_name(word.lower()) or (len(word) > 1 and _SCIENTIFIC_UNIT.fullmatch(word)) for word in written]
    spaced = amount.endswith(" ")
    follows_number = spaced and _plain_number(amount) is not None
    if _is_symbols(suffix):  # `2 m/s` and `2 m s^{-1}` have units, but `2 m g` is a product.
        is_compound = len(words) == 1 or "/" in suffix or "^{-" in suffix
        return (follows_number or "sun" in words[0]) and is_compound and all(is_unit)
    if len(words[0]) > 1 and (_unit_name(words[0]) or words[0] in _POWERS | _SCALES):
        return True
    if is_unit[0]:
        return follows_number
    return spaced and (len(words[0]) > 1 or words[0] == "a") and any(map(is_word, words))


# Structure

RELATION = r"[<>=]|\\(?:le|ge|ne)(?![a-zA-Z])"
_VARIABLE = r"(?:[a-df-zA-Z]|\\(?!pi\b|infty\b)[a-zA-Z]+)(?:_\w|_\{[^{}]+\})?"
_NAME = re.compile(
    rf"e|{_VARIABLE}'*(?: ?\([\w, ]+\))?|\\frac\{{d ?\w\}}\{{d ?\w\}}|\( ?{_VARIABLE}(?: ?, ?{_VARIABLE})+ ?\)"
    r"|(?:m? ?\\angle ?)?[A-Z]{1,4}|[A-Za-z][a-z]{3,}(?: [A-Za-z]+)*|\\text\{[^{}]*\}|[a-z]\^\{-1\} ?\([a-z]\)"
)
_LIST_SEPARATOR = r"[,;](?: ?(?:and|or)\b)?|\b(?:and|or)\b"
_PLUS_MINUS = r"\\(pm|mp)(?![a-zA-Z]) ?"
_MATRIX = re.compile(r"[(\[]? ?\\begin\{([pb]?matrix|smallmatrix|array)\}(?:\{[lcr| ]+\})?(.*)\\end\{\1\} ?[)\]]?")
_GROUPED_DIGITS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_INFINITY, _MINUS_INFINITY = Value(r"\infty"), Value(r"-\infty")
_REALS = Compound("()", (_MINUS_INFINITY, _INFINITY))
_PHRASES = {
    **dict.fromkeys((r"\mathbb{r}", "all real numbers", "all reals"), _REALS),
    **dict.fromkeys(("no solution", "no solutions", "empty set", "the empty set"), Compound("set", ())),
}


def read(text: str, thousands: bool = True) -> Parsed:
    """Find the structure of a cleaned answer. `thousands` says whether `100,200` is one number or two."""
    # Inside brackets a comma separates, as in (1,100), unless that would leave a number such as 050.
    join_all = thousands and not re.search(r"[(\[]|\\\{", text)
    return _read(_GROUPED_DIGITS.sub(lambda m: m[0].replace(",", "") if join_all or ",0" in m[0] else m[0], text))


def _read(text: str) -> Parsed:
    """Parse the outermost structure, trying the lowest precedence first, and then its parts."""
    text = text.strip()
    if re.fullmatch(rf"-?{_DECIMAL}", text):
        return Value(text, Fraction(text))
    if phrase := _PHRASES.get(without_markup(text).lower()):
        return phrase
    if match := re.fullmatch(r"\\text\{([^{}]*(?:\d|,| and | or )[^{}]*)\}", text):
        return _read(match[1])

    pieces = split(text, _LIST_SEPARATOR)
    has_signs = re.search(_PLUS_MINUS, text) and not text.startswith(r"\{")
    if len(pieces) > 1 or has_signs:
        items = [_read(signed) for piece in pieces[::2] for signed in _expand_signs(piece)]
        if "or" in pieces[1::2]:  # "1/2 or 0.5" says one thing twice.
            items = list({_identity(item): item for item in items}.values())
        return items[0] if len(items) == 1 else Compound("set", tuple(items))
    for reader in (_read_named, _read_inequality, _read_union, _read_matrix, _read_brackets):
        if answer := reader(text):
            return answer
    return _value(text)


def _identity(answer: Parsed) -> object:
    """A key that is the same for two spellings of one plain number."""
    if isinstance(answer, Value) and answer.number is not None:
        number = answer.number / 100 if "%" in answer.units else answer.number
        return answer.name, number, answer.units - {"%"}
    return answer


def _expand_signs(text: str) -> list[str]:
    r"""Each choice of signs for `\pm`. They are independent, unless a `\mp` ties them together."""
    first, *rest = re.split(_PLUS_MINUS, text)
    marks, tails = rest[::2], rest[1::2]
    if "mp" in marks or len(marks) > 3:
        choices = [tuple("+" if mark == plus else "-" for mark in marks) for plus in ("pm", "mp")]
    else:
        choices = list(itertools.product("+-", repeat=len(marks)))
    return [first + "".join(sign + tail for sign, tail in zip(signs, tails, strict=True)) for signs in choices]


def _read_named(text: str) -> Parsed | None:
    r"""`x = 5`, `x \in [0, 1]`, `\pi \approx 3.14` and `2^{3} = 8`."""
    pieces = split(text, r"=|\\(?:in|approx)(?![a-zA-Z])")
    if len(pieces) == 1:
        return None
    name = ""
    if not pieces[0] or _NAME.fullmatch(pieces[0]):
        name, pieces = re.sub(r"[ {}]", "", pieces[0]), pieces[2:]
    if r"\approx" in pieces:
        pieces = pieces[: pieces.index(r"\approx")]
    if len(pieces) == 1:
        return replace(_read(pieces[0]), name=name)
    has_variable = re.search(r"[a-zA-Z]", re.sub(r"\\text\{[^{}]*\}|\\[a-zA-Z]+", "", pieces[0]))
    if has_variable and not name:
        return Value(text)
    return Compound("equal", tuple(_read(side) for side in pieces[::2]), name)


def _read_inequality(text: str) -> Parsed | None:
    r"""`x > 1`, `0 < x \le 1` and `x \ne 2`, as intervals."""
    pieces = split(text, RELATION)
    if len(pieces) not in (3, 5) or "=" in pieces:
        return None
    if pieces[1] in (">", r"\ge"):
        pieces = [{">": "<", r"\ge": r"\le", "<": ">", r"\le": r"\ge"}.get(piece, piece) for piece in pieces[::-1]]
    is_variable = [bool(re.fullmatch(_VARIABLE, piece)) for piece in pieces]
    if len(pieces) == 3:
        # With letters on both sides, it is a relation between them and not the range of one.
        bound = pieces[2] if is_variable[0] else pieces[0]
        if is_variable[0] == is_variable[2] or re.search(r"(?<![a-zA-Z])[a-df-zA-Z]\b", bound):
            return None
        if pieces[1] == r"\ne":
            name, point = pieces[::2] if is_variable[0] else pieces[::-2]
            sides = Compound("()", (_MINUS_INFINITY, _value(point))), Compound("()", (_value(point), _INFINITY))
            return Compound("union", sides, name)
        pieces = [r"-\infty", "<", *pieces] if is_variable[0] else [*pieces, "<", r"\infty"]
    low, left, name, right, high = pieces
    if not re.fullmatch(f"{_VARIABLE}|e", name) or not {left, right} <= {"<", r"\le"}:
        return None
    brackets = ("(" if left == "<" else "[") + (")" if right == "<" else "]")
    return Compound(brackets, (_value(low), _value(high)), re.sub(r"[{}]", "", name))


def _read_union(text: str) -> Parsed | None:
    r"""`A \cup B`."""
    parts = split(text, r"\\cup(?![a-zA-Z])")[::2]
    return Compound("union", tuple(_read(part) for part in parts)) if len(parts) > 1 else None


def _read_matrix(text: str) -> Parsed | None:
    """A matrix environment, as rows of cells."""
    match = _MATRIX.fullmatch(text)
    if match is None or r"\begin" in match[2]:
        return None
    rows = [row.split("&") for row in match[2].split(r"\newrow") if row.strip()]
    return Compound("matrix", tuple(Compound("row", tuple(_read(cell) for cell in row)) for row in rows))


def _read_brackets(text: str) -> Parsed | None:
    """A set, tuple or interval, or one answer in brackets that it does not need."""
    match = re.fullmatch(r"(\\?\{|[(\[])(.*?)(\\?\}|[)\]])", text)
    if match is None or 0 in depths(text)[len(match[1]) : -1]:
        return None
    inside = match[2].strip()
    if match[1].endswith("{"):
        if builder := re.fullmatch(rf"{_VARIABLE}(?: ?\\in ?\\mathbb\{{R\}})? ?[|:](.+)", inside):
            inside = builder[1]
        return _read(inside) if inside else Compound("set", ())
    parts = split(inside, "[,;]")[::2]
    if len(parts) == 1:
        return _read(inside)
    return Compound(match[1] + match[3], tuple(_read(part) for part in parts))


# Answers in sentences

# A lower-case label needs its bracket and a value. `A:B` is a ratio, and `(A)^2` is a power.
_OPTION = re.compile(
    r"(?:[Oo]ption |[Cc]hoice )?\(? ?([A-K]|[a-e](?= ?\) [^a-z])) ?(?:\)[.:]?(?![_^])|[.:](?! ?[A-Z]\b)|$)(.*)"
)


def without_lead_in(text: str) -> str | None:
    """What follows the opening words of a cleaned answer such as "She has 12 apples", if they leave it unqualified."""
    text = without_markup(text)
    # The answer starts at a number or a command. Failing that it may be a word or a variable, so it needs a verb.
    words = r"(?:[A-Za-z][a-z']*[,:]? +)*"
    lead = re.match(rf"{words}[A-Za-z][a-z']+[,:]? +(?=[-\d\\(\[])", text) or re.match(rf"{words}(?:is|are):? ", text)
    if lead is None or QUALIFIERS.search(lead[0].lower()):
        return None
    is_english = any(word == "it" or is_word(word) for word in re.findall("[a-z]+", lead[0].lower()))
    return text[lead.end() :].strip() if is_english else None


def split_option(text: str) -> tuple[str, str]:
    """Split a cleaned answer into an option's letter and a value, as in "(B) 14" or "B: 14". Either may be empty."""
    option = _OPTION.fullmatch(" ".join(without_markup(text).split()))
    return (option[1].upper(), option[2].strip()) if option else ("", text)


def bare(text: str) -> str:
    """Clean an answer, and drop an option's letter or the opening words of a sentence before its value."""
    text = clean(text)
    text = without_lead_in(text) or text
    return split_option(text)[1] or text


def canonical(text: str) -> str:
    """Spell an answer so that it can serve as a reference. A number without units has one spelling, such as 3/2."""
    if not is_tractable(text):
        return text[:MAX_CHARACTERS]
    text = clean(text)
    text = without_lead_in(text) or text
    answer = read(text)
    if isinstance(answer, Value) and answer.number is not None and not answer.units:
        return str(answer.number)
    return text.replace(r"\newrow", r"\\")
