"""The reward pool, with real worker processes and small reward files."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from plain_rlvr.data import problems
from plain_rlvr.data.files import Source
from plain_rlvr.data.rows import RewardNeeds
from plain_rlvr.settings import PromptArgs
from score import Pool, Result, check_results, score_file

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"

# The response is a Python statement that sets `result`, so each test says in place what the reward does.
OBEDIENT = """
    import os, signal, sys, time
    from score import untimed

    def score(response, answer):
        names = {**globals(), "answer": answer, "result": 1}
        exec(response, names)
        return names["result"]
"""


@pytest.fixture
def reward_file(tmp_path):
    def write(source=OBEDIENT, name="reward.py"):
        (tmp_path / name).write_text(textwrap.dedent(source))
        return str(tmp_path / name)

    return write


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """One obedient worker, for the tests that need no settings of their own."""
    path = tmp_path_factory.mktemp("obedient") / "reward.py"
    path.write_text(textwrap.dedent(OBEDIENT))
    with Pool(str(path), workers=1) as shared:
        yield shared


def run(pool, *responses, answer=""):
    return pool.score(responses, [answer] * len(responses))


def statuses(results):
    return [result.status for result in results]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_results_keep_their_order_when_workers_finish_out_of_order(reward_file):
    with Pool(reward_file(), workers=3) as pool:
        results = run(pool, *(f"time.sleep({0.3 if i == 0 else 0}); result = {i} / 10" for i in range(11)))
        assert [result.score for result in results] == [i / 10 for i in range(11)]
        assert pool.score([], []) == []


def test_workers_run_at_the_same_time_and_persist(reward_file, tmp_path):
    folder = tmp_path / "pids"
    folder.mkdir()
    meet = "open(f'{answer}/{os.getpid()}', 'w')\nwhile len(os.listdir(answer)) < 2: time.sleep(0.01)"
    with Pool(reward_file(), workers=2) as pool:
        for _ in range(2):
            assert statuses(run(pool, meet, meet, answer=str(folder))) == ["ok", "ok"]
    assert len(os.listdir(folder)) == 2


def test_a_hang_or_a_death_costs_only_its_own_response(reward_file):
    with Pool(reward_file(), workers=2, timeout=1.5) as pool:
        results = run(pool, "n = 9; n**n**n**n", "", "os._exit(3)", "", "os.kill(os.getpid(), 9)", "", "sys.exit()", "")
    assert statuses(results) == ["timeout", "ok", "error", "ok", "error", "ok", "error", "ok"]
    assert [result.score for result in results] == [0, 1] * 4
    assert "exit status 3" in results[2].error
    assert "signal 9" in results[4].error


BUSY = """
    import itertools, os
    calls = itertools.count(1)

    def score(response, answer):
        if next(calls) % 4 == 0:
            {}
        return float(response)
