"""Detect contamination: evaluation problems in the training data, whatever instruction each set adds to them."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from plain_rlvr.data.cells import Problem, Prompt, as_messages
from plain_rlvr.data.problems import row_key, short_key


def repeats(train: Sequence[Problem], evaluation: Sequence[Problem], sees_row: bool = False) -> set[int]:
    """Find the places of the training problems that an evaluation problem repeats.

    The questions must be equal but for case and spacing. Or the answers are equal and, without each set's own
    instruction, one question contains the other. A question such as "Guess my number", which training problems share
    with different answers or none, is not enough: the answer must be equal too, or the row if the reward `sees_row`.
    """
    questions, cores = set(), defaultdict(set)
    for question, core, answer in _comparable(evaluation):
        questions.add(question)
        if answer != short_key(None):
            cores[answer].add(core)
    indexes = {answer: _Index(texts) for answer, texts in cores.items()}

    suspects: dict[str, list[int]] = defaultdict(list)
    with_answer = set()
    for place, (question, core, answer) in enumerate(_comparable(train)):
        candidates = indexes[answer].candidates(core) if answer in indexes else []
        if any(other in core or core in other for other in candidates):
            with_answer.add(place)
        if question in questions or place in with_answer:
            suspects[question].append(place)

    found, rows = set(), set(map(row_key, evaluation if sees_row else ()))
    for places in suspects.values():
        problems = [train[place] for place in places]
        answers = {_answer_key(problem) for problem in problems}
        is_one_problem = len(places) == 1 or (len(answers) == 1 and short_key(None) not in answers)
        for place, problem in zip(places, problems, strict=True):
            if is_one_problem or (row_key(problem) in rows if sees_row else place in with_answer):
                found.add(place)
    return found


class _Index:
    """An inverted index of questions. One contains another only if it has all of its n-grams, and so its rarest."""

    def __init__(self, questions: Collection[str]) -> None:
        self._having: dict[int, list[str]] = defaultdict(list)
        self._by_rarest: dict[int, list[str]] = defaultdict(list)
        for question in questions:
            for ngram in _ngrams(question):
                self._having[ngram].append(question)
        for question in questions:
            self._by_rarest[min(_ngrams(question), key=lambda ngram: len(self._having[ngram]))].append(question)

    def candidates(self, question: str) -> list[str]:
        """The questions that may contain this one, or be contained in it."""
        ngrams = _ngrams(question)
        longer = min((self._having.get(ngram, []) for ngram in ngrams), key=len)
        return longer + [other for ngram in self._by_rarest.keys() & ngrams for other in self._by_rarest[ngram]]


def _ngrams(question: str) -> set[int]:
    """Hashes of the words, and of each three in a row."""
    words = question.split() or [""]
    return set(map(hash, [*words, *zip(words, words[1:], words[2:], strict=False)]))


def _comparable(problems: Sequence[Problem]) -> Iterator[tuple[str, str, bytes]]:
    """Yield each question, the same without the sentences that the whole set shares, and a key for its answer."""
    sample = [_words(problem.prompt) for problem in problems[:: max(1, len(problems) // 200)]]
    prefix = suffix = ""
    if len(set(sample)) > 1:
        prefix = os.path.commonprefix(sample)
        suffix = os.path.commonprefix([question[::-1] for question in sample])[::-1]
    # Only whole sentences are removed: in "What is 2 + 3?", the shared "What is" belongs to the question.
    prefix = re.sub(r"[^.:?!]*$", "", prefix)
    suffix = suffix[suffix.find(" ") :] if len(suffix.split()) > 3 else ""
    for problem in problems:
        question = _words(problem.prompt)
        core = question.removeprefix(prefix).removesuffix(suffix).strip() or question
        yield question, f" {core} ", _answer_key(problem)


def _answer_key(problem: Problem) -> bytes:
    """Give `1,250`, `$1250$` and `01250.0` one key."""
    if not isinstance(problem.answer, str):
        return short_key(problem.answer)
    return short_key(re.sub(r"[,$]|\.0+$", "", problem.answer).lstrip("0") or "0")


def _words(prompt: Prompt) -> str:
    """Return what the user says, in lower case with single spaces."""
    text = " ".join(message["content"] for message in as_messages(prompt) if message["role"] != "system")
    return " ".join(text.lower().split())
