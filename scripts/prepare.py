"""Turn any data file, folder or Hub id into clean problems, and report what was merged or left out.

python scripts/prepare.py openai/gsm8k:test --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from plain_rlvr.console import require, say, user_error
from plain_rlvr.data.cells import Problem
from plain_rlvr.data.files import Source
from plain_rlvr.data.problems import load
from plain_rlvr.data.prompts import encode, render
from plain_rlvr.data.rows import RewardNeeds
from plain_rlvr.settings import PromptArgs, take_sources


@dataclass(kw_only=True)
class Args(PromptArgs):
    source: tyro.conf.Positional[tuple[str, ...]] = ()
    """Files, folders, FILE.py:function, or Hub ids as org/name[:config][:split]. They are joined."""
    data: tuple[str, ...] = ()
    """More sources, under the training scripts' flag."""
    model: str | None = None
    """Check lengths with this model's tokenizer, and show the prompt as it sees it."""
    max_prompt_tokens: int = 2048
    """With --model, the limit on a prompt's length."""
    instruction: str = ""
    """Text added to each bare question."""
    distinct_rows: bool = False
    """Merge only equal rows, as for a reward that sees the row."""
    out: Path | None = None
    """Write the problems to this JSONL file."""


def _is_among(out: Path, inputs: Sequence[str]) -> bool:
    """Whether `out` is, under any name, one of the files or in one of the folders. Those may end in `:split`."""
    paths = [Path(os.path.expanduser(x)) for name in inputs for x in (name, name.rpartition(":")[0]) if x]
    inside = (file for path in paths if os.path.isdir(path) for file in [*path.rglob("*"), *path.glob("*/*")])
    return os.path.exists(out) and any(os.path.exists(file) and out.samefile(file) for file in [*paths, *inside])


def _write(problems: Sequence[Problem], path: Path) -> None:
    """Write each row with its `prompt` and `answer` in final form, so that the file loads as the same problems."""
    try:
        with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for problem in problems:
                row = {"prompt": problem.prompt, "answer": problem.answer, "prepared": True}
                row |= {name: value for name, value in problem.row.items() if name not in row}
                print(json.dumps(row, ensure_ascii=False), file=file)
    except OSError as error:
        raise user_error(f"--out {path}: {error.strerror}; give a file in a writable folder") from None


def main(argv: Sequence[str] | None = None) -> None:
    """Print the report and the first problem, and write a clean copy if asked."""
    words, repeated = take_sources(sys.argv[1:] if argv is None else argv, ["data"])
    args = tyro.cli(Args, args=words, description=__doc__, config=(tyro.conf.DisallowNone,))
    sources = [*args.source, *repeated.get("data", args.data)]
    require(sources, "name the data: a file, a folder or a Hub id")
    overwrites = args.out and _is_among(args.out, [*sources, args.prompt_template or "", args.chat_template])
    require(not overwrites, f"--out {args.out} would overwrite the source; give another name")

    tokenizer = None
    if args.model:
        from plain_rlvr.model import model_files  # it imports transformers, which takes seconds

        tokenizer = model_files.locate(args.model).tokenizer()
    reward = RewardNeeds(sees_row=args.distinct_rows)
    data = load([Source(name, "data") for name in sources], tokenizer, args, reward, args.max_prompt_tokens)
    first = data.problems[0]
    prompt = tokenizer.decode(encode(first, tokenizer, args.max_prompt_tokens)) if tokenizer else render(first, None)
    say(f"{data.report}\n  fingerprint: {data.fingerprint}")
    say(f"\nFirst prompt:\n{prompt}\nIts answer: {str(first.answer)[:200]}")
    if args.out:
        _write(data.problems, args.out)


if __name__ == "__main__":
    main()
