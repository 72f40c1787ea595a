"""What runs inside a sandbox: one job, read from a file descriptor that the supervisor sets up.

    script  run the program as `__main__`
    call    load the program, call one function, and write the result to the channel as JSON
    serve   load the program, and answer a checker's requests on the channel
    check   run a test, whose names stand for objects in a serving program

The first three share their process with the program, so whatever they report is as untrusted as its output.
A checker never runs the program's code: values reach it as plain data, and it does every comparison that involves
one of the test's own values.
"""

import builtins
import collections
import contextlib
import datetime
import decimal
import fractions
import functools
import importlib
import json
import operator
import os
import random
import resource
import site
import sys
import threading
import time
import types
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from plain_rlvr.sandbox import small_pytest

_CHANNEL = 3
_JOB = 4
_TEST_MODULE = "tests"
# Linux limits CPU time by a count of timer ticks, its clock -8. Under load that runs up to 10% ahead of `process_time`.
_CPU_LIMIT_CLOCK = -8 if sys.platform == "linux" else time.CLOCK_PROCESS_CPUTIME_ID
_PROGRAM_HANDLE = 0  # Every other handle on the bridge is an `id`.
_COMMON_MODULES = ("array", "bisect", "cmath", "copy", "heapq", "itertools", "statistics", "string")


def preload() -> None:
    """Do once, before forking, what every program would otherwise pay for."""
    for name in _COMMON_MODULES:
        importlib.import_module(name)
    sys.modules["pytest"] = small_pytest
    site.setquit()
    sys.set_int_max_str_digits(0)
    sys.setrecursionlimit(250_000)
    # Recursion through `functools.cache` uses the C stack, whose usual 8 MiB it would overflow.
    _, ceiling = resource.getrlimit(resource.RLIMIT_STACK)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_STACK, (ceiling, ceiling))


def main() -> None:
    """Run the job. An exception ends the process with a non-zero status."""
    with open(_JOB, encoding="utf-8") as file:
        job = json.load(file)
    sys.argv[:] = ["solution.py"]
    random.seed(0)  # The same response should earn the same score.
    jobs: dict[str, Callable[..., None]] = {"script": _script, "call": _call, "serve": _serve, "check": _check}
    jobs[job.pop("kind")](**job)


def _script(program: str, prelude: str = "", limits: list[float] | None = None) -> None:
    """Run a program that reads stdin and prints. `limits` are the seconds of CPU and of wall time that it has."""
    start = time.monotonic()
    try:
        _load("__main__", prelude, program)
    except SystemExit as stop:
        if stop.code not in (None, 0):
            raise
    if limits and threading.active_count() > 1:
        threading.Thread(target=_finish_before, args=(limits[0], start + limits[1]), daemon=True).start()


def _finish_before(cpu_seconds: float, deadline: float) -> None:
    """Exit just before the time limits. Until then Python waits for the program's threads, which may do its work."""
    while time.clock_gettime(_CPU_LIMIT_CLOCK) < cpu_seconds - 0.1 and time.monotonic() < deadline - 0.5:
        time.sleep(0.01)
    sys.stdout.flush()
    os.write(_CHANNEL, b"threads left running")
    _finish()


def _call(program: str, prelude: str, name: str, arguments: list[Any]) -> None:
    """Call a method of `Solution`, or else a function, and write what it returns."""
    module = _load("solution", prelude, program)
    solution = getattr(module, "Solution", None)
    function = getattr(solution() if solution and hasattr(solution, name) else module, name)
    reply = json.dumps(_with_plain_keys(function(*arguments)), default=lambda value: value.tolist())
    with open(_CHANNEL, "w", encoding="utf-8") as channel:
        channel.write(reply)
    _finish()


def _with_plain_keys(value: Any) -> Any:
    """Replace a dict's NumPy keys, which `json.dumps` does not offer to its `default`."""
    if not isinstance(value, dict):
        return value
    return {key.item() if hasattr(key, "item") else key: _with_plain_keys(item) for key, item in value.items()}


def _serve(program: str, prelude: str, stub: str | None, setup: str = "") -> None:
    """Let a checker use the program's names. `stub` is a function of `setup` that the program must replace."""
    module = _load("solution", prelude, setup)
    vars(module).pop(stub or "", None)
    exec(compile(program, "solution.py", "exec"), vars(module))

    def lookup(names: list[str]) -> dict[str, Any]:
        # Tests may use the prelude's `List` or `TreeNode`, but its `gcd` must not stand in for the program's.
        offered = {name: value for name, value in module.__builtins__.items() if name[0].isupper()} | vars(module)
        return {name: offered[name] for name in names if name in offered}

    _Bridge(_PROGRAM_OPERATIONS | {"lookup": lookup}, hung_up=_finish, lent={_PROGRAM_HANDLE: module}).receive()


