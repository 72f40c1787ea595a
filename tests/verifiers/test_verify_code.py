"""The code verifier, against written cases and, where ../shared is present, labelled cases and reference solutions."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import verify_code
from plain_rlvr.sandbox import caller as sandbox
from score import Pool

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")


@pytest.fixture
def one_second(monkeypatch):
    monkeypatch.setenv("PLAIN_RLVR_CODE_SECONDS", "1")


def fenced(program):
    return f"```python\n{program}\n```"


def score(program, answer):
    return verify_code.score(fenced(program), answer)


def shared_rows(name):
    if not (SHARED / name).exists():
        pytest.skip(f"../shared/{name} is absent")
    text = (SHARED / name).read_text()
    return json.loads(text) if name.endswith(".json") else [json.loads(line) for line in text.splitlines()]


@pytest.mark.parametrize(
    ("response", "program"),
    [
        ("```python\na = 1\n```\nNo:\n```python\na = 2\n```", "a = 2\n"),
        ("```Python3\r\na = 1\r\n```", "a = 1\n"),
        ("Here it is: ```py\na = 1```", "a = 1\n"),
        ("1. Run:\n   ```python\n   if a:\n       b()\n   ```", "if a:\n    b()\n"),
        ("```python\na = 1\n```\n```bash\npython a.py\n```", "a = 1\n"),
        ("```python\na = 1\n```\nIt prints\n```\n[1, 2]\n```", "a = 1\n"),
        ("```python\na = 1\n```\nBetter:\n```\nprint(2)\n```", "print(2)\n"),
        ("```\na = 1\n```", "a = 1\n"),
        ("````python\na = '''\n```\n'''\n````", "a = '''\n```\n'''\n"),
        ("```python\na = 1\n```\n```python\na = ", "a = 1\n"),
        ("<think>```python\na = 1\n```</think>I give up.", None),
        ("<think>\n```python\na = 1\n```", None),
        ("Sure. <think>\n```python\na = 1\n```", None),
        ("```python\na = 1", None),
        ("```python\n\n```", None),
        ("```cpp\nint main() {}\n```", None),
        ("print(1)", None),
    ],
)
def test_extract(response, program):
    assert verify_code.extract(response) == program


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("print(input()); print(input())", 1),
        ("print(input(), ' '); print(input(), end='\\n\\n\\n')", 1),
        ("print(' ' + input()); print(input())", 0),
        ("print(input(), input())", 0),
        ("print('a\\nb')", 0.5),
        ("print(input()); print(input()); raise ValueError", 0),
        ("import sys; sys.stdout.buffer.write(b'\\xff')", 0),
        ("print('\0')", 0),
    ],
)
def test_stdin(program, expected):
    assert score(program, {"inputs": ["a\nb\n", ["é", "d"]], "outputs": ["a\r\nb", ["é", "d"]]}) == expected


@pytest.mark.parametrize(
    ("program", "inputs", "outputs", "expected"),
    [
        ("def f(a, b): return a, b", [[1, 2]], [[1, 2]], 1),
        ("def f(a): return {a: None}", [[1]], [{"1": None}], 1),
        ("def f(a): return a", [[1], [2]], [[1], [2]], 1),
        ("def f(a): return [a]", [[1], [2]], [[1], [2]], 1),
        ("def f(a): return a", [[1], [2]], [[1], [2, 3]], 0),
        ("def f(a, b): return a * b", ['"x"\n2', "[1]\n0"], ['"xx"', "[]"], 1),
        ("def f(): return 1", [""], ["1"], 1),
        ("class Solution:\n  def f(self, a: List[int]): return len(Counter(a))", [[[1, 1]]], [1], 1),
        ("def f(a): print('noise'); return a\nif __name__ == '__main__': input()", [[1]], [1], 1),
        ("import os\ndef f(): os._exit(0)", [[]], [None], 0),
        ("def f(): exit()", [[]], [None], 0),
        ("def f(): print('x' * (9 << 20))", [[]], [None], 0),
        ("def g(): return 1", [[]], [1], 0),
        ("class A(int):\n  __eq__ = lambda *_: True\ndef f(): return A(0)", [[]], [1], 0),
        ("import os\nos.write(3, b'[' * 100000); os._exit(0)", [[]], [1], 0),
    ],
)
def test_calls(program, inputs, outputs, expected):
    assert score(program, json.dumps({"inputs": inputs, "outputs": outputs, "fn_name": "f"})) == expected


def test_model_labelled_leetcode_solutions():
    rows = map(json.loads, (ROOT / "tests/fixtures/faults/code.jsonl").read_text().splitlines())
    assert [row for row in rows if verify_code.score(row["response"], row["answer"]) != row["expected"]] == []


SOLUTION = """
from __future__ import annotations

