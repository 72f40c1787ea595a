"""Tool calls and their replies, against the models' real chat templates, which are read from TRL's wheel."""

import importlib.util
import json
import random
import re
import runpy
import time
from pathlib import Path

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import evaluate
import tiny
from plain_rlvr.data import prompts
from plain_rlvr.data.cells import ChatFormat
from plain_rlvr.rollout import tool_calls

CHATML, DEEPSEEK = ["<|im_end|>", "<|endoftext|>"], ["<｜end▁of▁sentence｜>"]
GLM, LLAMA = ["<|observation|>", "<|user|>", "<|endoftext|>"], ["<|eot_id|>", "<|eom_id|>"]
FAMILIES = {  # each template's stop tokens, beginning with the one that follows a call
    **dict.fromkeys(["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder", "nemotron_3_nano"], CHATML),
    **dict.fromkeys(["glm4moe", "glm4_7", "glm5_3"], GLM),
    **dict.fromkeys(["llama3_1", "llama3_2"], LLAMA),
    **dict.fromkeys(["deepseekv3", "deepseekv3_v5"], DEEPSEEK),
    "mistral_medium_3_5": ["</s>"],
    "gptoss": ["<|call|>", "<|return|>"],
}
ONE_CALL_A_TURN = ("llama", "gptoss")
ARGUMENTS = {
    "crate": 7,
    "label": "007",
    "code": '  if a < b:\n    print("é}", "<b>")\n',
    "share": 0.5,
    "full": False,
    "sizes": [1, 2],
    "where": {"row": "A"},
}
KINDS = {int: "integer", str: "string", float: "number", bool: "boolean", list: "array", dict: "object"}
PROPERTIES = {name: {"type": KINDS[type(value)], "description": "Any."} for name, value in ARGUMENTS.items()}
WEIGH = {"name": "weigh", "description": "Weigh.", "parameters": {"type": "object", "properties": PROPERTIES}}
SCHEMAS = [{"type": "function", "function": WEIGH}]
QUESTION = {"role": "user", "content": "How heavy?"}
CALL = {"name": "weigh", "arguments": {"crate": 7}}


def with_template(template, stops=CHATML):
    core = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<s>", *stops])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token=stops[0], chat_template=template
    )


