"""The reward `math`: 1 if a response's final answer means the same as the reference.

python scripts/verify_math.py FILE.jsonl
"""

from plain_rlvr.verifiers.math_answer import INSTRUCTION, TIMEOUT, check_answer, extract, score

__all__ = ["INSTRUCTION", "TIMEOUT", "check_answer", "extract", "score"]

if __name__ == "__main__":
    from score import main

    main("math")