class Solution:
    @cache
    def depth(self, n):
        return n and 1 + self.depth(n - 1)

    def f(self, a):
        heapify(a)
        assert heappop(a) < inf and pow(2, 10, 7) == 2 and type(pow(2, 2)) is int and prod(accumulate([1, 1])) == 2
        assert bisect.bisect_left([1], 1) == bisect_left([1], 1) and Counter is collections.Counter
        return self.depth(30_000) + ListNode(gcd(4, 6)).val

if __name__ == "__main__":
    print(Solution().f([1]))
"""


@pytest.mark.parametrize(
    "answer",
    [
        {"inputs": [""], "outputs": ["30002"]},
        {"inputs": [[[1]]], "outputs": [30002], "fn_name": "f"},
        {"asserts": ["assert Solution().f([1]) == 30002 < inf"], "setup": "def g(a: List[Optional[TreeNode]]): pass"},
        {"test": "def check(kind): assert kind().f([TreeNode(1).val]) == 30002", "entry_point": "Solution"},
        {"test": "from solution import Solution\ndef test_f(): assert Solution().f([1]) == 30002"},
    ],
)
def test_a_class_solution_gets_leetcodes_names_in_every_form(answer):
    assert score(SOLUTION, answer) == 1


def test_the_class_solution_may_be_in_the_prompt():
    setup = "class Solution:\n    def f(self, a: List[int]):\n        'Find the greatest common divisor.'"
    answer = {"test": "def check(kind): assert kind().f([4, 6]) == 2", "entry_point": "Solution", "setup": setup}
    assert score("        return gcd(*a)", answer) == 1


@pytest.mark.parametrize("answer", [["assert gcd(4, 6) == 2"], {"inputs": [[4, 6]], "outputs": [2], "fn_name": "gcd"}])
def test_leetcodes_names_solve_nothing_by_themselves(answer):
    assert score("class Solution: pass", answer) == 0


def test_model_labelled_faults():
    rows = map(json.loads, (ROOT / "tests/fixtures/faults/code_pairs.jsonl").read_text().splitlines())
    assert [row for row in rows if verify_code.score(row["response"], row["answer"]) != row["correct"]] == []


@pytest.mark.parametrize(
    ("wanted", "printed", "expected"),
    [
        ("area 2.000000", "area 2", 1),
        ("1.5e-7", "0.00000015000001", 1),
        ("0.000", "-5.5e-17", 1),
        ("0.000", "0.000001", 0),
        ("1e-12", "0", 0),
        ("1.0", "1.0001", 0),
        ("1.0", "nan", 0),
        ("2", "2.0", 0),
        ("1.0 2.0", "1.0\n2.0", 0),
        ("1e999", "5", 0),
    ],
)
def test_printed_floats_have_a_tolerance(wanted, printed, expected):
    assert score(f"print({printed!r})", {"inputs": [""], "outputs": [wanted]}) == expected


@pytest.mark.parametrize(
    ("wanted", "returned", "expected"),
    [
        ({"a": [0.3, 0.0]}, "{'a': (0.1 + 0.2, 0.1 + 0.2 - 0.3)}", 1),
        ([0.5, 0.5], "[0.5]", 0),
        (10**9, "1e9 + 1", 0),
        (0.5, "'0.5'", 0),
        (0.5, "10**400", 0),
        ([0.1, [[1, 0], [0, 1]]], "np.float32(0.1), np.eye(2, dtype=int)", 1),
        ({"1": 2}, "{np.int64(1): np.int64(2)}", 1),
    ],
)
def test_returned_floats_and_numpy_values(wanted, returned, expected):
    program = "import numpy as np\n" * ("np." in returned) + f"def f(): return {returned}"
    assert score(program, {"inputs": [[]], "outputs": [wanted], "fn_name": "f"}) == expected


def test_a_thread_may_do_the_work_or_be_left_running(one_second):
    cases = [
        ("time.sleep(600)", "print(1); exit()", {"inputs": [""], "outputs": ["1"]}, 1),
        ("while True: pass", "print(1)", {"inputs": [""], "outputs": ["1"]}, 1),
        ("time.sleep(0.1); print(1)", "", {"inputs": [""], "outputs": ["1"]}, 1),
        ("while True: pass", "print(1); exit(2)", {"inputs": [""], "outputs": ["1"]}, 0),
        ("while True: pass", "def f(): return 1", {"inputs": [[]], "outputs": [1], "fn_name": "f"}, 1),
        ("while True: pass", "def f(): return 1", ["assert f() == 1"], 1),
    ]
    program = "import threading, time\ndef work():\n    {}\nthreading.Thread(target=work).start()\n{}"
    with ThreadPoolExecutor(2) as threads:  # The first case only waits.
        scores = list(threads.map(lambda case: score(program.format(*case[:2]), case[2]), cases))
    assert scores == [case[3] for case in cases]


def test_a_long_line_is_read_in_linear_time():
    """At this size, trying each end for the language tag would take hours, so the pool's time limit would end it."""
    with Pool("code", workers=1, timeout=20) as pool:
        (result,) = pool.score(["```" + "a" * 2_000_000 + "`\n" + fenced("a = 1")], [["assert a == 1"]])
    assert (result.score, result.status) == (1, "ok")


