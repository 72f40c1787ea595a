"""Write a step's policy as a folder for `from_pretrained` and vLLM. LoRA adapters are merged.

python scripts/export.py runs/dapo-Qwen2.5-1.5B-seed0/checkpoints/step_40 my-model
"""

from pathlib import Path
from typing import Literal

import transformers
import tyro

from plain_rlvr.console import say
from plain_rlvr.train import export


def main(
    saved: str, out: Path, /, dtype: Literal["float32", "bfloat16"] = "float32", base_model: str | None = None
) -> None:
    """Export a checkpoint, in one process and one file at a time.

    Args:
        saved: A checkpoint, or a run folder for its newest step.
        out: A new folder.
        dtype: Precision of the weights. bfloat16 halves their size and rounds small updates away.
        base_model: The model that the run began with, if it is no longer where the run recorded it.
    """
    transformers.logging.disable_progress_bar()
    say(f"Step {export.write_saved(saved, out, dtype, base_model)} is in {out}")


if __name__ == "__main__":
    tyro.cli(main)