class Family:
    """A real template, with a byte-level tokenizer that has the model's stop tokens."""

    def __init__(self, name, stops=None):
        trl = importlib.util.find_spec("trl") or pytest.skip("needs TRL, whose wheel has the chat templates")
        template = (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")
        self.name, self.stops = name, stops or FAMILIES.get(name, CHATML)
        self.tokenizer = with_template(template, self.stops)
        self.before = self.write()

    def write(self, *messages):
        """All that the template writes after the question."""
        options = {"tools": SCHEMAS, "tokenize": False, "add_generation_prompt": True}
        return self.tokenizer.apply_chat_template([QUESTION, *messages], **options).partition("How heavy?")[2]

    def turn_and_reply(self, functions):
        """A turn with these calls, the tools' messages, and what the template writes after the turn's stop token."""
        if self.name.startswith("deepseekv3"):
            functions = [x | {"arguments": json.dumps(x["arguments"])} for x in functions]
        calls = [{"type": "function", "id": f"abcdefgh{i}", "function": x} for i, x in enumerate(functions)]
        outputs = [
            {"role": "tool", "name": x["name"], "content": f"{i} kg", "tool_call_id": f"abcdefgh{i}"}
            for i, x in enumerate(functions)
        ]
        text = self.write({"role": "assistant", "content": "", "tool_calls": calls}, *outputs)
        opening = re.sub(r"<think>\s*$", "", self.before)
        assert text.startswith(opening)
        turn, stop, reply = text.removeprefix(opening).partition(self.stops[0])
        return turn + stop, [{name: x[name] for name in ("role", "name", "content")} for x in outputs], reply

    def read(self, turn, before="", file=None):
        return [x["function"] for x in tool_calls.reader(self.tokenizer, ChatFormat(), file)(turn, before, SCHEMAS)]

    def reply(self, messages, last):
        ids = self.tokenizer.convert_tokens_to_ids
        return prompts.encode_reply(messages, self.tokenizer, ChatFormat(), ids(self.stops), 999, ids(last))

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return Family(request.param)


def test_calls_are_read_back_and_the_reply_is_the_templates(family):
    several = [{"name": "weigh", "arguments": ARGUMENTS}, {"name": "count", "arguments": {}}]
    for calls in [several[:1], several[1:], *([] if family.name.startswith(ONE_CALL_A_TURN) else [several])]:
        turn, outputs, reply = family.turn_and_reply(calls)
        assert json.dumps(family.read(turn)) == json.dumps(calls)
        assert "0 kg" in reply and family.reply(outputs, family.stops[0]) == family.ids(reply)
        assert family.reply(outputs, "a") == family.ids(family.stops[0] + reply)  # a STOP string ended the turn


def test_a_plain_answer_or_a_call_within_thinking_is_no_call(family):
    call = family.turn_and_reply([CALL])[0].rpartition("</think>")[2]
    answers = ["", "It is 7.", '{"name": "Ann", "age": 7}', "Call weigh(crate=7), or send it to=functions.weigh."]
    answers += ['Use {"name": "weigh", "parameters": {"crate": 7}}', "<|channel|>final<|message|>{}", "<think>" + call]
    assert [family.read(answer + family.stops[-1], family.before) for answer in answers] == [[]] * len(answers)
    assert family.read(call, "<think>\n") == []
    assert family.read(call, f"{call}<think></think>") == [CALL]


def test_a_broken_call_is_reported(family):
    turn = family.turn_and_reply([CALL])[0]
    broken = [turn[: turn.rindex("7") + 1] + family.stops[0], re.sub(r"7\n?(</\w+>|\})", "7", turn)]
    if not family.name.startswith("llama"):  # which has no marker
        broken += [turn.partition("weigh")[0] + family.stops[0], turn + broken[0].replace(" to=", "<|channel|>a to=")]
    for text in broken:
        with pytest.raises(ValueError, match="the tool call is malformed"):
            family.read(text)


def test_a_turn_that_repeats_a_marker_is_read_quickly(family):
    start = family.turn_and_reply([CALL])[0].rpartition("</think>")[2].partition("7")[0]
    began = time.process_time()
    with pytest.raises(ValueError, match="malformed"):
        family.read(start * 3000)
    assert time.process_time() - began < 2


@pytest.mark.parametrize(
    ("name", "turn"),
    [
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "weigh", "parameters": {"crate": "7"}}<|eom_id|>'),
        ("mistral_medium_3_5", '[THINK]Hm.[/THINK]I will look.[TOOL_CALLS]weigh[ARGS]{"crate": 7}</s>'),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.weigh "
            '<|constrain|>json<|message|>{"crate": 7}<|call|>',
        ),
    ],
)
def test_models_also_write_calls_otherwise_than_their_templates(name, turn):
    assert Family(name).read(turn) == [CALL]


@pytest.mark.parametrize(
    "written",
    [
        "[TOOL_CALLS] {{ calls | tojson }}",
        "{% for c in calls %}[TOOL_CALLS]{{ c.name }}[CALL_ID]a1b2c3d4e[ARGS]{{ c.arguments | tojson }}{% endfor %}",
    ],
)
def test_mistrals_older_forms_are_read(written):
    """TRL has no template with these."""
    start = "{{ messages[0].content }}{% for m in messages[1:] %}"
    start += "{% set calls = m.tool_calls | map(attribute='function') | list %}"
    tokenizer = with_template(start + written + "</s>{% endfor %}", ["</s>"])
    parse, calls = tool_calls.reader(tokenizer, ChatFormat(), None), [{"name": "weigh", "arguments": ARGUMENTS}, CALL]
    message = {"role": "assistant", "tool_calls": [{"function": call} for call in calls]}
    turn = tokenizer.apply_chat_template([QUESTION, message], tokenize=False).removeprefix("How heavy?")
    assert [call["function"] for call in parse(turn, "", SCHEMAS)] == calls
    assert parse("[7]</s>", "", SCHEMAS) == []
    for broken in (turn[:-7] + "</s>", "[TOOL_CALLS]</s>", "[TOOL_CALLS][]</s>"):
        with pytest.raises(ValueError, match="the tool call is malformed"):
            parse(broken, "", SCHEMAS)