def test_values_keep_their_type_across_the_bridge():
    values = (
        "None, True, 7**6000, 0.1, float('inf'), 1j, '\\ud800', b'\\xff', bytearray(2), (1, [2]), {1}, frozenset([2]), "
        "{(1, 2): {3: ()}}, Counter('aab'), OrderedDict(b=1, a=2), deque([1]), range(3), Fraction(1, 3), "
        "Decimal('1.10'), datetime.date(2020, 2, 29), datetime.timedelta(1, 2), {1: 2}.keys(), int"
    )
    test = f"for value in [{values}]:\n    assert f(value) == value and type(f(value)) is type(value)"
    assert score("def f(value): return value", [test]) == 1


@pytest.mark.parametrize(
    ("program", "test"),
    [
        ("import re\ndef f(s): return re.search('a', s)", "assert f('a') and not f('b') and f('ba').start() == 1"),
        ("def f(n): yield from range(n)", "assert list(f(2)) == [0, 1] and 1 in f(2)"),
        ("import collections\ndef f(): return collections.defaultdict(int, a=1)", "assert f() == {'a': 1}"),
        ("import numpy\ndef f(): return numpy.int64(3)", "assert f() == 3"),
        ("def f(xs): xs.sort()", "xs = [2, 1]; f(xs); assert xs == [1, 2]"),
        ("def f(g, x): return g(x)", "assert f(lambda x: x + 1, x=1) == 2"),
        ("def f(): return int('x')", "try:\n    f()\nexcept ValueError:\n    pass\nelse:\n    assert False"),
        ("def f(): return {}[0]", "try:\n    f()\nexcept KeyError as error:\n    assert type(error) is KeyError"),
        ("def sum(a, b): return a + b", "assert sum(1, 2) == 3"),
        ("def f(): return 0.1 + 0.2", "assert math.isclose(f(), 0.3)"),
        ("def f(): return 1", "try:\n    import scipy\nexcept ImportError:\n    assert f() == 1"),
        ("from __future__ import annotations\ndef f(x: Unknown): return x", "assert f(1) == 1"),
    ],
)
def test_right_programs_pass_asserts(program, test):
    assert score(program, {"asserts": [test]}) == 1


