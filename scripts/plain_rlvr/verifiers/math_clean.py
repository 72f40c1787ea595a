"""Normalise math notation, so that each symbol has one spelling, and match up brackets."""

import itertools
import re
import unicodedata

MAX_CHARACTERS = 1000
_MAX_DEPTH = 10

_SYMBOLS = str.maketrans(
    {
        **dict.fromkeys("−–—", "-"),
        **dict.fromkeys("×·⋅", r"\cdot "),
        **dict.fromkeys("≤⩽", r"\le "),
        **dict.fromkeys("≥⩾", r"\ge "),
        **dict.fromkeys("÷⁄", "/"),
        **dict.fromkeys("€£¥", ""),
        "′": "'",
        "≠": r"\ne ",
        "≈": r"\approx ",
        "±": r"\pm ",
        "∞": r"\infty ",
        "∪": r"\cup ",
        "∩": r"\cap ",
        "∈": r"\in ",
        "∅": r"\{\}",
        "√": r"\sqrt ",
        "∛": r"\sqrt[3]",
        "°": r"^\circ ",
        "Ω": r" \Omega ",
        "⊙": r"\odot ",
        "⟨": "(",
        "⟩": ")",
    }
)
# Applied in order. `\b` cannot mark the end of a command, since a digit may follow it.
_SPELLINGS = (
    # A matrix's row break comes first, or `\\ ` would be read as a space.
    (r"\\\\(?:\[\d+\w\w\])?", r" \\newrow "),
    # Thousands separators, sizing, math delimiters, Markdown and spacing.
    (r"(?<=\d)(?:,\\!|\{,\}|\\,)\s*(?=\d{3}(?!\d))", ""),
    (r"\\(?:left|right|[bB]igg?[lr]?)(?![a-zA-Z])|\\(?:display|text)style|\\boxed|\\!", ""),
    (r"(?<!\\)\$|\\[()\[\]]|`", ""),
    (r"(?<=[\w)])\*\*(?=[\d(])", "^"),
    (r"\*\*|^\s*\*|\*[\s.]*$", ""),
    (r"\\[,;: ]|\\q?quad|~|\s", " "),
    # Fonts. Only words keep their `\text{}`.
    (r"\\(?:mathbf|boldsymbol|bm|mathit|underline)(?![a-zA-Z])|\\(?:text)?color\{\w+\}", ""),
    (r"\\(?:text(?:bf|it|rm|normal|tt|sf)?|mbox|mathrm|operatorname)\s*\{|\{ *\\rm\b", r"\\text{"),
    (r"\\text\{\s*([eid]|[^a-zA-Z{}]*)\s*\}", r" \1"),
    (r"\\text\{[\s,]*(and|or)\s*\}", r" \1 "),
    # Synonyms.
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\[dt]binom", r"\\binom"),
    (r"\\times(?![a-zA-Z])|\*", r"\\cdot "),
    (r"\\div(?![a-zA-Z])", "/"),
    (r"\\leq(?:slant)?|<=", r"\\le "),
    (r"\\geq(?:slant)?|>=", r"\\ge "),
    (r"\\neq|\\not\s*=", r"\\ne "),
    (r"\\lt(?![a-zA-Z])", "<"),
    (r"\\gt(?![a-zA-Z])", ">"),
    (r"\\equiv(?!.*mod)", "="),
    (r"\\prime ?", "'"),
    (r"\^(?:\{('+)\}|('))", r"\1\2"),
    (r"\\dot\b ?(\{)?([a-zA-Z]|\\[a-z]+)(?(1)\})", r" \2'"),
    (r"\\ddot\b ?(\{)?([a-zA-Z]|\\[a-z]+)(?(1)\})", r" \2''"),
    (r"(?<=\.)(\d*?)(\d)\2\2+ ?(?:\.\.\.|\\[lc]?dots)", r"\1\\overline{\2}"),
    (r"\+/-", r"\\pm "),
    (r"\\[lr]?vert|\\mid", "|"),
    (r"\\langle", "("),
    (r"\\rangle", ")"),
    (r"\\lbrace", r"\\{"),
    (r"\\rbrace", r"\\}"),
    (r"\\emptyset|\\varnothing", r"\\{\\}"),
    (r"\\?%|\bper ?cent\b", "%"),
    (r"\^\s*\{\s*\\circ\s*\}|\^\s*\\circ|\\degree", r"^\\circ "),
    # A closing remark about the variables, as in "f(x) = x + c for any constant c".
    (r"(?<=\S),? *(?:\\text\{ *)?\b(?:for (?:all|any|some|every)|where)\b(?!.*\bor\b)\D*$", ""),
    # Plain-text names.
    (r"(?<![\\a-zA-Z])(?:[iI]nfinity|inf|oo)\b", r"\\infty "),
    (r"(?<![\\a-zA-Z])(sqrt|pi|sin|cos|tan|ln|log|exp)(?![a-zA-Z])", r"\\\1"),
    (r"(?<=[)\]])\s*U\s*(?=[(\[])", r"\\cup "),
    # Arguments without braces.
    (r"\\frac\s*(\w|\\[a-z]+)", r"\\frac{\1}"),
    (r"(\\frac\s*\{[^{}]*\})\s*(\w|\\[a-z]+)", r"\1{\2}"),
    (r"(\\sqrt(?:\[\d+\])?|\^)\s*(-?\d+(?:\.\d+)?|[a-zA-Z])", r"\1{\2}"),
    (r"_(\d+)", r"_{\1}"),
    (r" +", " "),
)
# What is left of a command whose first letter was read as an escape, as the `\f` of `\frac` is in JSON. Tabs and line
# breaks are otherwise legitimate. At the start of a reference, the loader has stripped the control character.
_LOST_ESCAPE = re.compile(
    r"""
      [\x00-\x08\x0b\x0c] [a-zA-Z]*
    | (?: \t(?:an|anh|au|o|op) | \r(?:ho|m|angle) | \n(?:eq|eg|ot|otin|mid|[lg]eq) ) (?![a-zA-Z])
    | (?<![,;]) \n[eu] (?! [a-zA-Z] | \s*(?:[=^&]|\\\\|\\end) )  # \ne and \nu, but not a line such as `e = 2`
    | ^ (?: an (?:\^\{?-?\d\}?)? \ ? (?:[({\\\d]|[a-ce-su-xz]\b) | (?:eq|ho|au)(?![a-zA-Z]) )
    | (?<![a-zA-Z\\]) (?: (?:f?rac|inom) \ ?[{\d\\] | (?:ext(?:bf|it|rm)?|ec|ilde|egin|oxed) \ ?\{
        | (?:imes|heta|riangle|ight|ightarrow|abla|orall|arphi|arepsilon|arnothing) (?![a-zA-Z]) )
    """,
    re.VERBOSE,
)
_ENVIRONMENT = re.compile(r"(?<!\\)\\begin\{.*\\end\{", re.DOTALL)
_DOUBLED_BACKSLASH = re.compile(r"(?<!\\)(?:\\\\)+(?:[a-zA-Z]{2,}|[%$}\]),;!])")


