"""A run folder can be handed to a stranger: no text that leaves a worker holds a secret of the environment."""

import json
from urllib.parse import quote_plus

import pytest

import helpers
import tiny
from plain_rlvr.console import mask_secrets
from plain_rlvr.data import problems
from plain_rlvr.data.files import Source
from plain_rlvr.data.rows import RewardNeeds
from plain_rlvr.rewards.episodes import Question
from plain_rlvr.settings import PromptArgs
from score import Pool

KEY = "sk-Zq81  xW7vT5uS3rQ9pN2m"  # its spaces do not survive a change of whitespace


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        *((name, "ab12-cd34", "ab12-cd34") for name in ["JUDGE_API_KEY", "HF_TOKEN", "my_secret", "AZURE_CREDENTIALS"]),
        *((name, "hunter", "hunter") for name in ["PGPASSWORD", "DB_PASS", "MYSQL_PWD", "OPENAI_APIKEY"]),
        ("JUDGE_TOKEN_2", "supersecret\n", "supersecret"),
        ("JUDGE_KEYS", "sk-1111111111,sk-2222222222", "sk-2222222222"),
        ("JUDGE_AUTH", "Bearer sk-1111111111", "sk-1111111111"),
        ("DB_PASSWORD", 'a\\b"cé d/e', 'a\\b"cé d/e'),
        ("DATABASE", "postgres://me:p%40ssw0rd@host/db", "p@ssw0rd"),
        ("CACHE", "redis://:pw@host", ":pw@"),
        ("REMOTE", "https://ghp_1234567890@host/repo", "ghp_1234567890"),
        ("JUDGE_URL", "https://host/v1?api_key=123456abcdef&v=2", "123456abcdef"),
    ],
)
def test_a_secret_is_masked_however_it_is_quoted(monkeypatch, name, value, secret):
    monkeypatch.setenv(name, value)
    for spelling in (secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], quote_plus(secret)):
        assert mask_secrets(f"refused ({spelling})") == "refused (***)"


def test_ordinary_settings_mangle_no_text(monkeypatch):
    settings = {"TOKENIZERS_PARALLELISM": "false", "MAX_TOKENS": "512", "TOKEN_BUDGET": "1000000", "MY_KEY": ""}
    settings |= {"JUDGE_API_KEY": "EMPTY", "ANSWER_KEY": "solution", "EOS_TOKEN": "<|im_end|>", "PWD": "/data/project"}
    settings |= {"TOKENIZER": "Qwen/Qwen3-0.6B", "HF_TOKEN_PATH": "/data/token", "PASS_MESSAGE": "Well done!"}
    settings |= {"GIT_AUTHOR_NAME": "Ann Example", "JUDGE_URL": "http://localhost:8000/v1"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    text = " ".join(settings.values())
    assert mask_secrets(text) == text


LEAKY = f'''
import os
KEY = os.environ["JUDGE_API_KEY"] = {KEY!r}  # as a .env file would set it
INSTRUCTION = KEY

def show(code: str):
    """Evaluate.

    Args:
        code: An expression.
    """
    return eval(code)

def fail(text):
    raise ValueError(text)

TOOLS = [show]
score = lambda response, answer: show(response)
extract = lambda response: "x" * 1990 + KEY
check_answer = show

class Env:
    def __init__(self, row, seed): ...
    def step(self, text): return show(text)
    def close(self): fail(KEY)
'''


def test_no_text_of_a_worker_holds_a_part_of_a_secret(tmp_path):
    """The padding puts the key across each place where a text is cut."""
    (tmp_path / "own.py").write_text(LEAKY)
    codes = ["fail(KEY)", "fail('x' * 990 + KEY)", "'x' * 70 + KEY", "{'score': 1, KEY: 1}", "exit(KEY)"]
    steps = [*codes[:4], "KEY, 0, False", "{'role': 'user', 'content': '', 'of': [KEY]}, 0, False", "[[KEY]], 0, False"]
    with Pool(str(tmp_path / "own.py"), workers=1) as pool:
        found = [pool.spec.instruction, *pool.score(codes, codes), *pool.unreadable(codes[:2]).values()]
        found += helpers.call_tools(pool, [("show", {"code": code}) for code in codes])
        found += pool.wait([pool.ask(Question([{"content": text}], {}, episode=0)) for text in steps])
        found += pool.wait([pool.close_episode(0)])
    assert all("***" in repr(item) and "sk-" not in repr(item) and "xW7" not in repr(item) for item in found)


@pytest.mark.parametrize("line", ["raise OSError('x' * 290 + KEY)", "yield 'x' * 50 + KEY"])
def test_a_row_function_and_a_file_that_does_not_load_show_no_secret(tmp_path, line):
    (tmp_path / "own.py").write_text(f"{LEAKY}\ndef rows():\n    {line}\ncheck_setup = lambda: fail(KEY)")
    with pytest.raises(SystemExit, match=r"x\*\*\*"):
        problems.load([Source(f"{tmp_path}/own.py:rows")], None, PromptArgs(), RewardNeeds())
    with pytest.raises(SystemExit, match=r"cannot be used: ValueError: \*\*\* "):
        Pool(str(tmp_path / "own.py"))


def test_a_run_folder_holds_no_secret(in_files, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    source = "import os\ndef score(response, answer):\n    assert len(response) % 4, os.environ['JUDGE_API_KEY']\n"
    (tmp_path / "own.py").write_text(f"{source}    return 1")
    tiny.train("grpo", tmp_path / "run", f"--reward {tmp_path}/own.py --log-all-responses --eval-every 1")
    assert any("***" in row["error"] for row in tiny.log(tmp_path / "run", "samples"))
    assert not any(b"sk-Zq81" in path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())