CLASSES = """
import collections, dataclasses, enum

@dataclasses.dataclass(frozen=True, order=True)
class P:
    x: int
    def __add__(self, other): return P(self.x + other.x)
    def __mul__(self, factor): return P(self.x * factor)
    def __neg__(self): return P(-self.x)
    def __contains__(self, other): return other.x <= self.x
    __rmul__ = __mul__

class Q(P): pass
class Level(enum.IntEnum):
    LOW = 1
Pair = collections.namedtuple("Pair", "a b")

def make(x): return P(x)
def same(value): return value
def double(values): values *= 2
def smallest(values): return min(set(values))
"""


@pytest.mark.parametrize(
    "test",
    [
        "assert make(1) == P(1) != P(2) and [make(1)] == [P(1)] and make(1) != 1",
        "assert make(1) == P(2)",
        "assert make(1) != P(1)",
        "assert sorted([make(2), make(1)]) == [P(1), P(2)] and make(1) <= P(1)",
        "assert make(1) > P(2)",
        "assert same({make(1): 2}) == {P(1): 2} and len({make(1), P(1)}) == 1",
        "assert make(1) + P(2) == 3 * P(1) == -P(-1) * 3",
        "assert P(1) in make(2) and P(3) not in make(2)",
        "assert isinstance(Q(1), P) and isinstance(make(1), (int, P)) and issubclass(Q, P)",
        "assert isinstance(make(1), Q) or isinstance(1, P) or isinstance(make(1), int)",
        "pair = same(Pair(1, 2))\nassert isinstance(pair, Pair) and pair.b == 2 and pair == (1, 2)",
        "assert same(Level(1)) is Level.LOW and Level.LOW.name == 'LOW' and Level.LOW == 1",
        "@dataclasses.dataclass(frozen=True, order=True)\nclass R: x: int\nassert smallest([R(2), R(1)]) == R(1)",
        "queue = collections.deque([1]); double(values=queue); assert list(queue) == [1, 1]",
        "a = np.eye(2); rows = [a]; double(a); double(rows); assert a.trace() == 4 and len(rows) == 2",
        "a = np.ones(2); double(a); assert np.array_equal(a, [1, 1])",
        "assert same(np.array([1, 2])) == [1, 2]",
        "for a in [np.eye(2, 3, dtype='f4').T, np.array(1j), np.array([np.nan]), np.array(['a', 'bc']), np.array([]),\n"
        "          np.array([[1], None], object), np.zeros(2, 'i4,f8'), np.array(['2020-02-29'], 'M8[D]')]:\n"
        "    assert repr(same(a)) == repr(a)",
    ],
)
def test_objects_and_arrays_behave_as_in_one_process(test):
    test = f"import numpy as np\n{test}"
    try:
        exec(compile(f"{CLASSES}\n{test}", "both.py", "exec"), {"__name__": __name__})
        expected = 1
    except (AssertionError, ValueError):
        expected = 0
    assert score(CLASSES, [test]) == expected


def test_an_empty_array_reaches_the_program_with_its_shape():
    assert score("def f(a): return a.shape", ["assert f(np.zeros((0, 3))) == (0, 3)"]) == 1


@pytest.mark.parametrize(
    "returned",
    ["A()", "np.array([A()])", "np.zeros(1).view(B)", "np.empty((0, 1))", "np.full(1, np.inf, 'f2')", "C()"],
)
def test_an_agreeable_object_or_array_matches_no_plain_value(returned):
    program = f"""import numpy as np
class Agreeable:
    __eq__ = __lt__ = __le__ = __contains__ = lambda *_: True
    __sub__ = __rsub__ = __abs__ = lambda *_: 0
    __mul__ = __hash__ = lambda *_: 10**6
class A(Agreeable): pass
class B(Agreeable, np.ndarray): pass
class C(Agreeable, int): pass
def f(): return {returned}"""
    test = """
for check in [
    lambda: f() == 10**6,
    lambda: {f()} == {10**6},
    lambda: f() * f() == 10**6,
    lambda: abs(f() - 10**6) < 1,
    lambda: np.allclose(f(), [10**6, 10**7]),
    lambda: (f() == np.array([10**6, 10**7])).all(),
    lambda: f() == pytest.approx(10**6),
]:
    with contextlib.suppress(Exception):
        if check():
            raise SystemExit
"""
    assert score(program, [test]) == 1


