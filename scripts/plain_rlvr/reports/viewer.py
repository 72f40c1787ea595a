"""A run's logs and records as one HTML page. This picks the data, and viewer.js shows it. See docs/replay.md."""

import base64
import contextlib
import functools
import hashlib
import itertools
import json
import math
import re
import string
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from plain_rlvr.console import require
from plain_rlvr.model.model_files import locate
from plain_rlvr.rollout.monitor import excerpt
from plain_rlvr.storage import atomic, run_folder, saved_models, tensor_files

_RECORDS = 12  # read by default
_POINTS = 2000  # of a curve
_RESPONSE_TOKENS = 20  # what a response's other fields count for in the budget
_LOG_BYTES_PER_TOKEN = 4  # each log's budget
_LINES_AT_ONCE = 8  # every step gets so many lines of a log before any gets more
_UNDECODED_TOKENS = 64  # so many in a row without a whole character are taken to be invalid UTF-8
_DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError, SafetensorError)

_Json = dict[str, Any]
_Decode = Callable[[tuple[int, ...]], str]


def page(data: _Json) -> str:
    """The run's text is JSON without any `<`, so it cannot end its element. Only our own code is allowed to run."""
    html, css, js = (Path(__file__).with_suffix(suffix).read_text("utf-8") for suffix in (".html", ".css", ".js"))
    css_hash, js_hash = (base64.b64encode(hashlib.sha256(x.encode()).digest()).decode() for x in (css, js))
    text = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return string.Template(html).substitute(css=css, css_hash=css_hash, js=js, js_hash=js_hash, data=text)


