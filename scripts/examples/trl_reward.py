"""Use TRL reward functions unchanged: put your own in the place of these two, or import them.

python grpo.py --preset gpu --reward scripts/examples/trl_reward.py
"""

from collections.abc import Callable
from typing import Any

INSTRUCTION = "End with your answer."


def accuracy(completions: list[Any], answer: list[str], **kwargs: Any) -> list[float]:
    last_words = [completion[-1]["content"].rstrip(". ").split()[-1:] for completion in completions]
    return [float(words == [wanted]) for words, wanted in zip(last_words, answer, strict=True)]


def brevity(completions: list[Any], **kwargs: Any) -> list[float]:
    return [-len(completion[-1]["content"]) / 10_000 for completion in completions]


FUNCTIONS: list[Callable[..., Any]] = [accuracy, brevity]
"""Their sum is the score, and the first says whether a response is right."""
RESCALE = True
"""Turn a lone function's −1 and +1 into 0 and 1, which dapo.py turns back. A sum keeps the weights of its parts."""


def score(response: str, answer: str, row: dict[str, Any], messages: list[Any], prompt: str = "") -> dict[str, float]:
    """TRL passes batches, and each column as a list. Here a batch is one response, in its conversational form."""
    columns = {name: [cell] for name, cell in (row | {"answer": answer}).items()}
    start = first_turn(row, messages, prompt)
    batch = columns | {"prompts": [messages[:start]], "completions": [messages[start:]]}
    parts = {function.__name__: function(**batch)[0] or 0.0 for function in FUNCTIONS}
    total = sum(parts.values())
    if RESCALE and len(FUNCTIONS) == 1 and total < 0:
        if total != -1:  # it would rank below a −1 that has become 0
            raise ValueError(f"the function gave {total}; to keep negative scores, set RESCALE = False")
        total = 0.0
    return parts | {"score": total, "correct": parts[FUNCTIONS[0].__name__] >= 1}


def first_turn(row: dict[str, Any], messages: list[Any], question: str) -> int:
    """Where the completion begins: after the question, and after the assistant's turns that the row itself holds."""
    asked = next((index for index, message in enumerate(messages) if message["content"] == question), 0)
    given: list[Any] = next((row[x] for x in ("prompt", "messages") if isinstance(row.get(x), list)), [])
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return next(index for index in turns[sum(x.get("role") == "assistant" for x in given[:-1]) :] if index >= asked)
