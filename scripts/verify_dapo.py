"""The reward `dapo`: the DAPO paper's string comparison.

python scripts/verify_dapo.py FILE.jsonl
"""

from plain_rlvr.verifiers.dapo_strings import INSTRUCTION, check_answer, extract, score

__all__ = ["INSTRUCTION", "check_answer", "extract", "score"]

if __name__ == "__main__":
    from score import main

    main("dapo")
