"""The viewer: what it reads from a run, and what headless Chromium then shows."""

import base64
import contextlib
import hashlib
import html
import json
import os
import re
import shutil
import tomllib
import types

import pytest
import tokenizers
import torch

import tiny
import view
from helpers import on_call
from plain_rlvr.reports import viewer
from plain_rlvr.rollout.monitor import excerpt
from plain_rlvr.storage import tensor_files
from plain_rlvr.storage.run_folder import RunFolder
from plain_rlvr.train import recorder

NASTY = "</script><img src=x onerror=alert(1)><!--<script>$js \u202e \ud800"
SPELLED = "</script><img src=x onerror=alert(1)><!--<script>$js \\u202e \\ud800"
BROWSER_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --window-size=1300,900 --dump-dom"
)
DRIVER = """
const seen = {};
const all = (selector) => [...document.querySelectorAll(selector)];
const texts = (selector) => all(selector).map((node) => node.textContent);
const set = (id, value) => { byId(id).value = value; byId(id).dispatchEvent(new Event("input")); };
const press = (key) => document.activeElement.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
try { %s } catch (error) { seen.error = error.stack; }
document.body.replaceChildren(Object.assign(document.createElement("output"), { textContent: ascii(seen) }));
function ascii(value) {
  return JSON.stringify(value).replace(/[^ -~]/g, (x) => "\\\\u" + x.charCodeAt(0).toString(16).padStart(4, "0"));
}
"""


def browse(run, folder, actions):
    """Open a run's page with `actions` appended, and return what they put into `seen`."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    page, driver = folder / "page.html", DRIVER % actions
    view.main([str(run), "--out", str(page)])
    allowed = f"script-src 'sha256-{base64.b64encode(hashlib.sha256(driver.encode()).digest()).decode()}'"
    page.write_text(page.read_text().replace("script-src", allowed, 1) + f"<script>{driver}</script>")
    flags = [*BROWSER_FLAGS.split(), f"--user-data-dir={folder / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    done = tiny.run([chromium, *flags, page.as_uri()], check=True)
    seen = json.loads(html.unescape(re.search("<output>(.*)</output>", done.stdout)[1]))
    assert "error" not in seen, seen["error"]
    return seen


@pytest.fixture(scope="module")
def trained(files, tmp_path_factory):
    """Three steps of DAPO on dialogues. The first step's record is pruned."""
    out = tmp_path_factory.mktemp("view") / "run"
    flags = f"{tiny.DIALOGUE} --steps 3 --minibatch-size 4 --lr 1e-2 --eval-every 1 --clip-high 1 --log-all-responses"
    with pytest.MonkeyPatch.context() as patch, tiny.recording() as record:
        patch.chdir(files)
        tiny.train("dapo", out, flags)
    shutil.rmtree(out / "rollouts/step_1")
    lines = [line for line in tiny.log(out, "samples") if line["step"] == 3]
    return types.SimpleNamespace(run=out, batch=record["batches"][-1], lines=lines)


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained.run, tmp_path / "run")


def read(run, steps=None, groups=None, budget=10**6):
    return viewer.read_run(run, steps, groups, budget)


def responses_of(step):
    return [response for group in step["groups"] for response in group["responses"]]


def edit_record(run, change):
    record = tensor_files.load_nested(run / "rollouts/step_3/record.json")
    change(record, [group for call in record["calls"]["in the step"] for group in call["groups"]])
    with contextlib.closing(RunFolder(run)) as folder:
        folder.lock(required=True)
        recorder.write(folder, 3, record, keep=True)


