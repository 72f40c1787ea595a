"""How two runs differ, and the first step at which their results do."""

import difflib
from pathlib import Path

from plain_rlvr.console import flag
from plain_rlvr.storage.run_config import differing, read_config
from plain_rlvr.storage.run_folder import read_log


def compare(first: Path, second: Path) -> str:
    """How two runs differ in settings, data, base models, versions and source, and where they part."""
    configs, lines = [read_config(run) for run in (first, second)], []
    for config in configs:
        config["settings"] = {flag(name): value for name, value in config["settings"].items() if name != "out"}
        config["versions"] |= {name: config.get(name) for name in ("commit", "ranks", "threads")}
    titles = {"settings": "settings", "contents": "fingerprints", "origins": "base models", "versions": "versions"}
    for key, title in (titles | {"project": "project files", "source": "source files"}).items():
        a, b = (config.get(key) for config in configs)
        if a is None or b is None:
            lines.append(f"{title}: not recorded in both runs")
            continue
        lines.append(f"{title}:" if differing(a, b) else f"{title}: the same")
        lines += [f"  {name}: {a.get(name)!r} -> {b.get(name)!r}" for name in differing(a, b)]
    names = [[config.get("script"), config.get("reward_file")] for config in configs]  # these two may be renamed
    others = sorted({name for config in configs for name in config.get("source", ())} - {*names[0], *names[1]})
    for pair in [*zip(*names, strict=True), *zip(others, others, strict=True)]:
        paths = [run / "source" / (name or "none") for run, name in zip((first, second), pair, strict=True)]
        before, after = (path.read_text(errors="replace").splitlines() if path.is_file() else [] for path in paths)
        if all("source" in config for config in configs):
            lines += difflib.unified_diff(before, after, str(paths[0]), str(paths[1]), lineterm="")
    return "\n".join([*lines, _where_runs_part(first, second)])


def _where_runs_part(first: Path, second: Path) -> str:
    a, b = ({row["step"]: row for row in read_log(run / "digests.jsonl")} for run in (first, second))
    steps = sorted(a.keys() & b.keys())
    for step in steps:
        if stages := differing(a[step], b[step]):
            return f"digests: the runs part at step {step}, in the {stages[0]}"
    return (
        f"digests: the same in steps {steps[0]} to {steps[-1]}" if steps else "digests: no step has them in both runs"
    )
