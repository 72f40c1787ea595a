"""Reward for code: the fraction of tests that the response's last Python block passes, each in a fresh sandbox.

The answer is a dict, or its JSON text, in one of these forms:

    {"inputs": [...], "outputs": [...]}                     stdin and stdout (APPS, TACO)
    {"inputs": [...], "outputs": [...], "fn_name": "f"}     function calls (APPS, TACO, PRIME)
    {"asserts": [...], "setup": "..."}                      asserts (MBPP); a bare list works too
    {"test": "...", "entry_point": "f", "setup": "..."}     a check(candidate) function (HumanEval)
    {"test": "..."}                                         a file of pytest functions (KodCode)

Expected values never enter the program's process. See docs/verifiers.md for the rules and the limits.
"""

import ast
import builtins
import collections
import functools
import json
import math
import re
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from plain_rlvr.console import user_error
from plain_rlvr.sandbox import caller as sandbox
from plain_rlvr.sandbox import leetcode
from plain_rlvr.sandbox.confinement import MAX_OUTPUT
from plain_rlvr.sandbox.supervisor import WALL_SECONDS_PER_CPU_SECOND
from plain_rlvr.verifiers.thinking import after_thinking

INSTRUCTION = "Write the solution in Python, and end your answer with the whole program in one ```python code block."

TIMEOUT = 300.0

# A program that hangs on each of 200 tests would hold up its batch. After its first time-out, its other tests get less
# time, and once its failed tests have taken a minute, the rest count as failed.
_SECONDS_AFTER_TIMEOUT = 1
_MAX_FAILED_SECONDS = 60.0

_RELATIVE_TOLERANCE = 1e-5
_ZERO_TOLERANCE = 1e-9  # Nothing but 0 is relatively close to 0.
_NUMBER = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)

_FENCE = re.compile(r"(?P<before>[^`]*)(?P<fence>`{3,})[ \t]*+(?P<language>[\w+#.-]*+)[^`]*")
_PYTHON_TAG = re.compile(r"py(thon)?[23]?", re.IGNORECASE)
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)

# Tests may use these without importing them. They never come from the program, which could redefine them to pass.
_TEST_IMPORTS = {name: f"from collections import {name}" for name in collections.__all__} | {
    "Decimal": "from decimal import Decimal",
    "Fraction": "from fractions import Fraction",
    "inf": "from math import inf",
    "isclose": "from math import isclose",
    "np": "import numpy as np",
    "numpy": "import numpy",
    "pytest": "import pytest",
}
_MODULES = sys.stdlib_module_names | {"numpy", "pytest", "solution"}
_NEEDS_REAL_PYTEST = re.compile(
    r"^(?:class Test\w*|class .*TestCase\)|async def test\w*|def setup_(?:function|module))", re.MULTILINE
)
# The program's classes stay in its process, so a test cannot catch them, inherit from them or get them from `type`.
_NEEDS_REAL_CLASS = re.compile(r"(?:^ *except |^ *class \w+(?=\()|\btype\(.*\) (?:is|==) )(\(.*\)|[\w.]+)", re.M)
_UNSUPPORTED = re.compile(
    r"""\bpytest(?:\ as\ \w+|\.(?!(?:raises|approx|fail|mark\.parametrize)\b)[\w.]+) | ^\ *(?:pytest\.)?raises\(
    # These act on the test's own process and folder, which the program does not share.
    | \bmock\.patch | \bsys\.std(?:in|out) | \bredirect_std\w+ | \btempfile\b | (?<![\w.])open\(
    """,
    re.VERBOSE | re.MULTILINE,
)


def score(response: str, answer: Any) -> float:
    """The fraction of tests passed."""
    tests = _read_tests(answer)
    return sum(_outcomes(response, tests)) / len(tests)


def all_or_nothing(response: str, answer: Any) -> float:
    """1 if every test passes, else 0. Stops at the first failure."""
    return float(all(_outcomes(response, _read_tests(answer))))


def extract(response: str) -> str | None:
    """The last closed Python block after any thinking. An untagged block counts unless it is sample output."""
    blocks = [(language, code) for language, code in _fenced_blocks(after_thinking(response)) if code.strip()]
    for language, code in reversed(blocks):
        if _PYTHON_TAG.fullmatch(language) or (not language and _looks_like_program(code)):
            return code
    return next((code for language, code in reversed(blocks) if not language), None)


def check_answer(answer: Any) -> None:
    """Raise ValueError if the tests are unreadable or there are none."""
    _read_tests(answer)


