"""A reward file inside a worker: importing it, checking its parts, and calling them. spec.py lists the parts."""

import importlib.machinery
import importlib.util
import inspect
import re
import sys
from pathlib import Path
from typing import Any

from plain_rlvr import COMMANDS
from plain_rlvr.rewards.episodes import Episodes
from plain_rlvr.rewards.spec import DEFAULT_TIMEOUT, RewardSpec
from plain_rlvr.rewards.values import Reward, add_up, masked, quoted, read_reward, shortened
from plain_rlvr.rewards.worker import Result, RewardError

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
        finder = _AsAtTheStart(files | {"reward_file.py": files[path.name]})
        sys.meta_path.insert(0, finder)
        # `from score import untimed` means our score.py, even if the user has one too.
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
        is_defined_here = inspect.isclass(env) and env.__module__ == spec.name
        is_usable = is_defined_here and hasattr(env, "step") and _takes_row_and_seed(env)
        self._env = env if is_usable and not self._has_reply else None
        self._score: Any = getattr(self._module, function, None)
        self._extract = getattr(self._module, "extract", None)
        is_env_alone = self._env and self._score is None and function == "score"
        self._parameters = () if is_env_alone else self._read_signature(path.name, function)

    def _read_signature(self, file: str, function: str) -> tuple[str, ...]:
        """Return the optional parameters that the scoring function takes."""
        if not callable(self._score):
            raise RewardError(
                f"{file} has no function {function}; define {function}(response, answer), "
                "or in the file itself a class Env(row, seed) with a method step"
            )
        if inspect.iscoroutinefunction(self._score):
            raise RewardError(f"{function} is async; make it a plain function, which may call asyncio.run")
        signature = inspect.signature(self._score)
        after_answer = list(signature.parameters)[2:]
        extras = tuple(name for name in ("row", "prompt", "messages") if name in after_answer)
        try:
            signature.bind("response", "answer", **dict.fromkeys(extras))
        except TypeError:
            raise RewardError(
                f"{function}({', '.join(signature.parameters)}) has the wrong signature; "
                f"write {function}(response, answer), and add row, prompt or messages if you need them"
            ) from None
        return extras

    def describe(self, uses_tools: bool) -> RewardSpec:
        """Read and check what the file offers. Its tools are looked at only if the run `uses_tools`."""
        instruction = getattr(self._module, "INSTRUCTION", None)
        if not isinstance(instruction, str | None):
            raise RewardError(f"INSTRUCTION is {quoted(instruction)}; make it a string")
        timeout = getattr(self._module, "TIMEOUT", DEFAULT_TIMEOUT)
        if not isinstance(timeout, int | float) or not timeout > 0:
            raise RewardError(f"TIMEOUT is {quoted(timeout)}; make it a number of seconds above 0")
        workers = getattr(self._module, "WORKERS", None)
        stop = getattr(self._module, "STOP", None) or []
        stop = [stop] if isinstance(stop, str) else stop
        is_text = isinstance(stop, list | tuple) and all(isinstance(text, str) and text for text in stop)
        sandbox = sys.modules.get("plain_rlvr.sandbox.caller")
        has_tools = getattr(self._module, "TOOLS", None) is not None or bool(getattr(self._env, "TOOLS", None))
        return RewardSpec(
            has_score=self._score is not None,
            parameters=self._parameters,
            takes_row="row" in self._parameters,
            instruction=masked(instruction),
            checks_answers=hasattr(self._module, "check_answer"),
            timeout=float(timeout),
            workers=workers if isinstance(workers, int) and workers > 0 else None,
            has_reply=self._has_reply,
            has_env=self._env is not None,
            ignores_env=self._env is None and hasattr(getattr(self._module, "Env", None), "step"),
            has_tools=has_tools,
            tools=self._tool_schemas() if has_tools and uses_tools else None,
            stop=list(stop) if is_text else None,
            code_seconds=sandbox.seconds_per_test() if sandbox else None,
        )

    def score(self, response: str, answer: Any, extras: dict[str, Any], earned: list[Reward] | None) -> Result:
        """Score a response, and add `earned`: the rewards that an `Env` gave for its turns, or None without one."""
        if not self._score and earned is None:
            raise RewardError("the file has no function score, and its Env cannot score a text alone")
        rewards = list(earned or ())
        if self._score:
            rewards.append(read_reward(self._score(response, answer, **extras), earned is not None))
        score, correct, parts = add_up(rewards)
        extracted = self._extract(response) if self._extract else None
        status = "no_answer" if self._extract and extracted is None and not correct else "ok"
        return Result(score, status, None if extracted is None else shortened(extracted), "", correct, parts)

    def _tool_schemas(self) -> list[dict[str, Any]]:
        """Make the JSON schemas of `TOOLS` from their type hints and docstrings."""
        from transformers.utils import get_json_schema  # slow, and most rewards have no tools

        tools = getattr(self._module, "TOOLS", None) or []
        names = getattr(self._env, "TOOLS", None) or []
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
