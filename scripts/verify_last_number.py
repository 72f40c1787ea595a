"""The demo's reward: a response is right if it ends a sentence, and the last number in it is the answer.

It is lenient, because a model of 135M parameters almost never marks its final answer. Use `math` for real work.

    python scripts/verify_last_number.py FILE.jsonl
"""

import re

INSTRUCTION = "Answer in one short sentence."


def extract(response: str) -> str | None:
    numbers = re.findall(r"(?<!\d)-?\d+(?:\.\d+)?", response)
    return numbers[-1] if numbers and response.rstrip().endswith((".", "!")) else None


def score(response: str, answer: str) -> float:
    return float(extract(response) == answer)


if __name__ == "__main__":
    from score import main

    main("last-number")
