"""The contract of a reward file: what a worker imports, and what it asks of it. docs/rewards.md describes it."""

import importlib.machinery
import importlib.util
import inspect
import re
import sys
from pathlib import Path
from typing import Any

from plain_rlvr import COMMANDS
from plain_rlvr.rewards.episodes import Episodes
from plain_rlvr.rewards.values import Reward, add_up, masked, quoted, read_reward, shortened
from plain_rlvr.rewards.worker import Result, RewardError

_DEFAULT_TIMEOUT = 30.0
_IMPORTS_OUR_SCORE = re.compile(rb"from score import.*untimed|score\.untimed")


class _AsAtTheStart:
    """Imports modules from the given bytes, ahead of `sys.path`, so that later edits reach no worker."""

    def __init__(self, files: dict[str, tuple[Path, bytes]]) -> None:
        self._files = files

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        stem = name.replace(".", "/")
        if not (found := self._files.get(f"{stem}/__init__.py") or self._files.get(f"{stem}.py")):
            return None
        path, content = found
        loader: Any = importlib.machinery.SourceFileLoader(name, str(path))
        loader.get_code = lambda _: compile(content, path, "exec", dont_inherit=True)
        return importlib.util.spec_from_file_location(name, path, loader=loader)


class RewardFile:
    """An imported reward file. The pool calls its public methods by name."""

    def __init__(self, path: Path, function: str, files: dict[str, tuple[Path, bytes]]) -> None:
        sys.path[:] = [str(path.parent), *sys.path, str(COMMANDS)]  # last, so that they hide no installed library
        sys.meta_path.insert(0, finder := _AsAtTheStart(files | {"reward_file.py": files[path.name]}))
        if "score.py" not in files or any(_IMPORTS_OUR_SCORE.search(text) for _, text in files.values()):
            ours = COMMANDS / "score.py"
            sys.meta_path.insert(0, _AsAtTheStart({"score.py": (ours, ours.read_bytes())}))
        spec = finder.find_spec("reward_file")
        assert spec is not None and spec.loader is not None
        self._module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self._module)

        episodes = Episodes(self._module)
        self.answer, self.close_episode, self.close = episodes.answer, episodes.close, episodes.close_all
        self._has_reply = callable(getattr(self._module, "reply", None))
        env = getattr(self._module, "Env", None)
        is_own = inspect.isclass(env) and env.__module__ == spec.name and hasattr(env, "step")
        self._env = env if is_own and _takes_row_and_seed(env) and not self._has_reply else None
        self._score: Any = getattr(self._module, function, None)
        self._extract = getattr(self._module, "extract", None)
        is_env_alone = self._env and self._score is None and function == "score"
        self._extras = [] if is_env_alone else self._read_signature(path.name, function)

    def _read_signature(self, file: str, function: str) -> list[str]:
        """The optional arguments that the scoring function takes."""
        if not callable(self._score):
            raise RewardError(
                f"{file} has no function {function}; define {function}(response, answer), "
                "or in the file itself a class Env(row, seed) with a method step"
            )
        if inspect.iscoroutinefunction(self._score):
            raise RewardError(f"{function} is async; make it a plain function, which may call asyncio.run")
        signature = inspect.signature(self._score)
        extras: list[str] = [name for name in ("row", "prompt", "messages") if name in list(signature.parameters)[2:]]
        try:
            signature.bind("response", "answer", **dict.fromkeys(extras))
        except TypeError:
            raise RewardError(
                f"{function}({', '.join(signature.parameters)}) has the wrong signature; "
                f"write {function}(response, answer), and add row, prompt or messages if you need them"
            ) from None
        return extras

    def features(self) -> dict[str, Any]:
        """Describe the optional parts of the file."""
        instruction = getattr(self._module, "INSTRUCTION", None)
        if not isinstance(instruction, str | None):
            raise RewardError(f"INSTRUCTION is {quoted(instruction)}; make it a string")
        timeout = getattr(self._module, "TIMEOUT", _DEFAULT_TIMEOUT)
        if not isinstance(timeout, int | float) or not timeout > 0:
            raise RewardError(f"TIMEOUT is {quoted(timeout)}; make it a number of seconds above 0")
        workers = getattr(self._module, "WORKERS", None)
        stop = getattr(self._module, "STOP", None) or []
        stop = [stop] if isinstance(stop, str) else stop
        is_text = isinstance(stop, list | tuple) and all(isinstance(text, str) and text for text in stop)
        sandbox = sys.modules.get("plain_rlvr.sandbox.caller")
        return {
            "workers": workers if isinstance(workers, int) and workers > 0 else None,
            "instruction": masked(instruction),
            "timeout": float(timeout),
            "extras": self._extras,
            "has_extract": self._extract is not None,
            "checks_answers": hasattr(self._module, "check_answer"),
            "has_reply": self._has_reply,
            "has_tools": getattr(self._module, "TOOLS", None) is not None or bool(getattr(self._env, "TOOLS", None)),
            "has_env": self._env is not None,
            "ignores_env": self._env is None and hasattr(getattr(self._module, "Env", None), "step"),
            "has_score": self._score is not None,
            "stop": list(stop) if is_text else None,
            "code_seconds": sandbox.seconds_per_test() if sandbox else None,
        }

    def score(self, response: str, answer: Any, extras: dict[str, Any], earned: list[Reward] | None) -> Result:
        """`earned` has the rewards that an `Env` gave, if one answered the response."""
        if not self._score and earned is None:
            raise RewardError("the file has no function score, and its Env cannot score a text alone")
        last = [read_reward(self._score(response, answer, **extras), earned is not None)] if self._score else []
        score, correct, parts = add_up([*(earned or ()), *last])
        extracted = self._extract(response) if self._extract else None
        status = "no_answer" if self._extract and extracted is None and not correct else "ok"
        return Result(score, status, None if extracted is None else shortened(extracted), "", correct, parts)

    def tool_schemas(self) -> list[dict[str, Any]]:
        """The JSON schemas of `TOOLS`, from their type hints and docstrings."""
        from transformers.utils import get_json_schema  # slow, so only one worker is asked

        tools, names = getattr(self._module, "TOOLS", None) or [], getattr(self._env, "TOOLS", None) or []
        if not isinstance(tools, list | tuple) or not all(map(_is_plain_function, tools)):
            raise RewardError(f"TOOLS is {quoted(tools)}; make it a list of plain functions, none of them async")
        methods: list[Any] = [getattr(self._env, str(name), None) for name in names]
        if not all(map(_is_plain_function, methods)):
            raise RewardError(
                f"Env.TOOLS is {quoted(names)}; make it a list of the names of methods, none of them async"
            )
        return [masked(get_json_schema(tool)) for tool in [*tools, *methods]]

    def check_answers(self, *answers: Any) -> None:
        """Raise at the first reference that the file cannot read."""
        try:
            for answer in answers:
                self._module.check_answer(answer)
        except ValueError as error:
            raise RewardError(str(error)) from None

    def check_setup(self) -> None:
        """Raise if the file refuses to run here."""
        if hasattr(self._module, "check_setup"):
            self._module.check_setup()


def _takes_row_and_seed(env: Any) -> bool:
    try:
        inspect.signature(env).bind("row", "seed")
    except (TypeError, ValueError):
        return False
    return True


def _is_plain_function(value: Any) -> bool:
    return inspect.isfunction(value) and not inspect.iscoroutinefunction(value)
