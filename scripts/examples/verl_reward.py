"""Use a verl reward unchanged: put your own `compute_score` in the place of this one, or import it.

python dapo.py --preset gpu --reward scripts/examples/verl_reward.py
"""

from typing import Any

INSTRUCTION = "End with #### and your answer."
RESCALE = True
"""Turn −1 and +1 into 0 and 1, which dapo.py turns back. Set it to False if there are other negative scores."""


def compute_score(data_source: str, solution_str: str, ground_truth: str, extra_info: Any = None) -> Any:
    is_right = "####" in solution_str and solution_str.rpartition("####")[2].strip() == ground_truth
    return {"score": float(is_right), "acc": is_right}


def score(response: str, answer: str, row: dict[str, Any]) -> dict[str, Any]:
    """verl's function returns a number or a dict. Without an `acc`, a score of 1 or more counts as right."""
    result = compute_score(
        data_source=row.get("data_source", ""),
        solution_str=response,
        ground_truth=answer,
        extra_info=row.get("extra_info") or {},
    )
    result = result if isinstance(result, dict) else {"score": result}
    if RESCALE and result["score"] < 0:
        if result["score"] != -1:  # it would rank below a −1 that has become 0
            raise ValueError(f"compute_score gave {result['score']}; to keep negative scores, set RESCALE = False")
        result = result | {"score": 0.0}
    return result | {"correct": result.get("acc", result["score"] >= 1)}
