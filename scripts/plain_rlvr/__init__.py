"""The machinery under `common.py`. docs/architecture.md lists its groups, and the few things that it decides.

Scripts reach it through `common` alone. Its names may change between releases unless the docs offer them.
"""

import sys
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_INSTALLED_COMMANDS = _PACKAGE.parent / "plain_rlvr_scripts"
COMMANDS = _INSTALLED_COMMANDS if _INSTALLED_COMMANDS.is_dir() else _PACKAGE.parent
"""A checkout's scripts/, which a wheel installs under the longer name."""

_BOOTSTRAP = f"""
import importlib.util, sys
spec = importlib.util.spec_from_file_location("plain_rlvr", {str(_PACKAGE / "__init__.py")!a})
sys.modules["plain_rlvr"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["plain_rlvr"])
"""


def python_command(options: list[str], program: str, *arguments: object) -> list[str]:
    """The command for a child process. Its program imports this very package, and nothing from the working folder."""
    return [sys.executable, "-P", *options, "-c", _BOOTSTRAP + program, *map(str, arguments)]


def use_own_scripts() -> None:
    """For commands: have `import common` and `import dapo` find this project's, whichever other one is installed."""
    sys.path.insert(0, str(COMMANDS.parent))