def check_setup() -> None:
    """Refuse to start where programs cannot be isolated, or where a correct one does not pass."""
    try:
        missing = sandbox.check_isolation()
    except RuntimeError as error:
        raise user_error(f"{error}") from None
    if missing:
        print(f"warning: {sandbox.OPT_OUT}=1, so generated code runs without {'; '.join(missing)}", file=sys.stderr)
    failure = sandbox.run({"kind": "script", "program": "import csv, numpy"}, b"", sandbox.seconds_per_test()).failure
    if failure is not None:
        raise user_error(f"{sys.executable} cannot import NumPy in the sandbox ({failure}); try another Python")


# The three kinds of test. Each `run` returns whether the program passed, and whether it used up its time.


@dataclass(frozen=True)
class _StdinTest:
    """Feed a text to the program and compare what it prints."""

    stdin: str
    expected: str

    def run(self, program: str, seconds: int) -> tuple[bool, bool]:
        limits = [seconds, WALL_SECONDS_PER_CPU_SECOND * seconds]
        job = {"kind": "script", "program": program, "prelude": _prelude(program), "limits": limits}
        result = sandbox.run(job, self.stdin.encode(errors="replace"), seconds)
        passed = result.failure is None and _same_output(self.expected, result.stdout.decode(errors="replace"))
        return passed, result.failure in sandbox.TIME_LIMIT_FAILURES or result.reply == b"threads left running"


@dataclass(frozen=True)
class _CallTest:
    """Call a function and compare what it returns, after a JSON round trip."""

    name: str
    arguments: list[Any]
    accepted: list[Any]

    def run(self, program: str, seconds: int) -> tuple[bool, bool]:
        job = {"kind": "call", "program": program, "name": self.name, "arguments": self.arguments}
        result = sandbox.run(job | {"prelude": _prelude(program)}, cpu_seconds=seconds)
        try:
            returned = json.loads(result.reply)
            passed = result.failure is None and any(_same_value(value, returned) for value in self.accepted)
        except (ValueError, RecursionError, OverflowError):
            passed = False
        return passed, result.failure in sandbox.TIME_LIMIT_FAILURES


@dataclass(frozen=True)
class _AssertTest:
    """Run test code in a sandbox of its own, from which it calls into the program's."""

    setup: str
    test: str
    shared_setup: str
    """The part of the set-up that the program sees too."""
    entry_point: str | None = None

    def run(self, program: str, seconds: int) -> tuple[bool, bool]:
        failure = self.failure(program, seconds)
        if failure and self.setup and not self._setup_uses_program() and not _runs_alone(self.setup):
            raise ValueError(f"the tests' setup fails whatever the program is: {self.setup!r:.80}")
        return failure is None, failure in sandbox.TIME_LIMIT_FAILURES

    def _setup_uses_program(self) -> bool:
        nodes = list(ast.walk(_parse(self.setup)))
        used = {node.id for node in nodes if isinstance(node, ast.Name)}
        used |= {name.partition(".")[0] for name in _imported(nodes)}
        _, names = _outside_names(self.setup, self.test, self.entry_point)
        return not used.isdisjoint([*names, "solution"])

    def failure(self, program: str, seconds: int) -> str | None:
        """Run the set-up and the test, and return the reason if they do not reach their end."""
        prelude = _prelude(f"{self.shared_setup}\n{program}")
        setup, stub = self.shared_setup, self.entry_point
        # In HumanEval's own format, the program is the body of the prompt's last function.
        if self.entry_point is not None and program.lstrip("\n")[0] in " \t":
            program, setup, stub = f"{setup}\n{program}", "", None
        imports, names = _outside_names(self.setup, self.test, self.entry_point)
        server = {"kind": "serve", "program": program, "prelude": prelude, "setup": setup, "stub": stub}
        checker = {
            "kind": "check",
            "setup": self.setup,
            "test": self.test,
            "imports": imports,
            "names": names,
            "entry_point": self.entry_point,
        }
        return sandbox.run_pair(server, checker, seconds)


_Test = _StdinTest | _CallTest | _AssertTest


@functools.lru_cache
def _runs_alone(setup: str) -> bool:
    """Whether a set-up runs with no test and no program."""
    return _AssertTest(setup, test="", shared_setup="").failure("", sandbox.seconds_per_test()) is None


