"""The math reward: 1 if a response's final answer means the same as the reference, else 0.

This file finds the final answer. math_clean.py and math_read.py turn an answer into a structure, math_equal.py
compares two of them, and math_symbolic.py asks math-verify about what is left. math_restated.py checks an answer
against the question. docs/verifiers.md lists the rules.
"""

import itertools
import re
from dataclasses import dataclass

from plain_rlvr.verifiers import math_clean, math_equal, math_read, math_restated
from plain_rlvr.verifiers.thinking import after_thinking

INSTRUCTION = r"Reason step by step, and put your final answer in \boxed{}."
TIMEOUT = 10.0

_MAX_CUES = 50
_MAX_SPELLINGS = 5
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_PLACEHOLDER = re.compile(r"\s*+(?:\.\.\.|\\[lc]?dots|(?:\\text\{)?(?:your |final )*answer\}?)?\s*")
_TAGS = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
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
# A heading opens with a word, perhaps after an emoji or a number: "✅ Conclusion" or "2. Result", but not "2 eggs".
_HEADING = re.compile(r"(?:[*_ ]|[^\w -~]|\(?[\w.]+[.):] |\d\ufe0f)*+(?:[A-Za-z]|[^\W\d]{2})")
# These are headings even on the last line: "Part 4" and "4. Summary", but not "About 4".
_NUMBERED_HEADING = re.compile(
    r"\**(?:(?!Answer|Final|Total|About|\w+ly )[A-Z][a-z]+ (?:[A-Z][a-z]+ |case |step )*#?\d|\d+[.)] +\**[A-Z][^.]*$)"
)
_TITLE = re.compile("Conclu|Summar|Result|Solution|Step|Verif|Check|Final")  # as in "#### 3 Conclusion"
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[A-Z])")
_HEDGE = re.compile(
    r"\b(?:or|either|alternatively|maybe|perhaps|possibly|might|(?:could|may|can) (?:also )?be|oder|ou|или)\b|或"
)
_CORRECTION = re.compile(r"\b(?:wait|actually|mistake|wrong|incorrect|correction|rather|no)\b")
_LINK = r"\b(?:is|are|was|be|becomes|equals?|has|have|to|by|as|so|gets?|gives?|s?he [a-z]+)\b"
# Words that make the next number an operand: "half of", "the sum of 3 and", "7 times".
_OPERATION = re.compile(
    r"""(?: (?: half | (?:third|quarter|(?:four|fif|six|seven|eigh|nin|ten)th)s? | percent | [%}\d][$)\\]*
              | root | square | cube | factorial | power ) \ of
          | (?:sum|product|difference|mean|average) \ (?:of|between) \ \S+ \ and | \d\S* \ (?:more|less|fewer) \ than
          | \b(?:times|plus|minus|twice|double|over|choose|(?:divided|multiplied)\ by)
        ) (?:[\ $]|\\[($])* \Z""",
    re.VERBOSE,
)
# A formula in a sentence is a run of anything but words. One more word may be its unit or label.
_FORMULA = re.compile(
    rf"(?<!\S)(?:(?!\(?(?:[A-Za-z'-]{{2,}}|[aAI])[,.:;)]*(?: |$))\S+ ?)+(?:(?<![,.:;] )(?!{_LINK}|and\b)[a-z]{{3,}})?"
)
# The next two search an outline of a sentence, in which @ is the boxed value and # is any other.
_OR = r"[ ,(]* (?:[a-z]+,?\ )? or\ (?:(?:it|there|s?he|they|the\ \w+)\ \w+\ )?"
_DISPUTE = re.compile(
    rf"""
      \# {_OR} @ | @ {_OR} (?:\#|more|less|fewer|so\b)                     # "54 or 56", "56 or more"
    | \#,?\ (?:and|to)\ @ | @\ (?:and|to)\ \#                              # "50 to 56"
    | \b(?:maybe|perhaps|possibly|alternatively|might|otherwise|vs|versus)\b
    | @ \S*\ or\b (?!\ @) | (?<![\w'])(?:[a-z]|\#)\ or\ (?:\w+\ )?@           # "56 or by 54", "C or B"
    | (?<![#@]\ )\b(?:negative|minus|half\ of|twice|but|except)\ @ (?!.*@)  # "negative 56"
    | \b(?:either|or|also|(?:could|may)\ be) [^\w#]* @                     # "it could be 56"
    | (?:not|n't|never)\ (?:(?:be|equal|to|have)\ )* @                     # "it cannot be 56"
    | \b(?:least|most|than|instead\ of|(?<!add\ )(?<!adds\ )up\ to)\ @     # "at least 56"
    | (?:it|answer|result)\ is\ \# .* @\W* \w                              # "it is 54, as 56 is too big"
    """,
    re.VERBOSE,
)
_CIRCUMSTANCE = re.compile(r"\b(?:for|in|on|to|at|by|after|when|with|from|among|over|the|all|each|his|her) [#@]")
_WORD_ANSWER = re.compile(
    rf"{math_read.QUALIFIERS.pattern} | \b(?:[a-z]|none|undefined|unknown|infinit\w+)\b", re.VERBOSE
)
_ASKED_SCALE = re.compile(r"\b(?:[Hh]ow many|[Ii]n) (dozen|hundred|thousand|[mb]illion)s?\b")
_NOT_CONTENT = re.compile(r"\\[a-z]+|\b(?:and|the|final|answer|is)\b|\b[a-z](?:_\w)?\s*=|[\W_]")


