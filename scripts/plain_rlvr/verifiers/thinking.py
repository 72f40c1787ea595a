"""The part of a response that a verifier may read."""


def after_thinking(response: str) -> str:
    """The text after the last `</think>`, or nothing if a `<think>` is still open."""
    text = response.rpartition("</think>")[2]
    return "" if "<think>" in text else text