def _prelude(program: str) -> str:
    """Choose the names that a program gets without importing them: LeetCode's if it has a class `Solution`."""
    return leetcode.PRELUDE if re.search(r"^[ \t]*class +Solution\b", program, re.MULTILINE) else ""


def _outcomes(response: str, tests: list[_Test]) -> Iterator[bool]:
    """Run the tests in order, yielding whether each passed."""
    program = extract(response)
    seconds, failed_seconds = sandbox.seconds_per_test(), 0.0
    for test in tests:
        if program is None or failed_seconds > _MAX_FAILED_SECONDS:
            yield False
            continue
        start = time.monotonic()
        passed, timed_out = test.run(program, seconds)
        if timed_out:
            seconds = _SECONDS_AFTER_TIMEOUT
        if not passed:
            failed_seconds += time.monotonic() - start
        yield passed


def _same_value(expected: Any, given: Any) -> bool:
    """Equality of JSON values, with a tolerance wherever a float is expected."""
    if expected == given:
        return True
    if isinstance(expected, list) and isinstance(given, list):
        return len(expected) == len(given) and all(map(_same_value, expected, given))
    if isinstance(expected, dict) and isinstance(given, dict):
        return expected.keys() == given.keys() and all(_same_value(expected[key], given[key]) for key in expected)
    return isinstance(expected, float) and isinstance(given, int | float) and _is_close(expected, given)


def _same_output(expected: str, given: str) -> bool:
    """Equality of printed text, with a tolerance for the expected tokens that have a decimal point or an exponent."""
    expected_tokens, given_tokens = (re.split(r"(\s+)", _trim(text)) for text in (expected, given))
    return len(expected_tokens) == len(given_tokens) and all(map(_same_token, expected_tokens, given_tokens))


def _same_token(expected: str, given: str) -> bool:
    if expected == given:
        return True
    is_float = _NUMBER.fullmatch(expected) and not expected.lstrip("+-").isdecimal()
    return bool(is_float and _NUMBER.fullmatch(given)) and _is_close(float(expected), float(given))


def _is_close(expected: float, given: float) -> bool:
    tolerance = _RELATIVE_TOLERANCE * abs(expected) if expected else _ZERO_TOLERANCE
    return math.isfinite(expected) and abs(given - expected) <= tolerance


def _trim(output: str) -> str:
    """Drop trailing spaces and trailing blank lines."""
    return "\n".join(line.rstrip() for line in output.split("\n")).rstrip("\n")


def _outside_names(setup: str, test: str, entry_point: str | None) -> tuple[str, list[str]]:
    """Decide where a test's names come from. Returns the checker's own imports, and the names left to the program.

    Built-ins and standard modules are the checker's, or a program could pass by redefining `sorted` or `math`.
    """
    setup_nodes, test_nodes = list(ast.walk(_parse(setup))), list(ast.walk(_parse(test)))
    nodes = setup_nodes + test_nodes
    variables = [node for node in nodes if isinstance(node, ast.Name)]
    bound = {node.id for node in variables if isinstance(node.ctx, ast.Store)}
    bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound |= {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    bound |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    free = {node.id for node in variables} - bound - set(vars(builtins))

    dotted = {node.value.id for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)}
    imports = {name: f"import {name}" for name in free & dotted & sys.stdlib_module_names}
    imports |= {name: _TEST_IMPORTS[name] for name in free & _TEST_IMPORTS.keys()}
    names = (free - imports.keys()) | ({entry_point} if entry_point else set())

    if not names and not any(name.startswith("solution") and name != "solution.*" for name in _imported(nodes)):
        # The function under test then has a built-in's or a module's name, as in `assert sum(10, 15) == 6`.
        called = [node.func for node in test_nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)]
        names = set([function.id for function in called if function.id not in bound][:1])
    return "\n".join(line for name, line in imports.items() if name not in names), sorted(names)