@dataclass(frozen=True)
class _Marked:
    """An answer that the response marks as final, and its span in the text."""

    text: str
    start: int
    end: int
    is_box: bool = False


def score(response: str, answer: str, prompt: str | None = None) -> float:
    """1 if the response's final answer equals the reference and does not just restate `prompt`, else 0."""
    reference, readings = _reference(answer), _final_answers(response)
    for variable in _variables(prompt or ""):  # If the question has an $m$, the reference `2 m` is 2m, not metres.
        reference = re.sub(rf"(?<=[\d}}]) +(?={re.escape(variable)}(?![a-zA-Z/}}]))", "", reference)
    for spellings in readings:
        if not all(_is_right(final, reference, prompt) for final in spellings):
            continue
        if not prompt or not all(math_restated.restates(final, reference, prompt) for final in spellings):
            return 1.0
    return 0.0


def extract(response: str) -> str | None:
    """Return the final answer in a form that `score` accepts as a reference, or None if there is none."""
    readings = _final_answers(response)
    return (math_read.canonical(readings[0][-1]) or None) if readings else None


def check_answer(answer: object) -> None:
    """Raise ValueError for a reference that nothing but a verbatim copy could match."""
    if isinstance(answer, bool) or not isinstance(answer, str | int | float):
        raise ValueError(f"it is a {type(answer).__name__}, not text; for tests of programs, use --reward code")
    math_equal.check_readable(_reference(str(answer)))


def _is_right(final: str, reference: str, prompt: str | None) -> bool:
    """Compare one answer with the reference, in the light of the question if that is known."""
    if not prompt:
        return math_equal.equal(reference, final)
    finals = [final]
    if scale := _ASKED_SCALE.search(prompt):  # To "How many dozen?", "7 dozen" says 7.
        finals.append(re.sub(rf"\b{scale[1]}s?\b", "", final))
    in_percent = math_restated.speaks_of_percentages(prompt, reference)
    is_equal = any(math_equal.equal(reference, text, in_percent) for text in finals)
    return is_equal and not math_restated.mislabels(final, prompt)


def _reference(answer: str) -> str:
    """The reference itself, or its final answer if it is a whole worked solution."""
    answer = str(answer)
    if ("####" in answer or _BOX.search(answer)) and (readings := _final_answers(answer)):
        return readings[0][-1]
    return answer


def _variables(prompt: str) -> set[str]:
    """The letters that open a formula of the question, or in terms of which it wants the answer."""
    letter = r"(?:[a-zA-Z]|\\mu|\\Omega)\b"
    asked = " ".join(re.findall(r"in terms of ([^.?\n]*)", prompt))
    return {*re.findall(rf"(?<![\d}}])(?:\$|\\\( ?)({letter})", prompt), *re.findall(rf"(?<![\w']){letter}", asked)}


