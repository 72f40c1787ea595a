"""The reward `math`: 1 if a response's final answer means the same as the reference. Reward files import it."""

from plain_rlvr.verifiers.math_answer import INSTRUCTION, TIMEOUT, check_answer, extract, score

__all__ = ["INSTRUCTION", "TIMEOUT", "check_answer", "extract", "score"]