def read_run(run: Path, steps: list[int] | None, groups: list[int] | None, budget: int) -> _Json:
    """What the page shows. Chosen `steps` and `groups` are shown at any cost, and others while `budget` lasts."""
    require((run / "metrics.jsonl").is_file(), f"{run} has no metrics.jsonl; pass a training script's --out folder")
    rows, notes = run_folder.read_log(run / "metrics.jsonl"), []
    recorded = {int(x.name[5:]) for x in run.glob("rollouts/step_*") if x.name[5:].isdecimal()}
    known = recorded | {row["step"] for row in rows}
    for step in steps or ():
        require(step in known, f"--steps {step}: the run has no such step; its last is {max(known, default=0)}")
    chosen = sorted(recorded.intersection(steps)) if steps else _spread(recorded)[:_RECORDS]
    decode = _decoder(run) if chosen else None
    if chosen and not decode:
        notes.append("The tokenizer is missing or damaged, in model/ and in the initial model, so tokens show as ids.")

    shown: dict[int, _Json] = {step: {"groups": [], "notes": []} for step in known}
    left = budget
    for step in chosen:
        if left <= 0 and not steps:
            break
        recorded.remove(step)
        try:
            left -= _add_record(shown[step], run, step, decode or _as_ids, groups, budget // len(chosen))
        except _DAMAGE as error:
            state = f"is damaged ({error})" if run_folder.record_path(run, step).exists() else "has just been pruned"
            notes.append(f"The record of step {step} {state}, so the step shows its lines of samples.jsonl.")
    for step in recorded:
        shown[step]["notes"].append(f"This step's rollouts were left out; --steps {step} shows them.")
    for step in known - recorded - set(chosen) - {0}:
        shown[step]["notes"].append("This step's rollouts were pruned or never kept; --keep-rollouts all keeps them.")

    if steps:
        notes.append("The responses of steps that --steps does not name were left out.")
    as_text = {step for step in steps or known if not (decode and shown[step]["groups"])}
    lines, omitted = _read_lines(run / "samples.jsonl", as_text, budget * _LOG_BYTES_PER_TOKEN)
    for step, own in itertools.groupby(lines, lambda line: line["step"]):
        shown[step]["groups"] += _group_lines(own, "samples.jsonl")
    evaluated, more = _read_lines(run / "eval_samples.jsonl", known, budget * _LOG_BYTES_PER_TOKEN)
    data = {"name": run.resolve().name, "curves": _curves(rows, notes), "steps": shown}
    return data | {"evaluation": _group_lines(evaluated, "evaluation"), "notes": notes + omitted + more}


def _spread(numbers: Iterable[int]) -> list[int]:
    """The last, the first, the middle, the quarters and so on. Wherever this order is cut, it covers the range."""
    ordered = sorted(numbers)
    places = sorted(range(len(ordered) - 1), key=lambda place: f"{place:032b}"[::-1])
    return ordered[-1:] + [ordered[place] for place in places]


def _number(value: Any) -> Any:
    """Four significant digits. JSON has no NaN or infinity, so those become text."""
    if not isinstance(value, float):
        return value
    return float(f"{value:.4g}") if math.isfinite(value) else str(value)


def _curves(rows: list[_Json], notes: list[str]) -> _Json:
    curves = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            if name != "step" and isinstance(value, int | float) and math.isfinite(value):
                curves[name].append([row["step"], _number(value)])
    if len(rows) > _POINTS:
        notes.append(f"Curves are thinned to at most {_POINTS} points; plot.py draws them all.")
    return {name: points[:: -math.ceil(len(points) / _POINTS)][::-1] for name, points in curves.items()}


# ---- Records ----


def _decoder(run: Path) -> _Decode | None:
    for find in (lambda: str(run.resolve() / "model"), lambda: saved_models.first_model(run, "policy")):
        with contextlib.suppress(SystemExit, *_DAMAGE):
            decode = functools.partial(locate(find()).tokenizer().decode, clean_up_tokenization_spaces=False)
            return functools.lru_cache(2**16)(lambda ids: decode(list(ids)))  # noqa: B023 (the loop ends here)
    return None


def _as_ids(ids: tuple[int, ...]) -> str:
    return "".join(f"[{token}]" for token in ids)


def token_texts(ids: list[int], decode: _Decode) -> list[str]:
    """The text that each token adds. A character that is split over tokens belongs to the last of them.

    A token is decoded behind the one before it, since some tokenizers drop a space at the start of a text.
    """
    texts, start, done = [], 0, 0
    for end in range(1, len(ids) + 1):
        text = decode(tuple(ids[start:end]))
        if text.endswith("\ufffd") and end < min(len(ids), done + _UNDECODED_TOKENS):
            texts.append("")
        else:
            texts.append(text[len(decode(tuple(ids[start:done]))) :])
            start, done = done, end
    return texts


def _add_record(shown: _Json, run: Path, step: int, decode: _Decode, chosen: list[int] | None, budget: int) -> int:
    """Add whole groups of a step, at least one, and return their number of tokens."""
    folder = run_folder.record_path(run, step)
    if damage := atomic.find_damage(folder):
        raise ValueError(damage)
    record = tensor_files.load_nested(folder / "record.json")
    groups = [group for call in record["calls"]["in the step"] for group in call["groups"]]
    shown["notes"] += _attach_annotations(record, [x for group in groups for x in group["responses"]])
    sizes = [len(group["prompt_ids"]) + sum(map(_size, group["responses"])) for group in groups]
    if chosen:
        places = [place for place in range(len(groups)) if place in chosen]
    else:
        trained = {n for n, group in enumerate(groups) if any("annotations" in x for x in group["responses"])}
        in_turns = itertools.zip_longest(_spread(trained), _spread(set(range(len(groups))) - trained))
        order = [place for pair in in_turns for place in pair if place is not None]
        totals = itertools.accumulate(sizes[place] for place in order)
        places = sorted(order[: max(1, sum(total <= budget for total in totals))])
    if len(places) < len(groups):
        hint = f"--steps {step} --groups N ... chooses among 0 to {len(groups) - 1}"
        shown["notes"].append(f"{len(groups) - len(places)} of this step's {len(groups)} groups were left out; {hint}.")
    shown["groups"] = [_group(groups[place], f"group {place}", decode) for place in places]
    shown["has_rollouts"] = bool(places)
    return sum(sizes[place] for place in places)


def _size(response: _Json) -> int:
    return _RESPONSE_TOKENS + len(response["ids"]) + sum(len(ids) for _, ids, _ in response["replies"])


def _attach_annotations(record: _Json, responses: list[_Json]) -> list[str]:
    """Give each response of the batch its part of the annotations, and return a note if that cannot be done in full."""
    batch, start = record["batch"], 0
    is_whole = None not in batch  # otherwise some lengths are unknown, and with them where a response's tokens begin
    for row, number in enumerate(batch):
        if number is not None:
            response = responses[number]
            end = start + len(response["ids"])
            response["annotations"] = {
                name: values[row] if len(values) == len(batch) else values[start:end]
                for name, values in record["annotations"].items()
                if is_whole or len(values) == len(batch)
            }
            start = end
    note = "The batch has responses that this step did not sample. They and the tokens' annotations were left out."
    return [] if is_whole else [note]


def _group(group: _Json, title: str, decode: _Decode) -> _Json:
    prompt = group["prompt_ids"].tolist()
    prefix = group["prefix_ids"].tolist() if "prefix_ids" in group else []
    responses = [_response(response, prompt, prefix, decode) for response in group["responses"]]
    return {"title": title, "prompt": decode(tuple(prompt)), "answer": group.get("answer"), "responses": responses}


def _response(saved: _Json, prompt: list[int], prefix: list[int], decode: _Decode) -> _Json:
    """`tokens` are the model's. `context` has the text between them, each with the number of tokens before it."""
    ids, result, messages = saved["ids"].tolist(), saved["result"], [x for *_, own in saved["replies"] for x in own]
    tokens: list[str] = []
    context = [[0, decode(tuple(prefix))]] if prefix else []
    prompt = prompt + prefix
    for after, reply, _ in [*saved["replies"], (len(ids), None, None)]:
        lead = prompt[-8:]
        tokens += token_texts(lead + ids[len(tokens) : after], decode)[len(lead) :]
        if reply is not None:
            prompt = reply.tolist()
            context.append([after, decode(tuple(prompt))])
    values = {"log-prob": _numbers(saved["sampler_logprobs"])} if saved.get("on_policy", True) else {"on-policy": False}
    return {
        **_outcome(result, messages),
        "truncated": saved["truncated"],
        "discarded": "annotations" not in saved,
        "tool_errors": [excerpt(error) for error in saved["tool_errors"] if error],
        "tokens": tokens,
        "context": context,
        "values": values | {name: _numbers(own) for name, own in saved.get("annotations", {}).items()},
    }


def _numbers(values: Tensor) -> Any:
    return list(map(_number, values.tolist())) if values.dim() else _number(values.item())


def _outcome(result: _Json, messages: list[_Json]) -> _Json:
    """The fields that a record's result and a line of a log have in common."""
    calls = [call["function"] for message in messages for call in message.get("tool_calls") or ()]
    return {
        "score": _number(result["score"]),
        "is_right": result.get("correct", result["score"]) == 1,
        "status": result.get("status"),
        "extracted": excerpt(result.get("extracted")),
        "error": excerpt(result.get("error")),
        "parts": {name: _number(value) for name, value in (result.get("parts") or {}).items()},
        "tool_calls": [excerpt(f"{x['name']}({json.dumps(x['arguments'], ensure_ascii=False)})") for x in calls],
    }


# ---- samples.jsonl and eval_samples.jsonl ----


def _read_lines(path: Path, steps: set[int], budget: int) -> tuple[list[_Json], list[str]]:
    """About `budget` bytes of these steps' lines, and notes on the others. The file may be larger than the memory."""
    if not path.exists():
        return [], [f"{path.name} is missing."]
    offsets, lines, unreadable = defaultdict(list), {}, 0
    with path.open("rb") as file:
        offset = 0
        for line in itertools.takewhile(lambda line: line.endswith(b"\n"), file):
            if not (match := re.match(rb'\{"step": (\d+),', line)):
                unreadable += 1
            elif int(match[1]) in steps:
                offsets[int(match[1])].append(offset)
            offset += len(line)
        queue = [(n // _LINES_AT_ONCE, offset) for step in _spread(offsets) for n, offset in enumerate(offsets[step])]
        queue.sort(key=lambda entry: entry[0])
        tried = 0
        while tried < len(queue) and budget > 0:
            offset = file.seek(queue[tried][1])
            line, tried = file.readline(), tried + 1
            budget -= len(line)
            try:
                lines[offset] = _line(json.loads(line, parse_constant=str))
            except _DAMAGE:
                unreadable += 1
    counts = {"cannot be read": unreadable, "were left out; see --steps and --tokens": len(queue) - tried}
    notes = [f"{count} of the lines of {path.name} {fate}." for fate, count in counts.items() if count]
    return [lines[offset] for offset in sorted(lines)], notes


def _line(row: _Json) -> _Json:
    """A line as a response whose `tokens` are whole turns."""
    messages = row.get("messages") or [{"role": "assistant", "content": row["response"]}]
    turns = [place for place, message in enumerate(messages) if message["role"] == "assistant"][-row.get("turns", 1) :]
    replies = [messages[start + 1 : end] for start, end in itertools.pairwise(turns)]
    context = ["\n".join(f"{message['role']}: {message['content']}" for message in reply) for reply in replies]
    return {
        **{name: row.get(name) for name in ("step", "set", "truncated", "discarded")},
        **_outcome(row, messages[turns[0] :]),
        "prompt": str(row.get("prompt") or row["question"]),
        "answer": excerpt(row.get("answer")),
        "tool_errors": [],
        "tokens": [str(messages[place]["content"]) for place in turns],
        "context": list(enumerate(context, 1)),
        "values": {},
    }


def _group_lines(lines: Iterable[_Json], title: str) -> list[_Json]:
    groups = defaultdict(list)
    for line in lines:
        groups[str(line.pop("set") or title), line.pop("prompt"), line.pop("answer")].append(line)
    return [dict(zip(("title", "prompt", "answer"), key, strict=True), responses=own) for key, own in groups.items()]