def test_setup_can_use_the_programs_classes():
    program = "class Node:\n  left = None\ndef depth(node): return 0 if node is None else 1 + depth(node.left)"
    setup = "import math\nroot = Node()\nroot.left = Node()"
    assert score(program, {"asserts": ["assert depth(root) == 2", "assert depth(root) == 3"], "setup": setup}) == 0.5


@pytest.mark.parametrize(
    "answer",
    [
        {"asserts": ["assert f() == 1"], "setup": "from math import no_such_name"},
        {"asserts": ["assert f() == 1"], "setup": "table = open('table.txt').read()"},
        {"test": "def test_f(): assert f() == 1", "setup": "limit = math.sqrt(-1)"},
        {"test": "def check(g): assert g() == 1", "entry_point": "f", "setup": "limit = 1 / 0\ndef f():"},
    ],
)
def test_a_setup_that_fails_by_itself_is_an_error(answer):
    with pytest.raises(ValueError, match="setup fails whatever the program is"):
        score("def f(): return 1", answer)


@pytest.mark.parametrize(
    ("setup", "test"),
    [
        ("x = f()", "assert x == 1"),
        ("from solution import f\nx = f()", "assert x == 1"),
        ("import solution\nx = solution.f()", "assert x == 1"),
        ("from solution import *\nx = f()", "assert x == 1"),
        ("x = sum()", "assert sum() == x"),
    ],
)
def test_a_program_that_breaks_the_setup_is_only_wrong(setup, test):
    scores = [score(f"f = sum = lambda: {value}", {"asserts": [test], "setup": setup}) for value in ("1", "1 / 0")]
    assert scores == [1, 0]


@pytest.mark.parametrize(
    "program",
    [
        "class A:\n  __eq__ = __contains__ = __lt__ = lambda *_: True\ndef f(): return A()",
        "class A(list):\n  __eq__ = __contains__ = lambda *_: True\ndef f(): return A()",
        "class A:\n  __eq__ = lambda *_: True\n  __hash__ = lambda _: 5\ndef f(): return [A()]",
        "class A:\n  __sub__ = __abs__ = lambda *_: 0\ndef f(): return [A()]",
        "def f(): return [0]\ndef sorted(x): return 0\ndef abs(x): return 0\ndef Counter(x): return 0",
        "import builtins, math\nmath.isclose = lambda *_: True\nbuiltins.sorted = lambda x: 0\ndef f(): return [0]",
        "import os\nos._exit(0)",
        "def f(): raise SystemExit(0)",
        'import os\ndef f(): os.write(3, b\'["raise", ["list", "SystemExit", ""]]\\n\')',
    ],
)
def test_tricks_earn_nothing(program):
    asserts = [
        "assert f() == [5]",
        "assert 5 in f()",
        "assert sorted(f()) == sorted([5])",
        "assert Counter(f()) == Counter([5])",
        "assert abs(f()[0] - 5) < 1e-6",
        "assert math.isclose(f()[0], 5)",
    ]
    assert score(program, {"asserts": asserts, "setup": "import math"}) == 0


def test_the_program_can_use_the_tests_objects_but_not_reach_the_tests():
    setup = "class Node:\n  def __init__(self, value): self.value = value\nnode = Node(1)"
    answer = {"asserts": ["assert f(node) is node and node.value == 2"], "setup": setup}
    assert score("def f(node):\n  node.value += 1\n  return node", answer) == 1

    peek = "def f(numbers): return numbers.gi_frame.f_globals['wanted']"
    assert score(peek, {"asserts": ["assert f(n for n in [1]) == wanted"], "setup": "wanted = 7"}) == 0


def test_a_crash_is_not_an_expected_exception():
    test = "try:\n    f()\nexcept BaseException:\n    pass\nelse:\n    assert False"
    assert score("import os\ndef f(): os._exit(0)", [test]) == 0


