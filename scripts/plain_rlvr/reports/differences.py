"""How two runs differ, and the first step at which their results do."""

import difflib
from pathlib import Path
from typing import Any

from plain_rlvr.console import flag
from plain_rlvr.storage.run_config import differing, read_config
from plain_rlvr.storage.run_folder import read_log

_TITLES = {"contents": "fingerprints", "origins": "base models", "project": "project files", "source": "source files"}


def compare(first: Path, second: Path) -> str:
    """Describe how two runs differ in settings, data, base models, versions and source, and where they part."""
    old, new = read_config(first), read_config(second)
    for config in (old, new):
        config["settings"].pop("out", None)
        config["settings"] = {flag(name): value for name, value in config["settings"].items()}
        config["versions"] |= {name: config.get(name) for name in ("commit", "ranks", "threads")}
    lines = []
    for key in ("settings", "contents", "origins", "versions", "project", "source"):
        title = _TITLES.get(key, key)
        if old.get(key) is None or new.get(key) is None:
            lines.append(f"{title}: not recorded in both runs")
            continue
        names = differing(old[key], new[key])
        lines.append(f"{title}:" if names else f"{title}: the same")
        lines += [f"  {name}: {old[key].get(name)!r} -> {new[key].get(name)!r}" for name in names]
    if "source" in old and "source" in new:
        for old_name, new_name in _source_pairs(old, new):
            paths = first / "source" / old_name, second / "source" / new_name
            before, after = (path.read_text(errors="replace").splitlines() if path.is_file() else [] for path in paths)
            lines += difflib.unified_diff(before, after, str(paths[0]), str(paths[1]), lineterm="")
    return "\n".join([*lines, _where_runs_part(first, second)])


def _source_pairs(old: dict[str, Any], new: dict[str, Any]) -> list[tuple[str, str]]:
    """Pair two configs' source files by name, except the script and the reward file, which may have been renamed."""
    pairs = [(old.get(key) or "none", new.get(key) or "none") for key in ("script", "reward_file")]
    others = {*old["source"], *new["source"]}.difference(*pairs)
    return pairs + [(name, name) for name in sorted(others)]


def _where_runs_part(first: Path, second: Path) -> str:
    old = {row["step"]: row for row in read_log(first / "digests.jsonl")}
    new = {row["step"]: row for row in read_log(second / "digests.jsonl")}
    steps = sorted(old.keys() & new.keys())
    if not steps:
        return "digests: no step has them in both runs"
    for step in steps:
        if stages := differing(old[step], new[step]):
            return f"digests: the runs part at step {step}, in the {stages[0]}"
    return f"digests: the same in steps {steps[0]} to {steps[-1]}"
