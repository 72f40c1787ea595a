"""Score each row of a file with a reward, and print one JSON line per row and a summary on stderr.

    python scripts/score.py REWARD FILE

REWARD is `math`, `dapo`, `code`, `last-number`, `FILE.py` or `FILE.py:function`: see docs/rewards.md. FILE is JSONL,
JSON, Parquet, CSV or TSV, with `response`, `answer` and perhaps `prompt`. A reward file imports `untimed` from here.
"""

import argparse
import json
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from plain_rlvr.console import say, warn
from plain_rlvr.data import sources
from plain_rlvr.data.cells import Problem, as_answer, as_messages, as_prompt, to_json_types
from plain_rlvr.data.code_rows import published_tests
from plain_rlvr.data.files import Source
from plain_rlvr.rewards.checks import check_results
from plain_rlvr.rewards.pool import BUILT_IN, Pool
from plain_rlvr.rewards.worker import Result, untimed

__all__ = ["Pool", "Result", "check_results", "main", "score_file", "untimed"]


def score_file(reward: str, path: str, encoding: str | None = None) -> None:
    """Print one JSON line per row of the file, in order, and a summary on stderr."""
    problems = _read_problems(path, encoding)
    rows = [problem.row for problem in problems]
    with Pool(reward) as pool:
        answers, questions, dialogues = [], [], []
        instruction = pool.spec.instruction or ""
        for problem in problems:
            if problem.prompt and isinstance(problem.prompt, str) and not problem.prompt.endswith(instruction):
                problem.prompt += f"\n\n{instruction}"  # as in training
            tests = published_tests(problem.row["answer"], problem.row) if pool.spec.converts_tests else None
            answers.append(tests or problem.answer)
            questions.append(problem.question if problem.prompt else None)
            messages = as_messages(problem.prompt) if problem.prompt else []
            dialogues.append([*messages, {"role": "assistant", "content": problem.row["response"]}])
        unreadable = pool.unreadable(answers)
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


def _read_problems(path: str, encoding: str | None) -> list[Problem]:
    """Read rows that each hold a response and an answer. Files and cells are read as in training."""
    source = Source(str(path), "file", header_names={"response", "answer", "prompt"}, encoding=encoding)
    if not Path(path).expanduser().is_file():
        source.fail("is missing, or is a folder or a pipe", "give a saved file")
    problems = []
    advice = 'each row must look like {"response": "...", "answer": ...}'
    for place, row in sources.read(source):
        if not isinstance(row.get("response"), str):
            source.fail(f'{place} has no "response" text', advice)
        if "answer" not in row:
            source.fail(f'{place} has no "answer"', advice)
        try:
            answer = None if row["answer"] is None else as_answer(row["answer"], "answer")
            problems.append(Problem(as_prompt(row.get("prompt")), answer, to_json_types(row)))
        except ValueError as error:
            source.fail(f"{place}: {error}", "fix or remove it")
    if not problems:
        source.fail("has no rows", advice)
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(description="Score each row of a file, and print one JSON line per row.")
    parser.add_argument("reward", help=f"{', '.join(BUILT_IN)}, FILE.py or FILE.py:function")
    parser.add_argument("file", help='a data file whose rows have "response" and "answer"')
    parser.add_argument("--encoding", help="of a file that is not Unicode, such as gbk or cp1251")
    args = parser.parse_args()
    score_file(args.reward, args.file, args.encoding)


if __name__ == "__main__":
    main()