def _check(setup: str, test: str, imports: str, names: list[str], entry_point: str | None) -> None:
    """Run a test, taking `names` from the program. Exits with status 0 only if the test runs to its end."""
    bridge = _Bridge(_CHECKER_OPERATIONS, hung_up=lambda: os._exit(1), lent={})
    # `from solution import *` finds no names in this, so the program cannot replace the test's own that way.
    sys.modules["solution"] = _Remote(bridge, _PROGRAM_HANDLE)  # type: ignore[assignment]
    # NumPy would round 100000 to infinity, to compare it with an array of float16.
    warnings.filterwarnings("error", "overflow encountered in cast")
    try:
        offered = bridge.request("lookup", names)
        namespace = vars(_load(_TEST_MODULE, prelude=""))
        namespace.update({name: offered[name] for name in names if name in offered})
        exec(imports, namespace)
        exec(setup, namespace)
        if entry_point is not None:
            namespace[entry_point] = offered[entry_point]
        exec(test, namespace)
    except BaseException:
        os._exit(1)
    os._exit(0)


def _load(name: str, prelude: str, *programs: str) -> types.ModuleType:
    """Run programs in a new module. Each is compiled alone, as any may open with a `__future__` import."""
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = "solution.py"
    # The prelude's names rank below the built-in ones, so `from math import *` does not replace `pow`.
    provided: dict[str, Any] = {}
    exec(prelude, provided)
    vars(module)["__builtins__"] = provided | vars(builtins) if prelude else vars(builtins)
    for program in programs:
        exec(compile(program, "solution.py", "exec"), vars(module))
    return module


def _finish() -> NoReturn:
    """Exit without waiting for threads that the program left running."""
    os._exit(0)


# The bridge between a checker and a program


def _on_public_attribute(operation: Callable[..., Any]) -> Callable[..., Any]:
    """Limit getattr or setattr to instances of the tests' own classes, such as list nodes.

    Through the attributes of a function or a generator, a program could reach the test itself.
    """

    def limited(target: Any, name: str, *value: Any) -> Any:
        if type(target).__module__ != _TEST_MODULE or name.startswith("_"):
            raise AttributeError(name)
        return operation(target, name, *value)

    return limited


_COMPARISONS = ("eq", "lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")

# What the other side may do to this side's objects.
_CHECKER_OPERATIONS: dict[str, Callable[..., Any]] = {
    "iter": iter,
    "next": next,
    "bool": bool,
    "hash": hash,
    "isinstance": isinstance,
    **{name: getattr(operator, name) for name in _COMPARISONS},
    "getattr": _on_public_attribute(getattr),
    "setattr": _on_public_attribute(setattr),
}
_PROGRAM_OPERATIONS: dict[str, Callable[..., Any]] = _CHECKER_OPERATIONS | {
    "getattr": getattr,
    "setattr": setattr,
    "getitem": operator.getitem,
    "setitem": operator.setitem,
    "len": len,
    "str": str,
    "repr": repr,
    "issubclass": issubclass,
    "rmul": lambda target, factor: factor * target,
    **{name: getattr(operator, f"__{name}__") for name in (*_ARITHMETIC, "neg", "abs", "contains")},
}