def test_the_page_holds_what_was_sampled_and_trained_on(trained):
    step = read(trained.run)["steps"][3]
    found = [(x["prompt"], x["answer"], y["score"], y["discarded"]) for x in step["groups"] for y in x["responses"]]
    assert found == [(x["prompt"], x["answer"], x["score"], x["discarded"]) for x in trained.lines]
    kept = [response for response in responses_of(step) if not response["discarded"]]
    assert 0 < len(kept) < len(found)
    for shown, response in zip(kept, trained.batch.responses, strict=True):
        assert shown["tokens"] == [tiny.tokenizer().decode([token]) for token in response.ids.tolist()]
        assert shown["context"] == [[x.after, tiny.tokenizer().decode(x.ids)] for x in response.replies]
        assert shown["values"]["log-prob"] == pytest.approx(response.sampler_logprobs.tolist(), rel=1e-3)
    annotations = tensor_files.load_nested(trained.run / "rollouts/step_3/record.json")["annotations"]
    assert [x["values"]["advantage"] for x in kept] == pytest.approx(annotations["advantage"].tolist(), rel=1e-3)
    for name in ("clipped", "spared"):
        assert [flag for x in kept for flag in x["values"][name]] == annotations[name].tolist()
        assert annotations[name].any()


def test_steps_filters_search_colours_and_keys(trained, tmp_path):
    actions = """
        const count = () => parseInt(byId("notes").textContent);
        const coloured = () => all(".token").map((token) => Boolean(token.style.background));
        seen.first = [byId("step").value, ...texts("#group > pre"), ...texts("#group > p")];
        seen.counts = {};
        for (const name of ["right", "wrong", "truncated", "discarded", "all"]) {
          set("filter", name);
          seen.counts[name] = count();
        }
        press("/");
        seen.focus = document.activeElement.id;
        press("[");
        set("search", "<END> =");
        seen.searched = [byId("step").value, count()];
        set("search", "<end>");
        seen.found = [...new Set(texts(".found"))];
        press("Escape");
        set("search", "");
        set("colour", "clipped");
        seen.legend = texts("#legend span");
        [seen.clipped, seen.texts] = [[], []];
        for (const _ of all("nav button")) {
          seen.clipped.push(...coloured());
          seen.texts.push(...texts("article pre"));
          press("j");
        }
        press("k");
        seen.group = document.activeElement.firstChild.firstChild.textContent;
        all("article pre")[0].focus();
        press("End");
        seen.byKey = byId("tip").textContent;
        all(".token")[0].dispatchEvent(new MouseEvent("mouseover", { bubbles: true }));
        seen.byMouse = byId("tip").textContent;
        const box = all("svg")[0].getBoundingClientRect();
        all("svg")[0].dispatchEvent(new MouseEvent("click", { clientX: box.left + 0.45 * box.width }));
        seen.pruned = [byId("step").value, count(), byId("notes").textContent];
        press("]");
        set("source", "evaluation");
        seen.evaluation = texts("h3").map((title) => title.match(/step \\d/)[0]);
    """
    seen, lines = browse(trained.run, tmp_path, actions), trained.lines
    assert seen["first"] == ["3", lines[0]["prompt"], f"Reference: {lines[0]['answer']}"]
    counts = {name: sum(x[name] for x in lines) for name in ("truncated", "discarded")}
    right = sum(x["correct"] for x in lines)
    assert seen["counts"] == counts | {"right": right, "wrong": len(lines) - right, "all": len(lines)}
    assert seen["focus"] == "search" and seen["searched"] == ["3", len(lines)] and seen["found"] == ["<end>"]
    step = read(trained.run)["steps"][3]
    shown = responses_of(step)
    assert seen["clipped"] == [y for x in shown for y in x["values"].get("clipped", [False] * len(x["tokens"]))]
    whole = [tiny.tokenizer().decode(response.with_replies()[0]) for response in trained.batch.responses]
    assert [text for text, x in zip(seen["texts"], shown, strict=True) if not x["discarded"]] == whole
    assert seen["legend"] == ["0", "1"] and seen["group"] == step["groups"][-2]["title"]
    logprobs = step["groups"][-2]["responses"][0]["values"]["log-prob"]
    assert seen["byKey"].startswith(f"token {len(logprobs) - 1}:") and f"log-prob: {logprobs[-1]}" in seen["byKey"]
    assert f"log-prob: {logprobs[0]}" in seen["byMouse"]
    assert seen["pruned"][:2] == ["1", sum(x["step"] == 1 for x in tiny.log(trained.run, "samples"))]
    assert "--keep-rollouts all" in seen["pruned"][2] and seen["evaluation"] == ["step 0", "step 2", "step 3"]


