"""Score each row of a JSONL file with a reward, and print one JSON line per row and a summary on stderr.

    python scripts/score.py REWARD FILE.jsonl

REWARD is `math`, `dapo`, `code`, `last-number`, `FILE.py` or `FILE.py:function`: see docs/rewards.md. Each row holds a
`response`, an `answer` and perhaps a `prompt`. A reward file imports `untimed` from here.
"""

import argparse
import json
import sys
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path

from plain_rlvr.console import say, user_error, warn
from plain_rlvr.data.cells import Problem, as_answer, as_messages, as_prompt, to_json_types
from plain_rlvr.data.code_rows import published_tests
from plain_rlvr.data.files import parse_json
from plain_rlvr.rewards.checks import check_results
from plain_rlvr.rewards.pool import BUILT_IN, Pool
from plain_rlvr.rewards.worker import Result, untimed

__all__ = ["Pool", "Result", "check_results", "main", "score_file", "untimed"]


def score_file(reward: str, path: str) -> None:
    """Print one JSON line per row of a JSONL file, in order, and a summary on stderr."""
    problems = _read_problems(path)
    answers, rows = [problem.answer for problem in problems], [problem.row for problem in problems]
    with Pool(reward) as pool:
        if pool.spec.converts_tests:
            answers = [published_tests(row["answer"], row) or answer for row, answer in zip(rows, answers, strict=True)]
        unreadable = pool.unreadable(answers)
        questions, dialogues = zip(*(_dialogue(problem, pool.spec.instruction) for problem in problems), strict=True)
        results = pool.score([row["response"] for row in rows], answers, rows, questions, dialogues)
    for result in results:
        say(json.dumps(asdict(result)))

    for index, reason in list(unreadable.items())[:5]:
        warn(f"the answer of row {index + 1} is unreadable: {reason}")
    statuses = Counter(result.status for result in results)
    mean = sum(result.score for result in results) / len(results)
    print(
        f"{len(results)} rows, mean score {mean:.4f}; correct: {sum(result.correct == 1 for result in results)}, "
        f"no answer: {statuses['no_answer']}, timed out: {statuses['timeout']}, errors: {statuses['error']}, "
        f"unreadable answers: {len(unreadable)}",
        file=sys.stderr,
    )
    check_results(results)


def _dialogue(problem: Problem, instruction: str | None) -> tuple[str | None, list[dict[str, str]]]:
    """The question, if there is one, and the dialogue. As in training, a plain question ends with the instruction."""
    response = {"role": "assistant", "content": problem.row["response"]}
    if not problem.prompt:
        return None, [response]
    if isinstance(problem.prompt, str) and not problem.prompt.endswith(instruction or ""):
        problem = replace(problem, prompt=f"{problem.prompt}\n\n{instruction}")
    return problem.question, [*as_messages(problem.prompt), response]


def _read_problems(path: str) -> list[Problem]:
    """Read a JSONL file whose rows each hold a response and an answer. Cells are read as in training."""
    try:
        lines = Path(path).read_bytes().splitlines()
    except OSError as error:
        raise user_error(f"cannot read {path}: {error.strerror}; give a JSONL file") from None
    problems = []
    advice = 'each line must look like {"response": "...", "answer": ...}'
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            row = parse_json(line.decode("utf-8-sig"))
        except ValueError as error:
            raise user_error(f"{path}, line {number} is not JSON ({error}); {advice}") from None
        if not isinstance(row, dict) or not isinstance(row.get("response"), str):
            raise user_error(f'{path}, line {number} has no "response" text; {advice}')
        if "answer" not in row:
            raise user_error(f'{path}, line {number} has no "answer"; {advice}')
        try:
            answer = None if row["answer"] is None else as_answer(row["answer"], "answer")
            problems.append(Problem(as_prompt(row.get("prompt")), answer, to_json_types(row)))
        except ValueError as error:
            raise user_error(f"{path}, line {number}: {error}") from None
    if not problems:
        raise user_error(f"{path} has no rows; {advice}")
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(description="Score each row of a JSONL file, and print one JSON line per row.")
    parser.add_argument("reward", help=f"{', '.join(BUILT_IN)}, FILE.py or FILE.py:function")
    parser.add_argument("file", help='a JSONL file whose rows have "response" and "answer"')
    args = parser.parse_args()
    score_file(args.reward, args.file)


if __name__ == "__main__":
    main()
