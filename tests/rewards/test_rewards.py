"""Rewards as users write them: dicts, more parameters, failures, child processes, and the examples."""

import contextlib
import http.server
import json
import runpy
import subprocess
import sys
import threading
import time

import pytest
import torch
import urllib3

import tiny
from score import Pool, Result, score_file

EXAMPLES = tiny.ROOT / "scripts/examples"
pytestmark = pytest.mark.usefixtures("in_files")


def reward(tmp_path, body, parameters=""):
    (tmp_path / "own.py").write_text(f"import numpy as np\ndef score(response, answer{parameters}):\n    {body}\n")
    return str(tmp_path / "own.py")


@pytest.mark.parametrize("script", ["dapo", "vapo"])
def test_a_bonus_changes_neither_accuracy_nor_the_filter_nor_the_positive_examples(tmp_path, script):
    right = "answer != '2' and response.startswith(tuple('02468'))"
    body = (
        f"return {{'score': ({right}) + 3 + len(response) / 100, 'correct': np.bool_({right}), 'size': len(response)}}"
    )
    flags = f"--reward {reward(tmp_path, body)} --steps 1 --eval-every 1 --prompts-per-step 6"
    with tiny.recording() as record:
        row = tiny.train(script, tmp_path / "run", flags)[-1]
    (batch,) = record["batches"]
    assert batch.scores.min() >= 3 and batch.correct.tolist() == (batch.scores >= 4).float().tolist()
    assert 0 < row["train/accuracy"] < 1 and 1 < row["reward/size"] < 10
    assert 0 < row["eval/test/avg@2"] < 1 and row["eval/test/score"] > 3
    if script == "dapo":
        assert "2" not in {response.problem.answer for response in batch.responses}
    else:
        with tiny.recording() as without:
            tiny.train(script, tmp_path / "other", f"{flags} --positive-coef 0")
        assert not torch.allclose(record["policy"][0], without["policy"][0], atol=1e-4)


def test_what_a_reward_may_return(tmp_path):
    good = {
        "np.float32(0.5)": Result(0.5, "ok", None),
        "np.int64(1)": Result(1.0, "ok", None),
        "{'score': 0.5, 'note': 'text'}": Result(0.5, "ok", None),
        "{'score': -7, 'correct': True, 'size': np.int8(3)}": Result(-7.0, "ok", None, "", 1.0, {"size": 3.0}),
    }
    bad = ["{}", "{'score': 2}", "{'score': np.inf, 'correct': 1}", "{'score': 1, 'correct': 2}", "np.ones(2)"]
    bad += ["{'score': 1, 'correct': None}", "{'correct': 1}"]
    with Pool(reward(tmp_path, "return eval(response)"), workers=1) as pool:
        assert pool.score(list(good), [""] * len(good)) == list(good.values())
        assert {result.status for result in pool.score(bad, [""] * len(bad))} == {"error"}


def test_prompt_and_messages_in_training_and_on_the_command_line(tmp_path, capsys):
    dialogue = "[{'role': 'user', 'content': prompt}, {'role': 'assistant', 'content': response}]"
    path = reward(tmp_path, f"return prompt == row['question'] and messages == {dialogue}", ", messages, row, prompt")
    assert tiny.train("grpo", tmp_path / "run", f"--reward {path} --steps 1")[0]["train/accuracy"] == 1
    row = {"prompt": "Q", "question": "Q", "response": "R", "answer": "1"}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    score_file(path, tmp_path / "rows.jsonl")
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["score"] == 1


def test_errors_are_counted_and_shown_but_not_in_every_step(tmp_path, capsys):
    tiny.train(
        "grpo", tmp_path / "run", f"--reward {reward(tmp_path, 'return {}[7] if len(response) == 1 else 1')} --steps 6"
    )
    warnings = [line for line in capsys.readouterr().err.splitlines() if "raised an error on" in line]
    assert sum(row["verifier/error"] > 0 for row in tiny.log(tmp_path / "run")) > len(warnings) > 0
    assert "KeyError: 7 (own.py, line 3)" in warnings[0]


def test_responses_without_answers_are_explained_once(tmp_path, capsys):
    tiny.train("grpo", tmp_path, "--reward math --instruction ''")
    printed = capsys.readouterr().err
    assert printed.count("found no answer in 12 of 12") == 1 and "\\boxed{}" in printed and "One response" in printed


def test_a_reward_can_end_its_own_child_processes():
    with Pool(str(tiny.ROOT / "tests/fixtures/faults/rewards/own_pool.py"), workers=1) as pool:
        assert [result.score for result in pool.score(["a", "b"], ["", ""])] == [0.5, 1]


def test_the_mixed_reward_keeps_the_fingerprint_of_its_first_release():
    with Pool(str(tiny.ROOT / "scripts/verify_mixed.py"), workers=1) as pool:
        assert pool.fingerprint == "9d8d962450b13dcb"


