"""Run a Python command as several ranks, as --nproc does: python tests/relaunch.py 2 FILE.py"""

import sys

from plain_rlvr.distributed.launch import run

if __name__ == "__main__":
    raise SystemExit(run(int(sys.argv[1]), sys.argv[2:]))