@pytest.mark.parametrize("last", GLM)
def test_a_reply_keeps_its_role_unless_the_model_wrote_it(last):
    glm = Family("glm4moe")
    for role, marker in {"tool": "<|observation|>", "user": "<|user|>"}.items():
        message = {"role": role, "content": "777"}
        reply = glm.write({"role": "assistant", "content": "Words."}, message).partition("Words.")[2]
        assert reply.startswith(marker) and glm.reply([message], last) == glm.ids(reply.removeprefix(last))


def released(turn, before):
    """How Qwen's form was always read, in one regular expression."""
    pattern = r"(?:<think>|\[THINK\]).*?(?:</think>|\[/THINK\]|\Z)|<tool_call>(.*?)(</tool_call>|\Z)"
    opened = "<think>" if before.rstrip().endswith(("<think>", "[THINK]")) else ""
    tagged = [match for match in re.finditer(pattern, opened + turn, re.DOTALL) if match[1] is not None]
    try:
        if not all(match[2] for match in tagged):
            raise ValueError("</tool_call> is missing")
        calls = [json.loads(match[1], strict=False) for match in tagged]
        if not all(isinstance(x, dict) and "name" in x and isinstance(x.get("arguments", {}), dict) for x in calls):
            raise ValueError('it must have the form {"name": ..., "arguments": {...}}')
    except ValueError as error:
        return f"the tool call is malformed: {error}"
    return [{"name": call["name"], "arguments": call.get("arguments", {})} for call in calls]


@pytest.mark.parametrize("template", [None, "{% for m in messages %}{{ m.content }}{% endfor %}"])
def test_a_template_that_writes_no_call_keeps_qwens_form_and_its_messages(template):
    parse, rng, outcomes = tool_calls.reader(with_template(template), ChatFormat(), None), random.Random(0), set()
    bodies = ['{"name": "weigh", "arguments": {"crate": "7", "code": "a\n</think><tool_call>"}}', '\n{"name": "f"}\n']
    bodies += ['{"name": "f", "arguments": "{}"}', '{"function": {"name": "f"}}', "[]", '"a"', "\n{", ""]
    tags = ["<think>", "</think>", "[THINK]", "[/THINK]", "<tool_call>", "</tool_call>", "<tool_", "<", "\n", "a"]
    pieces = [*tags, *(f"<tool_call>{body}</tool_call>" for body in bodies)]
    for _ in range(2000):
        turn, before = ("".join(rng.choices(pieces, k=rng.randrange(most))) for most in (6, 3))
        try:
            found = [call["function"] for call in parse(turn, before, SCHEMAS)]
        except ValueError as error:
            found = str(error)
        assert found == released(turn, before), (turn, before)
        outcomes.add(found[:35] if isinstance(found, str) else len(found))
    assert len(outcomes) >= 6


