"""The reward `code`: the fraction of tests that a response's program passes.

python scripts/verify_code.py FILE.jsonl
"""

from plain_rlvr.verifiers.code_tests import (
    INSTRUCTION,
    TIMEOUT,
    all_or_nothing,
    check_answer,
    check_setup,
    extract,
    score,
)

__all__ = ["INSTRUCTION", "TIMEOUT", "all_or_nothing", "check_answer", "check_setup", "extract", "score"]

if __name__ == "__main__":
    from score import main

    main("code")
