"""The reward of testbed.py's task. It is a file of its own so that reward workers need not import torch."""

INSTRUCTION = ""


def extract(response: str) -> str | None:
    return response.partition("#")[2] or None


def score(response: str, answer: str) -> float:
    return float(extract(response) == answer)