def test_a_command_outlives_the_reader_of_its_output():
    command = [sys.executable, tiny.ROOT / "scripts/prepare.py", "word-problems:train"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b"" and process.wait() == 0


@pytest.mark.parametrize(
    ("example", "responses", "scores", "correct"),
    [
        ("format", ["\\boxed{7}.", "\\boxed{7} is it", "\\boxed{8}", "7"], [1.2, 1, 0.2, 0], [1, 1, 0, 0]),
        ("verl", ["#### 7", "#### 8"], [1, 0], [1, 0]),
        ("trl", ["It is 7.", ""], [1 - 8e-4, 0], [1, 0]),
    ],
)
def test_examples(example, responses, scores, correct):
    dialogues = [[{"role": "user", "content": "Q"}, {"role": "assistant", "content": text}] for text in responses]
    with Pool(str(EXAMPLES / f"{example}_reward.py"), workers=1) as pool:
        results = pool.score(responses, ["7"] * len(responses), messages=dialogues)
    assert [result.score for result in results] == pytest.approx(scores)
    assert [result.correct for result in results] == correct and {result.error for result in results} == {""}


@pytest.mark.parametrize("form", ["number", "dict", "trl"])
def test_the_adapters_give_0_and_1_for_a_scorer_of_minus_1_and_1(form):
    def adapted(given, rescale=True):
        score = runpy.run_path(str(EXAMPLES / f"{'trl' if form == 'trl' else 'verl'}_reward.py"))["score"]
        score.__globals__["RESCALE"] = rescale
        if form == "trl":
            score.__globals__["FUNCTIONS"] = [lambda **_: [given]]
            return score("", "7", {}, [{"role": "assistant", "content": ""}])
        result = given if form == "number" else {"score": given, "acc": given == 1, "pred": "7"}
        score.__globals__["compute_score"] = lambda **_: result
        return score("", "7", {})

    results = [adapted(given) for given in (-1.0, 1.0, 0, 0.1)]
    assert [(x["score"], x["correct"]) for x in results] == [(0, 0), (1, 1), (0, 0), (0.1, 0)]
    with pytest.raises(ValueError, match="set RESCALE = False"):
        adapted(-0.5)
    assert [adapted(given, rescale=False)["score"] for given in (-1, -0.5)] == [-1, -0.5]


@contextlib.contextmanager
def mock_judge(monkeypatch, answer):
    """Serve `answer(case)`, which gives an HTTP status, the reply's text and its finish reason."""

    class Judge(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            case = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]["content"]
            status, text, reason = answer(case)
            self.send_response(status if self.path == "/v1/chat/completions" else 404)
            self.end_headers()
            choice = {"message": {"content": text}, "finish_reason": reason}
            self.wfile.write(json.dumps({"choices": [choice]}).encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("JUDGE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("JUDGE_MODEL", "stand-in")
        try:
            yield runpy.run_path(str(EXAMPLES / "judge_reward.py"))
        finally:
            server.shutdown()


def test_the_judge_retries_and_has_many_calls_in_flight(monkeypatch):
    together, refused = threading.Barrier(4), set()

    def answer(case):
        is_busy = "Reference" in case and case not in refused
        refused.add(case)
        if is_busy:
            together.wait(60)  # passes only once four calls are open at the same time
        return 429 if is_busy else 200, {"7": "NO doubt: YES", "?": "Unsure"}.get(case[-1], "NO"), "stop"

    with mock_judge(monkeypatch, answer), Pool(str(EXAMPLES / "judge_reward.py")) as pool:
        results = pool.score(["7", "8", "So 7", "?"], ["7"] * 4, prompts=["Q"] * 4)
    assert [(result.score, result.status) for result in results] == [(1, "ok"), (0, "ok"), (1, "ok"), (0, "error")]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("I would say YES if", "length"),
        ("YES, but", "content_filter"),
        ("<think>I would say YES if", None),
        ("<think>YES?</think>Unsure.", "stop"),
    ],
)
def test_a_judges_unfinished_thought_is_no_verdict(monkeypatch, text, reason):
    with mock_judge(monkeypatch, lambda _: (200, text, reason)) as judge, pytest.raises(ValueError, match="judge"):
        judge["score"]("7", "7", "Q")


def test_the_judge_backs_off_for_minutes_with_jitter(monkeypatch):
    waits, totals = [], []
    monkeypatch.setattr(time, "sleep", waits.append)
    with mock_judge(monkeypatch, lambda _: (429, "", None)) as judge:
        for _ in range(2):
            with pytest.raises(urllib3.exceptions.MaxRetryError, match="429"):
                judge["score"]("7", "7", "Q")
            totals.append(sum(waits))
            waits.clear()
    assert 120 < min(totals) < max(totals) < judge["TIMEOUT"]