def test_tools_failures_and_hostile_text(run, tmp_path):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}]}

    def change(record, groups):
        groups[0]["answer"], response = NASTY, groups[0]["responses"][0]
        response["result"] |= {"status": "error", "error": NASTY, "extracted": NASTY, "parts": {NASTY: 0.5}}
        response |= {"replies": [[1, torch.tensor([4, 5]), [call]]], "tool_errors": ["no such locker"]}
        steps = torch.arange(len(record["annotations"]["clipped"])) // 2
        record["annotations"] |= {NASTY: steps.float(), "__proto__": steps / 0}

    edit_record(run, change)
    messages = [{"role": "user", "content": "?"}, call, {"role": "tool", "content": "7"}]
    line = {"step": 1, "prompt": NASTY, "score": float("nan"), "status": "timeout", "error": "slow", "turns": 2}
    line |= {"messages": [*messages, {"role": "assistant", "content": NASTY}], "extracted": "7", "parts": {"a": 1}}
    (run / "samples.jsonl").write_text(json.dumps(line) + "\n")
    with (run / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 3, NASTY: 1.5}) + "\n")
    actions = """
        set("search", "no such LOCKER");
        seen.record = [texts("dt"), texts("dd"), texts("article .context"), texts("#group > p")];
        set("search", "");
        set("filter", "failed");
        seen.failed = texts("h3");
        set("filter", "all");
        seen.colours = texts("#colour option");
        set("colour", all("#colour option").find((x) => x.value.includes("img")).value);
        byId("change").click();
        while (all("article.discarded").length) press("j");
        seen.changes = all("article:first-child .token").map((token) => Boolean(token.style.background));
        set("metric", all("#metric option").find((x) => x.value.includes("img")).value);
        seen.curve = texts("figcaption").at(-1);
        set("step", 1);
        seen.line = [texts("#group pre"), texts("dd")];
        seen.elements = [all("img").length, all("script").length];
        document.body.append(Object.assign(document.createElement("script"), { textContent: "seen.ran = true" }));
    """
    seen = browse(run, tmp_path, actions)
    names, values, replies, reference = seen["record"]
    facts = {"extracted": SPELLED, "status": "error", "error": SPELLED, SPELLED: "0.5", "turns": "2"}
    facts |= {"tool call": 'f({"x": 1})', "tool error": "no such locker"}
    assert dict(zip(names, values, strict=True)).items() >= facts.items()
    assert replies == ["12"] and reference == [f"Reference: {SPELLED}"]
    assert len(seen["failed"]) == 1 and "failed" in seen["failed"][0]
    assert {SPELLED, "__proto__"} <= set(seen["colours"]) and seen["curve"] == f"{SPELLED} 1.5"
    assert seen["changes"] == [place > 0 and place % 2 == 0 for place in range(len(seen["changes"]))]
    assert seen["line"] == [[SPELLED, f"tool: 7{SPELLED}"], ["7", "timeout", "slow", "1", "2", 'f({"x": 1})']]
    assert seen["elements"] == [0, 3] and "ran" not in seen


def test_a_released_run_shows_its_samples(tmp_path):
    run = tiny.ROOT / "tests/fixtures/format_1/run"
    actions = "seen.texts = []; for (const _ of all('nav button')) { seen.texts.push(...texts('.token')); press('j'); }"
    expected = [line["response"] for line in tiny.log(run, "samples") if line["step"] == 2]
    assert sorted(browse(run, tmp_path, actions)["texts"]) == sorted(expected)