def _imported(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """The dotted names that these nodes import."""
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (package + alias.name for alias in node.names)


# Reading an answer


def _read_tests(answer: Any) -> list[_Test]:
    """Turn an answer in any of the forms into a list of at least one test."""
    if isinstance(answer, str):
        # The loader gives a list of one string as that string.
        answer = [answer] if re.match(r"assert\b", answer) else _from_json(answer, "the tests are")
    if isinstance(answer, list):
        answer = {"asserts": answer}
    if not isinstance(answer, dict):
        raise ValueError(f"the tests are {answer!r:.40}, not a JSON object")

    # Arrow tables give every row every key, with None where it does not apply.
    if answer.get("asserts") is not None:
        tests = _assert_tests(_field(answer, "asserts", list), _text(answer.get("setup") or ""))
    elif answer.get("test") is not None and answer.get("entry_point") is None:
        tests = _pytest_tests(_field(answer, "test", str), _text(answer.get("setup") or ""))
    elif answer.get("test") is not None:
        setup = _text(answer.get("setup") or "")
        tests = _check_tests(_field(answer, "test", str), _field(answer, "entry_point", str), setup)
    elif answer.get("inputs") is not None:
        inputs, outputs = _field(answer, "inputs", list), _field(answer, "outputs", list)
        if len(inputs) != len(outputs):
            raise ValueError(f"the tests have {len(inputs)} inputs but {len(outputs)} outputs")
        if answer.get("fn_name"):
            tests = _call_tests(_field(answer, "fn_name", str), inputs, outputs)
        else:
            tests = [_StdinTest(_text(stdin), _text(stdout)) for stdin, stdout in zip(inputs, outputs, strict=True)]
            if any(len(_text(stdout).rstrip()) > MAX_OUTPUT for stdout in outputs):
                raise ValueError(f"an expected output exceeds the {MAX_OUTPUT >> 20} MiB that a program may print")
    else:
        raise ValueError('the tests need "inputs" and "outputs", or "asserts", or "test"')
    if not tests:
        raise ValueError("there are no tests")
    return tests


def _call_tests(name: str, inputs: list[Any], outputs: list[Any]) -> list[_Test]:
    """Read argument lists and values, or PRIME's strings with one JSON value per line."""
    if all(isinstance(arguments, str) for arguments in inputs):
        inputs = [[_from_json(line, "an argument is") for line in text.split("\n") if line.strip()] for text in inputs]
        outputs = [_from_json(output, "an output is") if isinstance(output, str) else output for output in outputs]
    if not all(isinstance(arguments, list) for arguments in inputs):
        raise ValueError('with "fn_name", each input must be a list of arguments, or a string of JSON lines')
    # APPS wraps some problems' outputs in one-element lists, which look like real ones, so accept both.
    wrapped = all(isinstance(output, list) and len(output) == 1 for output in outputs)
    return [
        _CallTest(name, arguments, [output, output[0]] if wrapped else [output])
        for arguments, output in zip(inputs, outputs, strict=True)
    ]


def _assert_tests(asserts: list[Any], setup: str) -> list[_Test]:
    """Make one test of each string. The program sees only the set-up's imports."""
    for test in asserts:
        if not isinstance(test, str) or all(isinstance(node, _DEFINITIONS) for node in _parse_tests(test).body):
            raise ValueError(f"each assert must be a string of Python that runs a check, not {test!r:.40}")
        _refuse_unsupported(test, setup)
    imports = [ast.unparse(node) for node in _parse_tests(setup).body if isinstance(node, ast.Import | ast.ImportFrom)]
    shared_setup = "\n".join(line for line in imports if not line.startswith("from solution "))
    return [_AssertTest(setup, test.strip(), shared_setup) for test in asserts]


def _pytest_tests(source: str, setup: str) -> list[_Test]:
    """Make one test of each test function, which runs after the whole file, as under pytest."""
    module = _parse(source)
    module.body = [node for node in module.body if not ast.unparse(node).startswith("if __name__ == '__main__'")]
    source = ast.unparse(module)
    _refuse_unsupported(source, setup, _NEEDS_REAL_PYTEST)
    tests = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef) and node.name[:4] == "test"}
    for name, test in tests.items():
        given = re.findall(r"\w+", " ".join(ast.unparse(node) for node in test.decorator_list))
        required = test.args.args[: len(test.args.args) - len(test.args.defaults)]
        if fixtures := [argument.arg for argument in required if argument.arg not in given]:
            raise ValueError(f"{name} needs the fixture `{fixtures[0]}`, and the sandbox has no fixtures")
    return _assert_tests([f"{source}\n{name}()" for name, test in tests.items() if _can_fail(test)], setup)


