"""Check a run's checkpoints, and show its first and last evaluation: python scripts/run_folder.py RUN"""

import sys
from pathlib import Path

from plain_rlvr.console import say
from plain_rlvr.report import summary
from plain_rlvr.run_folder import checkpoint_path, find_damage, read_config, saved_steps


def main(run: Path) -> None:
    say(read_config(run)["command"])
    damage = {step: find_damage(checkpoint_path(run, step)) for step in saved_steps(run)}
    for step, problem in damage.items():
        say(f"checkpoint of step {step}: {problem or 'whole'}")
    say(summary(run))
    raise SystemExit(any(damage.values()))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit("usage: python scripts/run_folder.py RUN")
    main(Path(sys.argv[1]))
