"""Everything that a reward file may offer. docs/rewards.md and docs/rollouts.md say how to write each part."""

from dataclasses import asdict, dataclass, fields
from typing import Any

DEFAULT_TIMEOUT = 30.0
_NOT_STORED = ("parameters", "checks_answers", "timeout", "workers")


@dataclass(frozen=True, kw_only=True)
class RewardSpec:
    """What one reward file offers. A worker reads it from the file, config.json stores it, and a replay reads it there.

    Two more functions are used only inside the workers: `extract(response)` finds the answer that a response votes
    for, and `check_setup()` raises if the reward cannot run on this machine.
    """

    has_score: bool
    """The file defines `score(response, answer)`. It may leave that out if it has an `Env`."""
    parameters: tuple[str, ...] = ()
    """Which of `row`, `prompt` and `messages` its `score` also takes."""
    takes_row: bool
    """`row` is one of them, so two rows are the same problem only if all of their columns are equal."""
    instruction: str | None
    """`INSTRUCTION`, the text that is added to each bare question."""
    checks_answers: bool = False
    """The file defines `check_answer(answer)`, which raises for a reference that it cannot read."""
    converts_tests: bool = False
    """Published forms of code tests are converted for this reward, since it reads them as the code reward does."""
    timeout: float = DEFAULT_TIMEOUT
    """`TIMEOUT`, in seconds per response."""
    workers: int | None = None
    """`WORKERS`, the number of processes per rank."""

    has_reply: bool
    """The file defines `reply(messages, row)`, which answers a turn."""
    has_env: bool
    """The file defines a class `Env(row, seed)` with `step`, which answers turns and keeps state between them."""
    ignores_env: bool
    """The file has an `Env` with `step` that cannot be used: it is imported, takes other arguments, or has a `reply`
    beside it. A run refuses that."""
    has_tools: bool
    """The file or its `Env` defines `TOOLS`."""
    tools: list[dict[str, Any]] | None = None
    """The JSON schemas of those tools, if the run has several turns."""
    stop: list[str] | None
    """`STOP`, the strings that end a turn. None if the name holds something else, which a run refuses."""

    code_seconds: float | None = None
    """The sandbox's time limit per test, if the file uses the sandbox."""
    digest: str = ""
    """A hash of the file and its local modules."""

    @property
    def answers_turns(self) -> bool:
        return self.has_env or self.has_reply or self.has_tools

    def to_config(self) -> dict[str, Any]:
        """Return the part that config.json stores under "task". The rest matters only to running workers."""
        return {name: value for name, value in asdict(self).items() if name not in _NOT_STORED}

    @classmethod
    def from_config(cls, task: dict[str, Any]) -> "RewardSpec":
        return cls(**{field.name: task[field.name] for field in fields(cls) if field.name in task})
