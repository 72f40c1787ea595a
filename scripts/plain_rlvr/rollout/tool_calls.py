"""Find the tool calls in a turn of the model. Whatever the model wrote, a call is either whole or reported."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from plain_rlvr.console import require, user_error
from plain_rlvr.data import prompts
from plain_rlvr.data.cells import ChatFormat
from plain_rlvr.data.templates import read_template
from plain_rlvr.rollout.call_forms import FORMS

_FORM = '{"name": ..., "arguments": {...}}'
_SAMPLE = {"name": "sample_tool", "arguments": {"number": 7, "words": "a b"}}
_TYPES = {"number": {"type": "integer", "description": "Any."}, "words": {"type": "string", "description": "Any."}}
_SCHEMA = {"name": "sample_tool", "description": "A tool.", "parameters": {"type": "object", "properties": _TYPES}}


def reader(tokenizer: Any, chat: ChatFormat, file: str | None) -> Callable[[str, str, Any], list[dict[str, Any]]]:
    """`parse` with the first form that reads the chat template's own call: the file's, the tokenizer's or ours."""
    known = [getattr(tokenizer, "response_template", None) or {}, *FORMS]
    forms = [_read_form(file)] if file else [form for form in known if "tool_calls" in form.get("fields", ())]
    schemas = [{"type": "function", "function": _SCHEMA}]
    before, turn = _sample_turn(tokenizer, chat, schemas)
    if "sample_tool" not in turn:  # the template writes no calls
        return functools.partial(parse, forms[0])
    for form in forms:
        with contextlib.suppress(ValueError):
            if [call["function"] for call in parse(form, turn, before, schemas)] == [_SAMPLE]:
                return functools.partial(parse, form)
    problem = f"--response-template {file} does not read" if file else "no built-in form reads"
    advice = "correct it" if file else "describe it in a file, and name that with --response-template"
    raise user_error(f"{problem} this tool call of the chat template: {turn[-400:]!r}; {advice}")


def parse(form: dict[str, Any], turn: str, before: str, schemas: list[dict[str, Any]] | None) -> list[dict[str, Any]]:
    """The calls in transformers' chat format. If one is malformed, raise a ValueError that is meant for the model.

    `turn` and the text `before` it have their special tokens. Calls within the model's thinking do not count.
    """
    try:
        parser = ResponseParser(form, prefix=before, tools=schemas)
        close = form["fields"]["tool_calls"].get("close")
        # The parser would let the turn's end close a call. The space has it open one that begins at the very end.
        for event in parser.feed(f"{turn} " if close else turn)[-1:]:
            if close and event["field"] == "tool_calls" and event["type"] != "region_close":
                raise ValueError(f"{close if isinstance(close, str) else close[-1]} is missing")
        message, _ = parser.finalize()
        if "malformed" in message:
            raise ValueError("its name or its arguments are not written as they must be")
        found = message.get("tool_calls") or []
        calls = [json.loads(x, strict=False) if isinstance(x, str) else x.get("function", x) for x in found]
        return [{"type": "function", "function": _checked(call)} for call in calls]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(f"the tool call is malformed: {str(error)[:200]}") from None


def _checked(call: Any) -> dict[str, Any]:
    name, arguments = (call.get("name"), call.get("arguments", {})) if isinstance(call, dict) else (None, None)
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError(f"it must have the form {_FORM}")
    return {"name": name, "arguments": arguments}


def _read_form(file: str) -> dict[str, Any]:
    try:
        form = json.loads(read_template(file, "--response-template"))
        ResponseParser(form, prefix="")
    except (ValueError, TypeError) as error:
        raise user_error(f"--response-template {file} is not valid ({error}); correct it") from None
    require("tool_calls" in form["fields"], f"--response-template {file} has no field tool_calls; add one")
    return form


def _sample_turn(tokenizer: Any, chat: ChatFormat, schemas: list[dict[str, Any]]) -> tuple[str, str]:
    """The text that opens a turn of the model, and a turn with one call, as the chat template writes them."""
    question, call = prompts.fit_arguments(prompts.dialogue_with_call(_SAMPLE), tokenizer, chat)
    write = functools.partial(prompts.try_template, tokenizer=tokenizer, chat=chat, tools=schemas)
    texts = write([question], add_generation_prompt=True), write([question, call])
    prompt, whole = (text.rpartition(question["content"])[2] for text in texts)
    before = re.sub(r"[<\[][^<>\[\]]*\Z", "", os.path.commonprefix([prompt, whole]))  # the two may part within a tag
    return before, whole.removeprefix(before)
