"""Train PPO and VAPO on responses of several lengths, and plot their final accuracy against the length.

    python scripts/benchmarks/ablate_lengths.py --seeds 5      # flags after -- go to every run

PPO at λ = 1 is the control: it shows how much of VAPO's gain is λ alone. The task, the settings and the run folders
are those of `ablate.py vapo --length N`, so the two commands share their runs. See docs/ablations.md.
"""

import statistics
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import tyro
from matplotlib.figure import Figure

import ablate
from plain_rlvr.console import require, say
from plain_rlvr.reports.seeds import difference, estimate

_NAMES = ["PPO, λ = 0.95", "PPO, λ = 1", "VAPO"]


@dataclass(kw_only=True)
class Args:
    """Write lengths.md and lengths.png. Flags after -- are given to vapo.py."""

    lengths: tuple[int, ...] = (50, 150, 450)
    """Tokens to which the responses are drawn out. Each length has a model of its own."""
    seeds: int = 3
    """Runs per algorithm and length."""
    out: Path = Path("runs/ablation")
    """Holds the tasks, one folder per run, and the report."""
    jobs: int | None = None
    """Runs at a time. By default one per core."""


def table(logs: dict[int, list[list[ablate.Log]]]) -> str:
    """Tabulate final accuracy from each length's logs, by algorithm and seed. Differences are paired by seed."""
    lines = [f"| Length | Before | {' | '.join(_NAMES)} | VAPO − PPO | VAPO − control |", "|--:" * 7 + "|"]
    for length, rows in logs.items():
        start, (ppo, control, vapo) = ablate.first_and_final(rows)
        cells = [estimate(list(final.values())) for final in (ppo, control, vapo)]
        cells += [difference(vapo, ppo), difference(vapo, control)]
        lines.append(f"| {length} | {start:.1f} | {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(logs: dict[int, list[list[ablate.Log]]]) -> Figure:
    """Draw a dot for each seed, and a line through their means."""
    figure = Figure(figsize=(6.5, 3.4), layout="constrained")
    axes = figure.subplots()
    for index, name in enumerate(_NAMES):
        finals = [list(map(ablate.accuracy, rows[index])) for rows in logs.values()]
        places = [length * 1.03 ** (index - 1) for length in logs]  # so that dots do not overlap
        axes.plot(places, finals, f"C{index}.", alpha=0.5)
        axes.plot(places, [statistics.fmean(seeds) for seeds in finals], f"C{index}", label=name)
    axes.set(xscale="log", xlabel="Response length, tokens", ylabel="Held-out accuracy, %", ylim=(0, 100))
    axes.set_xticks(list(logs), list(map(str, logs)))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside right center")
    return figure


def main(args: Args, flags: list[str]) -> None:
    require(min(args.lengths, default=0) >= 1, "--lengths needs at least one length, and each must be at least 1")
    logs = {}
    for length in sorted(args.lengths):
        ablation = ablate.Args(paper="vapo", seeds=args.seeds, out=args.out, jobs=args.jobs, length=length)
        ablation, all_flags, full = ablate.settings(ablation, flags)
        ppo, *_, vapo = ablate.vapo_variants(full)
        variants = [ppo, replace(ppo, name="PPO at lambda 1", flags=f"{ppo.flags} --lam 1"), vapo]
        ablate.train_all(ablation, all_flags, full, variants)
        logs[length] = [ablate.logs_of(ablation, variant) for variant in variants]
    (args.out / "lengths.md").write_text(table(logs) + "\n", encoding="utf-8")
    say(table(logs))
    plot(logs).savefig(args.out / "lengths.png", dpi=110)


if __name__ == "__main__":
    dashes = [*sys.argv, "--"].index("--")
    main(tyro.cli(Args, args=sys.argv[1:dashes]), sys.argv[dashes + 1 :])