# Type -> how to take a value apart, and how to rebuild it from the parts. Subclasses come before their bases, and
# any other subclass crosses as its base, leaving its methods behind.
_PLAIN_TYPES: dict[type, tuple[Callable[[Any], Any], Callable[[list[Any]], Any]]] = {
    list: (list, list),
    tuple: (list, tuple),
    set: (list, set),
    frozenset: (list, frozenset),
    collections.Counter: (lambda value: value.items(), lambda parts: collections.Counter(dict(parts))),
    collections.OrderedDict: (lambda value: value.items(), collections.OrderedDict),
    dict: (lambda value: value.items(), dict),
    collections.deque: (list, collections.deque),
    type({}.keys()): (list, lambda parts: dict.fromkeys(parts).keys()),
    type({}.items()): (list, lambda parts: dict(parts).items()),
    bytes: (lambda value: [value.hex()], lambda parts: bytes.fromhex(*parts)),
    bytearray: (lambda value: [value.hex()], lambda parts: bytearray.fromhex(*parts)),
    complex: (lambda value: [value.real, value.imag], lambda parts: complex(*parts)),
    range: (lambda value: [value.start, value.stop, value.step], lambda parts: range(*parts)),
    slice: (lambda value: [value.start, value.stop, value.step], lambda parts: slice(*parts)),
    fractions.Fraction: (lambda value: value.as_integer_ratio(), lambda parts: fractions.Fraction(*parts)),
    decimal.Decimal: (lambda value: [str(value)], lambda parts: decimal.Decimal(*parts)),
    datetime.datetime: (lambda value: [value.isoformat()], lambda parts: datetime.datetime.fromisoformat(*parts)),
    datetime.date: (lambda value: [value.isoformat()], lambda parts: datetime.date.fromisoformat(*parts)),
    datetime.timedelta: (
        lambda value: [value.days, value.seconds, value.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
}
_BUILDERS = {kind.__name__: build for kind, (_, build) in _PLAIN_TYPES.items()}
_NAMED_TYPES = {kind.__name__: kind for kind in (bool, int, float, str, *_PLAIN_TYPES)}
_EXCEPTIONS = {
    name: kind for name, kind in vars(builtins).items() if isinstance(kind, type) and issubclass(kind, Exception)
}


class _Bridge:
    """One end of the channel. Plain data crosses by value, as JSON, and any other object as a `_Remote`."""

    def __init__(self, operations: dict[str, Callable], hung_up: Callable[[], NoReturn], lent: dict[int, Any]) -> None:
        self._operations = operations | {"call": self._call}
        self._hung_up = hung_up
        self._reader = os.fdopen(_CHANNEL, "rb", closefd=False)
        self._writer = os.fdopen(_CHANNEL, "wb", closefd=False)
        self._lent = lent
        self._borrowed: dict[int, _Borrowed] = {}

    def request(self, operation: str, *arguments: Any) -> Any:
        """Have the other side do an operation, and return its result or raise its exception."""
        self._send(operation, arguments)
        return self.receive()

    def receive(self) -> Any:
        """Serve the other side's requests until it sends a result."""
        while True:
            try:
                kind, encoded = json.loads(self._reader.readline())
                value = self._decode(encoded)
            except Exception:
                # Not raised, because a test that expects an exception would then pass on a crash.
                self._hung_up()
            if kind == "return":
                return value
            if kind == "raise":
                name, message, *classes = value
                error = _EXCEPTIONS[name].__new__(_EXCEPTIONS[name])
                error.args, vars(error)["remote_classes"] = (message,), classes
                raise error
            try:
                result = self._operations[kind](*value)
            except Exception as error:
                name = next(base.__name__ for base in type(error).__mro__ if base in _EXCEPTIONS.values())
                self._send("raise", [name, str(error), *map(repr, type(error).__mro__)])
            else:
                self._send("return", result)

    @staticmethod
    def _call(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, list[Any]]:
        """Call a function. The arguments go back too, as it may have changed them."""
        return function(*arguments, **keywords), [*arguments, *keywords.values()]

    def _send(self, kind: str, value: Any) -> None:
        try:
            self._writer.write(json.dumps([kind, self.encode(value)]).encode() + b"\n")
            self._writer.flush()
        except OSError:
            self._hung_up()

    def encode(self, value: Any) -> Any:
        """Turn a value into a JSON scalar, or a list of a tag and parts."""
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, _Borrowed):
            return ["yours", vars(value)["_handle"]]  # any public name would hide one of the remote object's
        if _is_array(value):
            array = sys.modules["numpy"].asarray(value)
            dtype = array.dtype.descr if array.dtype.names else array.dtype.str
            return ["array", *map(self.encode, [dtype, array.shape, array.ravel().tolist()])]
        if type(value).__module__ in ("numpy", "array") and hasattr(value, "tolist"):
            return self.encode(value.tolist())
        if isinstance(value, tuple(_COPY_TYPES)) and type(value) is not tuple:
            self._lent[id(value)] = value
            return ["copy", id(value), self.encode(tuple(value)) if isinstance(value, tuple) else value]
        if isinstance(value, type) and _NAMED_TYPES.get(value.__name__) is value:
            return ["type", value.__name__]
        for kind, (take_apart, _) in _PLAIN_TYPES.items():
            if isinstance(value, kind):
                return [kind.__name__, *map(self.encode, take_apart(value))]
        self._lent[id(value)] = value
        return ["mine", id(value)]

    def _decode(self, encoded: Any) -> Any:
        """Invert the other side's `encode`. Whatever it sent, this builds only plain data and stand-ins."""
        if not isinstance(encoded, list):
            return encoded
        tag, *parts = encoded
        if tag == "yours":
            return self._lent[parts[0]]
        if tag == "mine":
            return self._borrowed.setdefault(parts[0], _Remote(self, parts[0]))
        if tag == "type":
            return _NAMED_TYPES[parts[0]]
        parts = [self._decode(part) for part in parts]
        if tag == "copy":
            handle, value = parts
            copy = _COPY_TYPES[type(value)](value)
            vars(copy).update(_bridge=self, _handle=handle)
            return self._borrowed.setdefault(handle, copy)
        if tag == "array":
            dtype, shape, items = parts
            array = importlib.import_module("numpy").fromiter(items, dtype).reshape(shape)
            # By broadcasting, a program's array of shape (0, 1) would be `allclose` to every vector.
            in_checker = _PROGRAM_HANDLE not in self._lent
            return array.ravel() if in_checker and array.size == 0 else array
        return _BUILDERS[tag](parts)


def _is_array(value: Any) -> bool:
    """Recognise a NumPy array without importing NumPy, which most tests do not need."""
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


class _Borrowed:
    """Something that stands for an object in the other process, and reads its attributes from there."""

    _bridge: _Bridge
    _handle: int

    def __getattr__(self, name: str) -> Any:
        # Libraries look for hooks such as __deepcopy__ and __array_interface__, and trust what they find.
        if name.startswith("__"):
            raise AttributeError(name)
        return self._bridge.request("getattr", self, name)


# A named tuple or an IntEnum's member arrives as a copy, which compares as its base type but keeps its attributes.
_COPY_TYPES = {base: type(base.__name__, (_Borrowed, base), {}) for base in (tuple, int, float, str)}


class _Remote(_Borrowed):
    """An object in the other process, which answers for it only when the other operand is from there too.

    So the program decides `make(1) == P(1)`, but `make(1) == 5` is false, and the program never sees the 5.
    """

    def __init__(self, bridge: _Bridge, handle: int) -> None:
        vars(self).update(_bridge=bridge, _handle=handle)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result, afterwards = self._bridge.request("call", self, arguments, keywords)
        for argument, changed in zip([*arguments, *keywords.values()], afterwards, strict=True):
            if self._bridge.encode(argument) == self._bridge.encode(changed):
                continue
            if isinstance(argument, list | bytearray | collections.deque):
                argument.clear()
                argument.extend(changed)
            elif isinstance(argument, dict | set):
                argument.clear()
                argument.update(changed)
            elif _is_array(argument) and argument.size and argument.flags.writeable:
                argument[...] = changed
        return result

    def _operate(self, operation: str, other: Any) -> Any:
        """Apply a binary operator. The only plain operand that crosses is a factor, as in `vector * 2`."""
        is_factor = operation in ("mul", "rmul", "truediv") and isinstance(other, int | float)
        if not isinstance(other, _Remote) and not is_factor:
            return NotImplemented
        result = self._bridge.request(operation, self, other)
        # Arithmetic must not give a plain value, or `root * root == 2` would hold for an object that says so.
        return result if operation in _COMPARISONS or isinstance(result, _Remote) else NotImplemented

    def __contains__(self, item: Any) -> bool:
        if isinstance(item, _Remote):
            return self._bridge.request("contains", self, item)
        return any(item == member for member in self)  # type: ignore[attr-defined]

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, _Borrowed) and self._bridge.request("isinstance", value, self)

    def __subclasscheck__(self, value: Any) -> bool:
        return isinstance(value, _Remote) and self._bridge.request("issubclass", value, self)

    def _forward(self, operation: str, *arguments: Any) -> Any:
        return self._bridge.request(operation, self, *arguments)


# Python looks for special methods on the class, so `__getattr__` cannot supply these.
for _name in (*_COMPARISONS, *_ARITHMETIC, "rmul"):
    setattr(_Remote, f"__{_name}__", functools.partialmethod(_Remote._operate, _name))  # noqa: SLF001
for _name in ("setattr", "getitem", "setitem", "iter", "next", "bool", "len", "str", "repr", "hash", "neg", "abs"):
    setattr(_Remote, f"__{_name}__", functools.partialmethod(_Remote._forward, _name))  # noqa: SLF001
