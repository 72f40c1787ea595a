"""Messages for the user. Each is shown once, however many ranks there are, and without a traceback."""

import os
import sys

from tqdm import tqdm


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    """Print once, and above the progress bar."""
    if is_first_rank():
        tqdm.write(text)
        sys.stdout.flush()


def warn(text: str) -> None:
    """Print a warning on stderr, once."""
    if is_first_rank():
        tqdm.write(f"warning: {text}", file=sys.stderr)


def require(condition: object, message: str) -> None:
    """End the program with a message unless the condition holds."""
    if not condition:
        raise SystemExit(f"error: {message}")


def flag(setting: str) -> str:
    """A setting's name on the command line."""
    return "--" + setting.replace("_", "-")
