"""Turn any data file, folder or Hub id into clean problems, and report what was merged or left out.

python scripts/prepare.py openai/gsm8k:test --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import io
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from plain_rlvr.data.cells import Problem
from plain_rlvr.data.overlap import overlap
from plain_rlvr.data.problems import Problems, load
from plain_rlvr.data.prompts import encode, render

__all__ = ["Problem", "Problems", "encode", "load", "main", "overlap"]


def _load_tokenizer(model: str) -> Any:
    from plain_rlvr import model_files  # it imports transformers, which takes seconds

    return model_files.load_tokenizer(model)


def _write(problems: Sequence[Problem], path: Path) -> None:
    """Write each row with its `prompt` and `answer` in final form, so that the file loads as the same problems."""
    try:
        with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for problem in problems:
                row = {"prompt": problem.prompt, "answer": problem.answer}
                row |= {name: value for name, value in problem.row.items() if name not in row}
                print(json.dumps(row, ensure_ascii=False), file=file)
    except OSError as error:
        raise SystemExit(f"error: --out {path}: {error.strerror}; give a file in a writable folder") from None


def main(argv: Sequence[str] | None = None) -> None:
    """Print the report and the first problem, and write a clean copy if asked."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", help="a file, a folder, or a Hub id as org/name[:config][:split]")
    parser.add_argument("--model", help="check lengths with this model's tokenizer, and show the prompt as it sees it")
    parser.add_argument("--max-prompt-tokens", type=int, default=2048, help="with --model, drop longer prompts")
    parser.add_argument("--instruction", default="", help="text to append to bare questions")
    parser.add_argument("--prompt-key", help="the prompt's column; dots reach into nested ones")
    parser.add_argument("--answer-key", help="the answer's column; dots reach into nested ones")
    parser.add_argument("--out", type=Path, help="write the problems to this JSONL file")
    args = parser.parse_args(argv)
    if args.out and args.out.resolve() == Path(args.source).resolve():
        raise SystemExit(f"error: --out {args.out} would overwrite the source; give another name")

    tokenizer = _load_tokenizer(args.model) if args.model else None
    data = load(
        args.source,
        tokenizer,
        max_prompt_tokens=args.max_prompt_tokens,
        instruction=args.instruction,
        prompt_key=args.prompt_key,
        answer_key=args.answer_key,
        flag="data",
    )
    first = data.problems[0]
    if tokenizer is None:
        prompt = render(first.prompt, None)
    else:
        prompt = tokenizer.decode(encode(first, tokenizer, args.max_prompt_tokens))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    print(f"{data.report}\n  fingerprint: {data.fingerprint}")
    print(f"\nFirst prompt:\n{prompt}\nIts answer: {str(first.answer)[:200]}")
    if args.out:
        _write(data.problems, args.out)


if __name__ == "__main__":
    main()