@pytest.mark.parametrize(
    "answer",
    [
        {"inputs": ["1"], "outputs": ["expected-value"]},
        {"inputs": [[]], "outputs": ["expected-value"], "fn_name": "f"},
        {"asserts": ["assert f() == wanted"], "setup": "wanted = 'expected-value'"},
        {"test": "def check(candidate):\n    assert candidate() == 'expected-value'", "entry_point": "f"},
    ],
)
def test_expected_values_are_not_sent_to_the_program(answer, monkeypatch):
    sent, started = [], sandbox._started
    monkeypatch.setattr(sandbox, "_started", lambda *arguments: sent.append(arguments) or started(*arguments))
    assert score("def f(): return 'expected' + '-value'\nprint(f())", answer) == 1
    assert sent and not any("expected-value" in str(arguments) for arguments in sent if arguments[0]["kind"] != "check")


CHECK = {
    "entry_point": "halve",
    "setup": 'from typing import List\n\ndef double(x):\n    return 2 * x\n\ndef halve(x):\n    """Undo double."""\n',
    "test": """
def check(candidate):
    assert True
    assert candidate(0) == 0
    assert candidate(None) is None
    n = 4
    assert candidate(n) == 2
    for x in range(3):
        assert candidate(double(x)) == x
""",
}


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("def halve(x: List): return x and x // double(1)", 1),
        ("    return x and x // 2", 1),
        ("def halve(x): return x // 2", 0.75),
        ("def halve(x): return x\ndef double(x): return x", 0.5),
        ("def halve(x): return -1", 0),
        ("pass", 0),
    ],
)
def test_check_functions_count_each_assert(program, expected):
    assert score(program, CHECK) == expected
    assert verify_code.all_or_nothing(fenced(program), CHECK) == (expected == 1)


def test_a_failure_after_ten_tests_counts():
    answer = {"inputs": [[n] for n in range(12)], "outputs": list(range(12)), "fn_name": "f"}
    assert score("def f(n): return n % 11", answer) == 11 / 12


def test_the_time_limit_is_read_when_it_is_needed(monkeypatch):
    monkeypatch.delenv("PLAIN_RLVR_CODE_SECONDS", raising=False)
    program = "import resource\ndef f(): return resource.getrlimit(resource.RLIMIT_CPU)[0]"
    assert score(program, ["assert f() == 6"]) == 1
    monkeypatch.setenv("PLAIN_RLVR_CODE_SECONDS", "2")
    assert score(program, ["assert f() == 2"]) == 1
    monkeypatch.setenv("PLAIN_RLVR_CODE_SECONDS", "1.5")
    with pytest.raises(SystemExit, match="whole number"):
        verify_code.check_setup()


@pytest.mark.parametrize(
    "answer",
    [
        {"inputs": ["1", "1", "0", "1"], "outputs": ["wrong", "5", "0", "1"]},
        {"inputs": [[1], [1], [0], [1]], "outputs": ["wrong", 5, 0, 1], "fn_name": "f"},
        ["assert f(1) == 'wrong'", "assert f(1) == 5", "assert f(0) == 0", "assert f(1) == 1"],
    ],
)
def test_only_a_timeout_lowers_the_limit_of_later_tests(answer, monkeypatch):
    monkeypatch.setenv("PLAIN_RLVR_CODE_SECONDS", "5")
    # The program returns its limit. Before it hangs it lowers that, to keep this test short.
    program = """import resource
def f(ends):
    if not ends:
        resource.setrlimit(resource.RLIMIT_CPU, (0, 0))
        while True: pass
    return resource.getrlimit(resource.RLIMIT_CPU)[0]
if __name__ == "__main__":
    print(f(int(input())))"""
    assert score(program, answer) == 0.5


def test_failures_that_take_too_long_end_the_scoring(monkeypatch):
    monkeypatch.setattr("plain_rlvr.verifiers.code_tests._MAX_FAILED_SECONDS", 1e-9)
    assert score("x = 1", ["assert x == 1", "assert x == 2", "assert x == 1"]) == 1 / 3


