"""What a reward file's functions return, made into numbers and text that are the same in every process."""

import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence, Set
from typing import Any

from plain_rlvr.console import mask_secrets
from plain_rlvr.rewards.worker import RewardError

_MAX_STORED = 2000  # characters

Reward = dict[str, float]
"""A `score`, any other numbers that were returned with it, and `correct` if that was among them."""


def read_reward(value: Any, is_a_part: bool) -> Reward:
    """Unless it is only a part of a response's score, a lone number says how correct the response is, too."""
    given = dict(value) if isinstance(value, Mapping) else {"score": value}
    numbers = {shortened(name): float(item) for name, item in given.items() if _is_number(item)}
    score = numbers.get("score", math.nan)
    correct = numbers.get("correct", math.nan) if "correct" in given else 0 if is_a_part else score
    if not math.isfinite(score) or not 0 <= correct <= 1:
        number = "finite number" if is_a_part else "number in [0, 1]"
        raise RewardError(
            f"a result of {quoted(value)}, which is neither a {number} nor a dict with a finite `score` and "
            "a `correct` in [0, 1]"
        )
    return numbers if is_a_part else numbers | {"correct": correct}


def add_up(rewards: Sequence[Reward]) -> tuple[float, float, dict[str, float]]:
    """A response's score, how correct it is, and the sums of its other numbers."""
    score = math.fsum(reward["score"] for reward in rewards)
    reaches_1 = round(score, 6) >= 1  # in floating point, 1.4 − 0.4 does not
    correct = next((reward["correct"] for reward in reversed(rewards) if "correct" in reward), float(reaches_1))
    names = dict.fromkeys(name for reward in rewards for name in reward if name not in ("score", "correct"))
    return score, correct, {name: sum(reward.get(name, 0) for reward in rewards) for name in names}


def read_reply(given: Any) -> list[dict[str, Any]]:
    """A reply as a list of messages. An empty one ends the dialogue."""
    replies = [] if given is None else given if isinstance(given, list) else [given]
    replies = [{"role": "user", "content": x} if isinstance(x, str) else x for x in replies]
    for x in replies:
        if not (isinstance(x, dict) and x.get("role") in ("user", "tool") and isinstance(x.get("content"), str)):
            raise RewardError(f"a reply of {quoted(x)}, which is neither text nor a user's or a tool's message")
    return masked(json.loads(as_text(replies)))


def masked(value: Any) -> Any:
    """Mask the secrets in every string of a JSON value. Masking its text could break the JSON."""
    if isinstance(value, dict):
        return {masked(name): masked(item) for name, item in value.items()}
    if isinstance(value, list):
        return [masked(item) for item in value]
    return mask_secrets(value) if isinstance(value, str) else value


def quoted(value: Any) -> str:
    """Show the start of a value in a message, without secrets."""
    return mask_secrets(repr(value))[:80]


def shortened(value: Any) -> str:
    """Make a value into text to store, without secrets. Long texts end in a hash, so different ones stay different."""
    text = mask_secrets(str(value))
    if len(text) <= _MAX_STORED:
        return text
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
    return f"{text[:_MAX_STORED]}… [{len(text):,} characters, hash {digest}]"


def as_text(value: Any) -> str:
    """Text as it is, and anything else as JSON. Half of a surrogate pair is replaced, since no tokenizer reads it."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_stable)
    return text.encode(errors="replace").decode()


def _stable(item: Any) -> Any:
    """If an object's text differed between processes, a resumed run would show the model other text."""
    if isinstance(item, Set):
        return sorted(item, key=lambda x: (0, x) if isinstance(x, int | float) else (1, str(x)))
    if not isinstance(item, bytes) and re.search(r" at 0x[0-9a-f]+>", str(item)):
        raise TypeError(f"a {type(item).__name__} prints as a memory address; return text or JSON values")
    return str(item)


def _is_number(value: Any) -> bool:
    """Python's numbers, and single numbers of NumPy or torch."""
    return hasattr(value, "__float__") and not isinstance(value, str) and math.prod(getattr(value, "shape", ())) == 1