@pytest.mark.parametrize("kind", ["byte-level", "byte fallback"])
def test_tokens_that_split_a_character(kind):
    text = "é 日本語 😀 \ufffd a b"
    if kind == "byte-level":
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({x: n for n, x in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
    else:
        vocabulary = {f"<0x{n:02X}>": n for n in range(256)} | {" ": 256}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
        stages = tokenizers.decoders
        tokenizer.decoder = stages.Sequence([stages.ByteFallback(), stages.Fuse(), stages.Strip(" ", 1, 0)])
    texts = viewer.token_texts(tokenizer.encode(text).ids, tokenizer.decode)
    assert "".join(texts) == text and texts[:6] == ["", "é", " ", "", "", "日"]


def test_a_budget_leaves_out_steps_groups_and_lines_and_says_so(trained):
    data = read(trained.run, budget=1)
    assert [len(data["steps"][step]["groups"]) for step in (1, 2, 3)] == [0, 1, 1]
    assert not any(response["discarded"] for response in responses_of(data["steps"][3]))
    assert "--steps 2 shows them" in data["steps"][2]["notes"][0] and "--groups" in data["steps"][3]["notes"][0]
    assert len(data["notes"]) == 2 and all("left out" in note for note in data["notes"])
    steps = read(trained.run, steps=[2], groups=[0, 2], budget=1)["steps"]
    assert [group["title"] for step in steps.values() for group in step["groups"]] == ["group 0", "group 2"]


def test_damage_is_named_and_the_rest_is_shown(run):
    (run / "rollouts/step_2/record.safetensors").write_text("cut")
    (run / "model/tokenizer.json").write_text("{")
    (run / "eval_samples.jsonl").unlink()
    with (run / "samples.jsonl").open("a") as file:
        file.write('nonsense\n{"step": 1, "score": 1}\n{"step": 1, "sco')
    data = read(run)
    damaged, unreadable, missing = data["notes"]
    assert "step 2 is damaged" in damaged and unreadable.startswith("2 of the lines") and "missing" in missing
    assert [data["steps"][step]["groups"][0]["title"] for step in (2, 3)] == ["samples.jsonl", "group 0"]
    (run / "config.json").write_text("{")  # which names the initial model
    data = read(run)
    assert "tokenizer" in data["notes"][0] and re.fullmatch(r"(\[\d+\])+", data["steps"][3]["groups"][0]["prompt"])


def test_a_record_that_is_pruned_while_it_is_read(run):
    with on_call(tensor_files, "load_nested", 1, lambda: shutil.rmtree(run / "rollouts/step_3")):
        data = read(run)
    assert "step 3 has just been pruned" in data["notes"][0] and data["steps"][3]["groups"]


def test_token_annotations_are_not_misplaced_by_a_response_from_elsewhere(run):
    edit_record(run, lambda record, _: record.update(batch=[None, *record["batch"][1:]]))
    step = read(run)["steps"][3]
    assert {name for x in responses_of(step) for name in x["values"]} == {"log-prob", "reward", "advantage"}
    assert "did not sample" in step["notes"][0]


def test_the_command_writes_only_the_page(run):
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    view.main([str(run)])
    assert {path: path.stat().st_mtime_ns for path in run.rglob("*") if path.name != "view.html"} == before
    assert "default-src 'none'" in (run / "view.html").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("{run}/model", "has no metrics.jsonl"),
        ("{run} --steps 9", "its last is 3"),
        ("{run} --tokens 0", "must be positive"),
        ("{run} --out {run}/metrics.jsonl", "end it in .html"),
        ("{run} --out {run}/lock/page.html", "check RUN and --out"),
    ],
)
def test_mistakes(trained, words, message):
    with pytest.raises(SystemExit, match=message):
        view.main(words.format(run=trained.run).split())


def test_a_long_reference_is_recorded_as_an_excerpt():
    text = excerpt({"inputs": ["1" * 10**6]})
    assert len(text) < 1100 and text.startswith('{"inputs": ["111') and "an excerpt of 1,000,016" in text


def test_the_wheel_is_given_the_files_of_the_page():
    listed = tomllib.loads((tiny.ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]
    files = {path.name for path in tiny.ROOT.glob("scripts/plain_rlvr/reports/viewer.*") if path.suffix != ".py"}
    assert set(listed["plain_rlvr.reports"]) == files
