"""Plot the training curves that the papers report, for one run or several.

    python scripts/plot.py RUN [RUN ...] [--metric NAME ...] [--out picture.png]

Each evaluation set, and each of the usual metrics that a run has logged, gets a panel. Runs that differ only in their
seed are drawn as their mean, in a band from the lowest to the highest. One run's evaluations show ± a standard error.
"""

import argparse
from pathlib import Path

from plain_rlvr.console import say
from plain_rlvr.reports.curves import plot


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run folder, which holds metrics.jsonl")
    parser.add_argument("--out", type=Path, help="the picture to write (default: curves.png in the first run)")
    parser.add_argument("--metric", nargs="+", action="extend", default=[], help="draw these metrics, by name")
    args = parser.parse_args()
    out = args.out or args.runs[0] / "curves.png"
    plot(args.runs, out, args.metric)
    say(f"wrote {out}")


if __name__ == "__main__":
    main()
