"""Write one HTML file that shows a run's curves, and the groups, responses and tokens behind them.

    python scripts/view.py RUN [--out FILE] [--steps N ...] [--groups N ...]

The page opens from disk and needs no network. The run may be alive, and is only read. See docs/replay.md.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from plain_rlvr.console import require, say, user_error, warn
from plain_rlvr.reports import viewer


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder")
    parser.add_argument("--out", type=Path, metavar="FILE", help="the page to write (default: RUN/view.html)")
    parser.add_argument("--steps", type=int, nargs="+", metavar="N", help="by default, some from all over the run")
    parser.add_argument("--groups", type=int, nargs="+", metavar="N", help="their places in a step, from 0")
    parser.add_argument("--tokens", type=int, default=500_000, metavar="N", help="the page's budget (default: 500000)")
    args = parser.parse_args(argv)
    out = args.out or args.run / "view.html"
    require(out.suffix == ".html", f"--out {out} does not name a page; end it in .html")
    require(args.tokens > 0, "--tokens must be positive")
    try:
        data = viewer.read_run(args.run, args.steps, args.groups, args.tokens)
        out.parent.mkdir(parents=True, exist_ok=True)
        size = out.write_bytes(viewer.page(data).encode())
    except OSError as error:
        raise user_error(f"{error.filename or out}: {error.strerror}; check RUN and --out") from None
    for note in data["notes"]:
        warn(note)
    say(f"wrote {out} ({size / 1e6:.1f} MB)")


if __name__ == "__main__":
    main()