"""


@pytest.mark.parametrize(
    ("failure", "workers", "count"), [("raise OSError", 1, 200), ("raise OSError", 3, 200), ("os._exit(1)", 1, 8)]
)
def test_a_score_that_fails_on_every_fourth_call_scores_every_response(reward_file, failure, workers, count):
    scores = [index / count for index in range(count)]
    with Pool(reward_file(BUSY.format(failure)), workers=workers) as pool:
        assert run(pool, *map(str, scores)) == [Result(score, "ok", None) for score in scores]


@pytest.mark.parametrize(
    ("failure", "retries", "tries"),
    [("1 / 0", True, 3), ("1 / 0", False, 1), ("result = 7", True, 1), ("with untimed(0.01): time.sleep(9)", True, 1)],
)
def test_only_an_error_is_tried_twice_more(pool, tmp_path, failure, retries, tries):
    response = f"os.write(os.open(answer, os.O_CREAT | os.O_WRONLY | os.O_APPEND), b'x')\n{failure}"
    (result,) = pool.score([response], [str(tmp_path / "tries")], retries=retries)
    assert result.score == 0 and result.error and (tmp_path / "tries").read_text() == "x" * tries


def test_all_retries_share_one_pause_which_an_interrupt_ends(reward_file, monkeypatch):
    interrupted = threading.Event()
    with Pool(reward_file(), workers=1, cancelled=interrupted) as pool:
        monkeypatch.setattr("plain_rlvr.rewards.pool.RETRY_PAUSE", 0.5)
        began = time.time()
        assert statuses(run(pool, *[f"assert time.time() > {began + 0.5}"] * 40)) == ["ok"] * 40
        monkeypatch.setattr("plain_rlvr.rewards.pool.RETRY_PAUSE", 600)
        threading.Timer(0.2, interrupted.set).start()
        assert statuses(run(pool, "1 / 0")) == ["error"] and time.time() < began + 15


def test_long_extracts_are_cut_and_stay_different(reward_file):
    source = "score = lambda response, answer: 1\nextract = lambda response: 'x' * 5_000_000 + response + 'x' * 9999"
    with Pool(reward_file(source), workers=1) as pool:
        first, second, third = (result.extracted for result in run(pool, "a", "b", "a"))
    assert first == third != second and len(first) < 2100


def test_only_a_reward_that_uses_the_sandbox_has_seconds_per_test(pool, reward_file):
    with Pool(reward_file("import verify_code\nscore = verify_code.score"), workers=1) as code:
        assert (code.spec.code_seconds, pool.spec.code_seconds) == (6, None)


def test_the_clock_leaves_out_queueing_and_pauses_for_untimed_work_which_has_its_own_limit(reward_file, monkeypatch):
    with Pool(reward_file(), workers=1, timeout=1) as pool:
        monkeypatch.setattr("plain_rlvr.rewards.pool._LOAD_TIMEOUT", 0.1)
        nested = run(pool, "with untimed():\n  with untimed(): pass\n  time.sleep(1.2)", "")
        monkeypatch.undo()
        in_parts = "time.sleep(0.7)\nwith untimed(): pass\ntime.sleep(0.7)"
        results = run(pool, "with untimed(0.1): time.sleep(600)", in_parts)
    assert statuses(nested + results) == ["ok", "ok", "timeout", "timeout"]
    assert "within 0.1 s" in results[0].error


def test_our_commands_hide_no_installed_library_from_a_reward(reward_file, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    reward_file("VALUE = 0.25", name="site/evaluate.py")
    reward_file("VALUE = 0.5", name="plot.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    with Pool(reward_file(), workers=1) as pool:
        (result,) = run(pool, "import evaluate, plot, verify_math; result = evaluate.VALUE + plot.VALUE")
    assert result == Result(0.75, "ok", None)


def test_a_worker_imports_little_of_its_own(reward_file):
    path = reward_file("import sys\nscore = lambda response, answer: response in sys.modules")
    with Pool(path, workers=1) as pool:
        results = run(pool, "plain_rlvr.rewards.worker", "score", "tqdm", "plain_rlvr.data", "plain_rlvr.rewards.pool")
    assert [result.score for result in results] == [1, 0, 0, 0, 0]


@pytest.mark.parametrize("other", ["score.py", "score/__init__.py", "site/score.py"])
def test_untimed_is_ours_beside_another_module_named_score(reward_file, tmp_path, monkeypatch, other):
    (tmp_path / other).parent.mkdir(exist_ok=True)
    reward_file("untimed = None", name=other)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    with Pool(reward_file(), workers=1) as pool:
        assert run(pool, "with untimed(): pass") == [Result(1.0, "ok", None)]


def test_a_reward_file_may_itself_be_named_score(reward_file):
    with Pool(reward_file(name="score.py"), workers=1) as pool:
        assert run(pool, "with untimed(): result = 0.5") == [Result(0.5, "ok", None)]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_worker_that_dies_between_batches_costs_nothing(pool):
    pid = round(run(pool, "result = os.getpid() / 2**30")[0].score * 2**30)
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not is_running(pid))
    assert statuses(run(pool, "")) == ["ok"]


def test_scores_must_be_numbers_from_0_to_1(pool):
    bad = ["float('nan')", "float('inf')", "-1", "1.5", "None", "'1'", "1 / 0"]
    results = run(pool, *(f"result = {value}" for value in bad))
    assert {(result.score, result.status) for result in results} == {(0, "error")}
    assert "ZeroDivisionError" in results[-1].error
    assert "reward.py, line 7" in results[-1].error
    assert run(pool, "result = True", "result = False") == [Result(1.0, "ok", None), Result(0.0, "ok", None)]


def test_workers_shrug_off_prints_stdin_and_stop_signals(reward_file, capfd):
    with Pool(reward_file(), workers=1) as pool:
        results = run(
            pool,
            "print('chatter'); os.write(1, b'more')",
            "result = sys.stdin.read() == ''",
            "os.kill(os.getpid(), signal.SIGINT); os.kill(os.getpid(), signal.SIGTERM)",
            "result = not {'torch', 'pytest'} & set(sys.modules)",
        )
    assert [result.score for result in results] == [1, 1, 1, 1]
    output = capfd.readouterr()
    assert output.out == ""
    assert "chatter" in output.err


def test_a_pool_outlives_the_thread_that_made_it_and_serves_several(reward_file):
    with ThreadPoolExecutor(1) as threads:
        pool = threads.submit(Pool, reward_file(), workers=2).result()
    with pool, ThreadPoolExecutor(4) as threads:
        batches = threads.map(lambda i: run(pool, *[f"result = {i} / 4"] * 5), range(4))
        assert [{result.score for result in batch} for batch in batches] == [{0}, {0.25}, {0.5}, {0.75}]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_busy_worker_and_its_child_die_with_a_killed_parent(reward_file, tmp_path):
    note = tmp_path / "pids"
    response = (
        "import pathlib, subprocess; child = subprocess.Popen(['sleep', '60'])\n"
        "pathlib.Path(answer).write_text(f'{os.getpid()} {child.pid}'); n = 9; n**n**n"
    )
    program = f"import score; score.Pool({reward_file()!r}).score([{response!r}], [{str(note)!r}])"
    with subprocess.Popen([sys.executable, "-c", program], cwd=SCRIPTS) as parent:
        try:
            eventually(lambda: note.exists() and note.read_text())
        finally:
            parent.kill()
    eventually(lambda: not any(map(is_running, note.read_text().split())))


def test_the_optional_parts_of_a_reward_file(reward_file):
    reward_file("BONUS = 0.25", name="neighbour.py")
    path = reward_file("""
        import neighbour, verify_math

        INSTRUCTION = "Box it."
        TIMEOUT = 77
        extract = verify_math.extract

        def judge(response, answer, row):
            return verify_math.score(response, answer) * row["weight"] + neighbour.BONUS * ("please" in response)

        def check_answer(answer):
            int(answer)
    """)
    with Pool(f"{path}:judge", workers=1) as pool:
        assert (pool.spec.instruction, pool.timeout, pool.spec.takes_row) == ("Box it.", 77, True)
        assert pool.score([r"\boxed{04}", r"\boxed{5}", "4", "please"], ["4"] * 4, [{"weight": 0.5}] * 4) == [
            Result(0.5, "ok", "4"),
            Result(0.0, "ok", "5"),
            Result(0.0, "no_answer", None),
            Result(0.25, "ok", None),
        ]
        unreadable = pool.unreadable(["x" if index in (3, 170) else str(index) for index in range(200)])
        assert list(unreadable) == [3, 170]
        assert "invalid literal" in unreadable[3]


def test_a_third_parameter_with_a_default_is_not_given_the_row(reward_file):
    with Pool(reward_file("def score(response, answer, weight=0.5): return weight")) as pool:
        assert (pool.spec.instruction, pool.spec.takes_row) == (None, False)
        assert pool.unreadable([""]) == {}
        assert pool.score([""], [""], [{}])[0].score == 0.5


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("x = 1", "no function score"),
        ("def score(response): ...", "wrong signature"),
        ("def score(source, response, answer): ...", "wrong signature"),
        ("async def score(response, answer): ...", "async"),
        ("import not_installed_anywhere", "not_installed_anywhere.*line 1"),
        ("def score(:", "SyntaxError"),
        ("import os; os._exit(1)", "died"),
        ("score = lambda response, answer: 1\nTIMEOUT = 0", "TIMEOUT"),
        (
            "score = lambda response, answer: 1\ndef check_setup(): raise SystemExit('error: no sandbox')",
            ": no sandbox",
        ),
    ],
)
def test_a_broken_reward_file_is_refused_at_once(reward_file, source, cause):
    with pytest.raises(SystemExit, match=f"^error: --reward .*{cause}"):
        Pool(reward_file(source))


def test_bad_settings_are_refused():
    with pytest.raises(SystemExit, match="--reward maths.*math, dapo"):
        Pool("maths")
    with pytest.raises(SystemExit, match="--reward-timeout"):
        Pool("math", timeout=0)


def test_the_fingerprint_follows_content_and_function(reward_file, tmp_path, monkeypatch):
    def fingerprint(reward):
        with Pool(reward) as pool:
            return pool.fingerprint

    source = "score = other = lambda response, answer: 1"
    first = fingerprint(reward_file(source))
    assert fingerprint(reward_file(source, name="moved.py")) == first
    assert fingerprint(reward_file(source) + ":other") != first
    assert fingerprint(reward_file(source + " / 2")) != first
    assert fingerprint(f"{SCRIPTS}/verify_math.py:score") == "math"


def test_ranks_on_one_node_share_its_cores(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4096")
    with Pool("dapo") as pool:
        assert pool.workers == 1


def test_a_batch_of_mostly_errors_or_only_time_outs_stops_the_run():
    wrong, error, late = Result(0, "ok", None), Result(0, "error", None, "KeyError"), Result(0, "timeout", None)
    for harmless in ([], [wrong], [wrong, error], [wrong, late, late]):
        check_results(harmless)
    with pytest.raises(SystemExit, match="2 of 3.*KeyError"):
        check_results([wrong, error, error])
    with pytest.raises(SystemExit, match="--reward-timeout"):
        check_results([late, late])


def command(tmp_path, lines, script, *arguments):
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    argv = [sys.executable, SCRIPTS / script, *arguments, "rows.jsonl"]
    return subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)


@pytest.mark.parametrize("script", [("score.py", "math"), ("score.py", "dapo")])
def test_the_command_line_prints_one_score_per_row(tmp_path, script):
    rows = [("Answer: 7", 7), ("Answer: 8", "7"), ("7", "7")]
    done = command(tmp_path, [json.dumps({"response": text, "answer": answer}) for text, answer in rows], *script)
    assert done.returncode == 0, done.stderr
    assert [json.loads(line)["score"] for line in done.stdout.splitlines()] == [1, 0, 0]
    assert "no answer: 1" in done.stderr


def test_the_command_line_gives_the_reward_what_training_does(tmp_path, reward_file):
    written = {"2.50": "2.50", "1e3": "1e3", '"so #### 18"': "18", '[" 7 "]': "7", "[1, 2]": "[1, 2]", "true": "true"}
    lines = [f'{{"prompt": " Q ", "response": "R", "answer": {answer}}}' for answer in written]
    path = reward_file("""
        INSTRUCTION = "Box it."

        def score(response, answer, prompt, messages):
            print(repr([answer, prompt, messages[:-1]]))
            return 1
        WORKERS = 1
    """)
    seen = command(tmp_path, lines, "score.py", path).stderr.splitlines()[:-1]
    question = "Q\n\nBox it."
    assert seen == [repr([answer, question, [{"role": "user", "content": question}]]) for answer in written.values()]
    source = Source(str(tmp_path / "rows.jsonl"))
    loaded = problems.load([source], None, PromptArgs(), RewardNeeds(instruction="Box it.")).problems
    assert [(problem.answer, problem.question) for problem in loaded] == [(text, question) for text in written.values()]


@pytest.mark.parametrize("line", ["{", "[]", '{"response": "a"}', '{"response": "a", "answer": 1, "prompt": [1]}'])
def test_the_command_line_names_a_broken_line(tmp_path, line):
    (tmp_path / "rows.jsonl").write_text(f'{{"response": "a", "answer": "1"}}\n{line}')
    with pytest.raises(SystemExit, match=r"^error: file \S+rows.jsonl: line 2"):
        score_file("math", str(tmp_path / "rows.jsonl"))


def test_the_command_line_reads_a_table_and_merges_no_rows(tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("Run 3\nresponse;answer\n#### 7;007\n#### 7;007\n#### 8;7\n", "utf-16")
    score_file("math", str(tmp_path / "rows.csv"))
    assert [json.loads(line)["score"] for line in capsys.readouterr().out.splitlines()] == [1, 1, 0]
    with pytest.raises(SystemExit, match="is missing, or is a folder or a pipe"):
        score_file("math", str(tmp_path))


def test_the_command_line_reads_a_file_in_the_encoding_that_is_named(tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("response,answer\nAnswer: é,é\n", encoding="cp1252")
    for encoding, message in [(None, "not valid utf-8.*--encoding"), ("nope", "'nope' is unknown")]:
        with pytest.raises(SystemExit, match=message):
            score_file("dapo", str(tmp_path / "rows.csv"), encoding)
    score_file("dapo", str(tmp_path / "rows.csv"), "cp1252")
    assert json.loads(capsys.readouterr().out)["extracted"] == "é"
