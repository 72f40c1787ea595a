"""The machinery under `common.py`: what must not change a result. docs/architecture.md lists the modules.

Scripts reach it through `common` alone. Its names may change between releases unless the docs offer them.
"""

from pathlib import Path

_PARENT = Path(__file__).resolve().parent.parent
COMMANDS = _PARENT / "plain_rlvr_scripts" if (_PARENT / "plain_rlvr_scripts").is_dir() else _PARENT
"""A checkout's scripts/, which a wheel installs under the longer name."""