def check_escapes(reference: str) -> None:
    r"""Raise ValueError if a reference's backslashes were unescaped or escaped once too often, as in `\\frac`."""
    if lost := _LOST_ESCAPE.search(reference):
        raise ValueError(f"a LaTeX command's backslash became a control character or was lost, leaving {lost[0]!r}")
    if doubled := _DOUBLED_BACKSLASH.search(_ENVIRONMENT.sub("", reference)):  # In a matrix, `\\` ends a row.
        raise ValueError(f"its backslashes are doubled, as in {doubled[0]}")


def clean(text: str) -> str:
    """Rewrite an answer as LaTeX with one spelling for each symbol, and without delimiters or decoration."""
    if re.fullmatch(r"-?[0-9]+(?:[,.][0-9]+)*", text):  # Most answers need none of the rest.
        return text
    if not text.isascii():
        text = _from_unicode(text)
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    text = re.sub(r"(?<![\d.])\d{1,3}(?: \d{3})+(?!\d)", lambda digits: digits[0].replace(" ", ""), text)
    # Plain text writes 2^(n+1) and sqrt(x), where LaTeX needs braces.
    parentheses = closings(text, "()")
    for opener in re.finditer(r"(?:\^|\\sqrt(?:\[\d+\])?) ?\(", text):
        if close := parentheses.get(opener.end() - 1):
            text = f"{text[: opener.end() - 1]}{{{text[opener.end() : close]}}}{text[close + 1 :]}"
    return text.strip().rstrip(" .,;。")


def _from_unicode(text: str) -> str:
    """Spell Unicode mathematics in LaTeX."""
    # NFKC alone would turn 2² into 22, and 1½ into 11/2.
    text = re.sub("[⁰¹²³⁴-⁹⁺⁻ⁿ]+", r"^{\g<0>}", text)
    text = re.sub("[₀-₉]+", r"_{\g<0>}", text)
    text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text).replace("ℝ", r"\mathbb{R}")
    text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS)
    for letter in set(re.findall("[α-ω]", text)):
        name = unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
        text = text.replace(letter, f"\\{name} ")
    return text


def closings(text: str, pair: str) -> dict[int, int]:
    """Map the index of each opening bracket of a pair such as "{}" to that of its match. Escaped ones do not count."""
    closed, still_open = {}, []
    for token in re.finditer(rf"\\.|[{pair}]", text, re.DOTALL):
        if token[0] == pair[0]:
            still_open.append(token.start())
        elif token[0] == pair[1] and still_open:
            closed[still_open.pop()] = token.start()
    return closed


def depths(text: str) -> list[int]:
    """How many brackets are open after each character. Any kind closes any other, as in [0, 1)."""
    return list(itertools.accumulate((character in "([{") - (character in ")]}") for character in text))


def split(text: str, separator: str) -> list[str]:
    """Like `re.split`, but only outside all brackets, and the separators are kept at the odd indices."""
    pieces, start = [], 0
    matches = list(re.finditer(separator, text))
    depth = depths(text) if matches else []
    for match in matches:
        if depth[match.start()] == 0:
            pieces += [text[start : match.start()].strip(), match[0].strip()]
            start = match.end()
    return [*pieces, text[start:].strip()]


def without_markup(text: str) -> str:
    r"""Unwrap every `\text{}`."""
    return re.sub(r"\\text\{((?:[^{}]|\{[^{}]*\})*)\}", r" \1 ", text).strip()


def is_tractable(text: str) -> bool:
    """Whether an answer is short and shallow enough to read. Any other only matches a verbatim copy."""
    return len(text) <= MAX_CHARACTERS and max(depths(text), default=0) <= _MAX_DEPTH
