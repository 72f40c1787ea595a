"""Print a Markdown table of variants over seeds.

    python scripts/compare.py RUN [RUN ...] [--metric NAME ...] [--step N]

Runs that differ only in their seed are one variant, which is named by what sets it apart. A row gives the mean ± its
95% t interval over seeds, and the difference from the first variant, paired by seed. See docs/runs.md.
"""

import argparse
from pathlib import Path

from plain_rlvr.console import say
from plain_rlvr.reports.seeds import compare


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run folder; the first is the baseline")
    parser.add_argument("--metric", nargs="+", action="extend", default=[], help="by name (default: each set's avg@k)")
    parser.add_argument("--step", type=int, help="compare at this step (default: each run's last, its --steps)")
    args = parser.parse_args()
    say(compare(args.runs, args.metric, args.step))


if __name__ == "__main__":
    main()