def _final_answers(response: str) -> list[list[str]]:
    r"""Find the readings of the last marked answer and of any others offered with it. Empty if there is none.

    A reading holds the spellings of one answer, which must all be right. Different answers are joined by "or".
    `\boxed{5}, \boxed{5}` may say one thing twice or list two, so it has a second reading.
    """
    text = _TAGS.sub(_as_answer_line, after_thinking(response))
    boxes = _boxes(text)
    marked = sorted(boxes + _answer_lines(text, boxes), key=lambda answer: answer.start)
    if not marked or not marked[-1].text.strip():
        return []

    first = len(marked) - 1
    while first and _offered_together(text[marked[first - 1].end : marked[first].start]):
        first -= 1
    offered = marked[first:]
    boxes = [answer for answer in offered if answer.is_box and answer.text.strip()]
    boxed = ", ".join(box.text for box in boxes)
    offered = [answer for answer in offered if answer.is_box or not boxes or not _goes_with(answer, boxes[-1], boxed)]

    before = text[max(0, offered[0].start - 80) : offered[0].start]
    if re.search(r"(?:\bnot|n't|\\neq?)(?: be)?(?:[ $]|\\\()*\Z", before):
        return []
    answers = [answer.text.strip() for answer in offered]
    rivals = _unmarked_rivals(before, text[marked[-1].end : marked[-1].end + 80])
    answers += [rival for rival in rivals if not math_equal.equal(answers[-1], rival)]
    spellings = list(dict.fromkeys(filter(None, answers)))
    pairs = itertools.combinations(spellings, 2)
    is_one_answer = len(spellings) <= _MAX_SPELLINGS and all(math_equal.equal(*pair) for pair in pairs)
    readings = [spellings] if is_one_answer else [[" or ".join(spellings)]]
    gaps = " ".join(text[left.end : right.start] for left, right in itertools.pairwise(boxes)).lower()
    if len(answers) == len(boxes) > 1 and "answer" not in gaps and not _HEDGE.search(gaps):
        readings.append([boxed])
    return readings


def _as_answer_line(tags: re.Match[str]) -> str:
    """Rewrite `<answer>42</answer>` as `Answer: 42`, unless the text inside has a mark of its own."""
    if _BOX.search(tags[1]) or _LINE_CUE.search(tags[1]) or not tags[1].strip():
        return f"\n{tags[1]}\n"
    return f"Answer: {' '.join(tags[1].split())}\n"


def _boxes(text: str) -> list[_Marked]:
    r"""The outermost boxes. An unclosed box counts as empty, and an echo of the instruction's `\boxed{}` is skipped."""
    boxes: list[_Marked] = []
    closings = math_clean.closings(text, "{}")
    position = 0
    while box := _BOX.search(text, position):
        if close := closings.get(box.end()):
            content, position = text[box.end() + 1 : close], close + 1
            if _PLACEHOLDER.fullmatch(content) and not _CORRECTION.search(text[max(0, close - 60) : close].lower()):
                continue
        elif text.startswith("{", box.end()):
            # Text that follows in a later paragraph may still give a proper answer.
            paragraph_end = text.find("\n\n", box.end())
            content, position = "", len(text) if paragraph_end < 0 else paragraph_end
        else:
            digits = re.match(r"\d*", text[box.end() : box.end() + 40])
            content = digits[0] if digits else ""
            position = box.end() + len(content)
        boxes.append(_Marked(content, box.start(), position, is_box=True))
    return boxes


def _answer_lines(text: str, boxes: list[_Marked]) -> list[_Marked]:
    """What follows each `Answer:` or `####`, unless it holds a box, which `_boxes` has found."""
    lines: list[_Marked] = []
    # A model stuck in a loop can write thousands of cues.
    for cue in list(_LINE_CUE.finditer(text))[-_MAX_CUES:]:
        line = _LINE.match(text, cue.end())
        assert line is not None
        if any(box.start < line.end() and cue.start() < box.end for box in boxes):
            continue
        heading = _HEADING if text[line.end() :].strip() else _NUMBERED_HEADING
        is_title = boxes and boxes[-1].start > cue.start() and _TITLE.search(line[1])
        if (cue[0] == "####" and (is_title or heading.match(line[1]))) or _LINE_CUE.search(line[1]):
            continue
        answer, *remarks = _SENTENCE_END.split(line[1], maxsplit=1)
        if remarks and (_HEDGE.search(remarks[0].lower()) or _CORRECTION.search(remarks[0].lower())):
            answer = line[1]
        lines.append(_Marked(answer, cue.start(), line.end()))
    return lines