def _check_tests(source: str, entry_point: str, setup: str) -> list[_Test]:
    """Split check(candidate) into one test per assert, each with the other statements that precede it."""
    if setup.rstrip().endswith(":"):
        setup = f"{setup.rstrip()}\n    pass\n"
    _parse_tests(setup)
    module = _parse_tests(source)
    _refuse_unsupported(source, setup)
    checks = [node for node in module.body if isinstance(node, ast.FunctionDef) and node.name == "check"]
    if not checks or not entry_point.isidentifier():
        raise ValueError('"test" must define check(candidate), and "entry_point" must name a function')
    check = checks[-1]
    module.body = [node for node in module.body if not _calls_check(node)]

    bodies: list[list[ast.stmt]] = []
    shared: list[ast.stmt] = []
    untested = False
    for statement in check.body:
        if not isinstance(statement, ast.Assert):
            shared.append(statement)
            untested = untested or _can_fail(statement)
        elif _can_fail(statement):
            bodies.append([*shared, statement])
            untested = False
    if untested:
        bodies.append(shared)

    tests: list[_Test] = []
    for body in bodies:
        check.body = body
        tests.append(_AssertTest(setup, f"{ast.unparse(module)}\ncheck({entry_point})", setup, entry_point))
    return tests


def _can_fail(statement: ast.stmt) -> bool:
    """`assert True` and a stray `print` cannot fail, so they must not count as tests."""
    return any(isinstance(node, ast.Name) and node.id != "print" for node in ast.walk(statement))


def _calls_check(statement: ast.stmt) -> bool:
    """Whether this is the call of check() with which some data sets end their test code."""
    return isinstance(statement, ast.Expr) and ast.unparse(statement).startswith("check(")


def _field(answer: dict[str, Any], key: str, kind: type) -> Any:
    """A required field of the answer."""
    if not isinstance(answer.get(key), kind):
        raise ValueError(f'"{key}" must be a {kind.__name__}, not {answer.get(key)!r:.40}')
    return answer[key]


def _text(value: Any) -> str:
    """A text, which data sets also give as a number or as a list of lines."""
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise ValueError(f'expected text or a list of lines, not {value!r:.40}; function calls need "fn_name"')
    return "\n".join(map(str, lines))


def _from_json(text: str, subject: str) -> Any:
    """Parse JSON, saying what failed to parse."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{subject} not JSON: {text!r:.40} ({error})") from None


def _parse_tests(source: str) -> ast.Module:
    """Parse test code, and refuse an import that would fail every program. One under `try` or `if` may not."""
    module = _parse(source)
    bodies = [module.body, *(node.body for node in module.body if isinstance(node, ast.FunctionDef))]
    for name in _imported(node for body in bodies for node in body):
        if name.partition(".")[0] not in _MODULES:
            raise ValueError(f"the tests import {name}, but the sandbox has only the standard library and NumPy")
    return module


def _refuse_unsupported(test: str, setup: str, *patterns: re.Pattern[str]) -> None:
    """Refuse a test that a right program would fail, such as one that reads `sys.stdout`."""
    module = _parse(test)
    for node in ast.walk(module):
        if isinstance(node, ast.Constant):
            node.value = 0  # the `open(` in a string is only data
    text = "\n".join([ast.unparse(module), *_imported(ast.walk(module))])
    for name in re.findall(r"\w+", " ".join(_NEEDS_REAL_CLASS.findall(f"{setup}\n{text}"))):
        if name in _outside_names(setup, test, None)[1] or re.search(rf"\bsolution\.{name}\b", text):
            raise ValueError(f"the tests use the program's {name} in `except`, as a base class or beside `type()`")
    for pattern in (_UNSUPPORTED, *patterns):
        if needed := pattern.search(text):
            raise ValueError(f"the tests use `{needed[0].strip()}`, which the sandbox does not support")


def _parse(source: str) -> ast.Module:
    """Parse Python without running it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source.strip())
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"the tests are not valid Python: {source!r:.40} ({error})") from None


# Reading a response


def _fenced_blocks(text: str) -> Iterator[tuple[str, str]]:
    """Yield the language and the code of each closed block, without the indentation of its fence."""
    opening = None
    lines: list[str] = []
    for line in text.replace("\r\n", "\n").split("\n"):
        if opening is None:
            opening, lines = _FENCE.fullmatch(line), []
            continue
        indentation = opening["before"] if opening["before"].isspace() else ""
        line = line.removeprefix(indentation)
        if line.rstrip().endswith(opening["fence"]):
            lines.append(line.rstrip().rstrip("`"))
            yield opening["language"], "\n".join(lines).rstrip() + "\n"
            opening = None
        else:
            lines.append(line)


def _looks_like_program(code: str) -> bool:
    """Whether an untagged block is Python that does something."""
    try:
        return any(isinstance(node, (*_DEFINITIONS, ast.Call)) for node in ast.walk(_parse(code)))
    except ValueError:
        return False
