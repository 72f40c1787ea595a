"""The reward `last-number`: 1 if a response's last number has the reference's value.

python scripts/verify_last_number.py FILE.jsonl
"""

from plain_rlvr.verifiers.last_number import INSTRUCTION, check_answer, extract, score

__all__ = ["INSTRUCTION", "check_answer", "extract", "score"]

if __name__ == "__main__":
    from score import main

    main("last-number")