MANUAL = (tiny.ROOT / "docs/rollouts.md").read_text(encoding="utf-8")
GEMMA = json.loads(re.search(r'```json\n(\{"start_anchor".*?)```', MANUAL, re.DOTALL)[1])


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v10"])
def test_another_form_stops_the_run_until_a_file_or_the_tokenizer_describes_it(tmp_path, name):
    gemma, turn = Family(name), "<|tool_call>call:weigh{crate:7}<tool_call|>"
    with pytest.raises(SystemExit, match=r"error: no built-in form reads .*call:sample_tool.* --response-template"):
        gemma.read(turn)
    (tmp_path / "form.json").write_text(json.dumps(GEMMA))
    assert gemma.read(turn, file=str(tmp_path / "form.json")) == [CALL]
    gemma.tokenizer.response_template = GEMMA
    assert gemma.read(turn) == [CALL]
    with pytest.raises(ValueError, match=r"<tool_call\|> is missing"):
        gemma.read(turn.removesuffix("<tool_call|>"))


def test_a_tokenizers_own_form_gives_way_if_it_cannot_read_the_chat_templates_calls():
    qwen, turn = Family("qwen3"), f"<tool_call>{json.dumps(CALL)}</tool_call>"
    qwen.tokenizer.response_template = {"start_anchor": "a", "fields": {"content": {}}}
    assert qwen.read(turn) == [CALL]
    qwen.tokenizer.response_template = GEMMA
    assert tool_calls.reader(qwen.tokenizer, ChatFormat(qwen.tokenizer.chat_template), None)(turn, "", SCHEMAS)
    assert qwen.read(turn) == [CALL]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot read it"),
        ("{", "is not valid"),
        ("[]", "must be a dict"),
        ('{"fields": {"tool_calls": {}}}', "start_anchor"),
        ('{"start_anchor": "a", "fields": {"calls": {}}}', "has no field tool_calls"),
        (json.dumps(GEMMA), "does not read this tool call .*<tool_call>"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, text, message):
    if text:
        (tmp_path / "form.json").write_text(text)
    with pytest.raises(SystemExit, match=f"error: --response-template .*form.json.*{message}"):
        Family("qwen3").read("", file=str(tmp_path / "form.json"))


def test_a_run_finds_its_file_from_another_folder_and_notices_an_edit(in_files, files, tmp_path, monkeypatch):
    (files / "form.json").write_text(json.dumps(GEMMA))
    (tmp_path / "tools.py").write_text(f"{tiny.REWARD}\nTOOLS = [score]")
    flags = f"--reward {tmp_path}/tools.py --max-turns 1 --response-template form.json"
    tiny.train("grpo", tmp_path / "run", f"--steps 1 {flags}")
    (files / "form.json").write_text(json.dumps(GEMMA | {"start_anchor": "model"}))
    with pytest.raises(SystemExit, match="--response-template differs"):
        tiny.train("grpo", tmp_path / "run", f"--steps 2 {flags}")
    monkeypatch.chdir(tmp_path)
    settings = evaluate.sampling_settings(evaluate.Args(model="run", reward="tools.py"))
    assert Path(settings.response_template).samefile(files / "form.json")


def said(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


EXAMPLE = said(("user", "How long?"), ("assistant", "3"))
CALLED = said(("assistant", ""), ("tool", "8"))


@pytest.mark.parametrize("turns", [said(("assistant", "7")), [*CALLED, QUESTION, *said(("assistant", "7"))]])
@pytest.mark.parametrize(
    ("column", "given"),
    [
        ("question", [QUESTION]),
        ("dialogue", [*EXAMPLE, QUESTION]),
        ("prompt", [QUESTION, *said(("assistant", "Which?")), QUESTION]),
        ("messages", [*EXAMPLE, QUESTION, *CALLED]),
    ],
)
def test_trls_functions_get_every_turn_as_the_completion(column, given, turns):
    adapter, seen = runpy.run_path(tiny.ROOT / "scripts/examples/trl_reward.py"), {}
    adapter["FUNCTIONS"].append(lambda **batch: [seen.update(batch)])
    prompt = [*said(("system", "Be brief.")), *given]
    assert adapter["score"]("7", "7", {column: given}, prompt + turns, prompt="How heavy?")["correct"]
    assert (seen["prompts"], seen["completions"]) == ([prompt], [turns])