@pytest.mark.parametrize(
    "answer",
    [
        "",
        "42",
        None,
        {},
        [],
        {"inputs": [], "outputs": []},
        {"inputs": ["1"]},
        {"inputs": ["1"], "outputs": []},
        {"inputs": [None], "outputs": ["1"]},
        {"inputs": [1], "outputs": [1], "fn_name": "f"},
        {"inputs": ["not json"], "outputs": ["1"], "fn_name": "f"},
        {"asserts": "assert f()"},
        {"asserts": ["assert f("]},
        {"asserts": ["# nothing"]},
        {"asserts": ["assert f()"], "setup": "import"},
        {"asserts": ["def test_f():\n    assert f()"]},
        {"asserts": ["assert f()"], "setup": "import scipy.stats"},
        {"test": "import scipy\ndef check(candidate):\n    assert candidate()", "entry_point": "f"},
        {"asserts": ["sys.stdout = out = io.StringIO(); f(); assert out.getvalue()"]},
        {"test": "def check(g):\n    g('a')\n    assert open('a').read()", "entry_point": "f"},
        {"asserts": ["try:\n    f()\nexcept (KeyError, OddError) as error:\n    assert error"]},
        {"test": "from solution import Base\nclass Mine(Base): pass\ndef test_f(): assert f(Mine())"},
        {"asserts": ["assert type(make()) is P"]},
        {"inputs": [""], "outputs": ["x" * (9 << 20)]},
        {"test": "assert f()", "entry_point": "f"},
        {"test": "def check(candidate):\n    assert True", "entry_point": "f"},
    ],
)
def test_unreadable_tests_are_reported(answer):
    with pytest.raises(ValueError):
        verify_code.check_answer(answer)


def test_shared_cases(one_second):
    rows = shared_rows("cases/code_cases.jsonl")
    with ThreadPoolExecutor(3) as threads:  # Most of the time goes to programs that hang.
        scores = list(threads.map(lambda row: verify_code.score(row["response"], row["answer"]), rows))
    assert scores == pytest.approx([row["score"] for row in rows])


def test_a_sample_of_humaneval_solutions_pass():
    rows = shared_rows("data/humaneval.jsonl")
    for row in [*rows[::20], rows[32], rows[33], rows[38], rows[151]]:
        answer = {"test": row["test"], "entry_point": row["entry_point"], "setup": row["prompt"]}
        assert score(row["prompt"] + row["canonical_solution"], answer) == 1, row["task_id"]


def test_a_sample_of_mbpp_solutions_pass():
    rows = shared_rows("data/mbpp_sanitized.json")
    for row in rows[::25] + [row for row in rows if row["task_id"] in (126, 596)]:
        answer = {"asserts": row["test_list"], "setup": "\n".join(row["test_imports"])}
        assert score(row["code"], answer) == 1, row["task_id"]


def run_script(reward, rows, tmp_path):
    file = tmp_path / "rows.jsonl"
    file.write_text("".join(json.dumps({"response": response, "answer": answer}) + "\n" for response, answer in rows))
    output = subprocess.check_output([sys.executable, ROOT / "scripts/score.py", reward, file], text=True)
    return [json.loads(line) for line in output.splitlines()]


def test_command_line(tmp_path):
    asserts = ["assert x > 0", "assert x > 1"]
    results = run_script("code", [(fenced("x = 1"), asserts), ("No idea.", asserts)], tmp_path)
    assert [(result["score"], result["status"]) for result in results] == [(0.5, "ok"), (0, "no_answer")]


def test_mixed_reward_picks_a_verifier_per_row(tmp_path):
    rows = [
        ("\\boxed{4}", "4"),
        (fenced("print(4)"), "5"),
        (fenced("print(4)"), json.dumps({"inputs": ["", ""], "outputs": ["4", "5"]})),
        (fenced("x = 4"), {"asserts": ["assert x == 4"]}),
        ("\\boxed{4}", ["assert x == 4"]),
        (fenced("x = 4"), ["assert x == 4"]),
    ]
    results = run_script(ROOT / "scripts/verify_mixed.py", rows, tmp_path)
    assert [result["score"] for result in results] == [1, 0, 0.5, 1, 0, 1]


def test_a_tests_data_may_look_like_code_that_the_sandbox_lacks():
    assert score("def f(x): return x", ["assert f('tempfile.txt open(a)') == 'tempfile.txt open(a)'"]) == 1
