"""Print the demo's problems as JSONL: python scripts/word_problems.py test > problems.jsonl"""

import json
import sys

from plain_rlvr.console import say
from plain_rlvr.data.word_problems import rows

if __name__ == "__main__":
    for row in rows(sys.argv[1] if len(sys.argv) > 1 else "train"):
        say(json.dumps(row))