def _goes_with(line: _Marked, last_box: _Marked, boxed: str) -> bool:
    """Tell whether an answer line only leads up to the boxes or sums them up, and so is not a second answer."""
    if not math_clean.is_tractable(line.text):
        return False
    if math_equal.equal(boxed, line.text):
        return True
    text = " ".join(math_clean.without_markup(math_clean.clean(line.text)).split())
    outline = _outline(text, boxed)
    has_other_value = "#" in _CIRCUMSTANCE.sub("", outline)
    if line.start > last_box.start:
        if _DISPUTE.search(outline) or _CORRECTION.search(outline) or "@" not in outline:
            return False
        return not has_other_value or re.findall(rf"{_LINK}:? ([#@])", outline)[-1:] == ["@"]
    if _DISPUTE.search(f"{outline} @"):  # The box may complete the sentence.
        return False
    is_complete = re.search(r"[^.]\.[* ]*$", line.text)
    is_lead_in = re.search(rf"(?:{_LINK}|=|\D:)$|^The \w+ of (?!.*{_LINK})", text)
    if "@" in outline or (is_lead_in and not is_complete) or re.search(r"(?:below|follows)\W*$", text):
        return True
    if has_other_value and is_complete:
        return False
    # A line of a word or two is a caption beside a number, as "Total cost" is, and otherwise an answer, as "odd" is.
    if len(text.split()) < 3 and "#" not in outline:
        return not _WORD_ANSWER.search(outline) and any(map(str.isdigit, boxed))
    return not re.search(r"#(?: \w+)?$|\b(?:is|are|not) \w+$", outline)


def _outline(text: str, boxed: str) -> str:
    """Mark the values in a sentence. Beside a box of 18, "In 3 days, 18 pears ripen" gives "in #, @ ripen"."""

    def mark(formula: re.Match[str]) -> str:
        value = formula[0].rstrip(" ,.:;")
        if any(math_equal.equal(boxed, result) for result in {value, value.rpartition("=")[2]}):
            return formula[0].replace(value, "@")
        return formula[0].replace(value, "#") if re.search(r"[\d\\]|\w.*\w", value) else formula[0]

    text = re.sub(r"[#@]|\\begin\{(?:align|equation|gather)[^}]*\}", "", text)
    text = re.sub(r"^((?:In|On|At|By|After|For|When|With) [^,]*\d), ", r"\1 , then ", text)
    return _FORMULA.sub(mark, text).lower()


def _offered_together(between: str) -> bool:
    """Whether two marked answers are both offered as final, judging by the text between them.

    They are if it only joins them or hedges. After more working or a correction, the second replaces the first.
    """
    if len(between) > 120:
        return False
    between = between.lower()
    if _CORRECTION.search(between):
        return False
    return bool(_HEDGE.search(between)) or not _NOT_CONTENT.sub("", between)


def _unmarked_rivals(before: str, after: str) -> list[str]:
    r"""Numbers or sums offered just outside the marks, as in `10 or \boxed{12}` and `\boxed{12}, or maybe 6 + 7`."""
    operand = r"(?:[\d.(){}^!]|\\d?frac|\\sqrt)+ ?(?:[-+*/×·÷]|\\cdot|\\times|\\div) ?"
    number = rf"(?:{operand})*-?\d[\d,]*(?:\.\d+)?(?:\\?%)?"
    filler = r"(?:[\s,.$()]|\\[()\[\]]|\\text\{|\})*"
    softener = r"(?:(?:maybe|perhaps|possibly) )"
    leading = re.search(rf"(?<![\w{{^/.])({number})(?:[ ,$]|\\\))*\bor ({softener})?(?:[ $]|\\\()*\Z", before)
    trailing = re.match(rf"{filler}(?:or {softener}?|{softener}){filler}({number})", after, re.IGNORECASE)
    # In "half of 96, or 48", the 96 is an operand, and "or" means "that is".
    if leading and not leading[2] and "either" not in before and _OPERATION.search(before[: leading.start()]):
        leading = None
    return [rival[1].rstrip(",") for rival in (leading, trailing) if rival]
