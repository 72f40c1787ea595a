"""The tokens that the model sees for a problem: one chat template, one BOS, and no control token from a question."""

import functools
import itertools
import json
import re
from collections.abc import Callable
from datetime import date
from typing import Any

from plain_rlvr.console import require, user_error
from plain_rlvr.data.cells import ChatFormat, Problem, Prompt, as_messages, map_arguments
from plain_rlvr.data.templates import read_template

THINKING_TAGS = {"<think>": "<think>", "</think>": "</think>", "[THINK]": "<think>", "[/THINK]": "</think>"}
"""Each model's spelling, and the one that rewards see."""
_MARK = "\ufdd0"  # a noncharacter. Inside a special token's text, it keeps the tokenizer from finding that token.
_BREAK = "\ufdd1"  # likewise for other added tokens, which stay text only if they are tokenised in two parts
_OWN_WORDS = "\ufdd2"  # stands for what the model wrote


def chat_format(template: str, kwargs: str, continues: bool, day: str | None = None) -> ChatFormat:
    """Read --chat-template, --chat-template-kwargs, --continue-final-message and --template-date."""
    try:
        today = date.fromisoformat(day) if day else date.today()
    except ValueError:
        raise user_error(f"--template-date {day} is not a day such as 2025-03-17") from None
    try:
        variables = json.loads(kwargs or "{}")
    except ValueError:
        variables = None
    example = """'{"enable_thinking": false}'"""
    require(isinstance(variables, dict), f"--chat-template-kwargs {kwargs} is not a JSON object such as {example}")
    text = template if template in ("auto", "none") else read_template(template, "--chat-template")
    require(text.strip(), f"--chat-template {template} is empty")
    return ChatFormat(text, variables, continues, today)


def encode(problem: Problem, tokenizer: Any, max_prompt_tokens: int) -> list[int]:
    """Return the ids that the model sees. A prompt over the limit is truncated from the left, and keeps its BOS."""
    ids = _token_ids(problem, tokenizer, max_prompt_tokens)
    if len(ids) <= max_prompt_tokens:
        return ids
    bos = ids[:1] if ids[0] == tokenizer.bos_token_id else []
    return bos + ids[len(ids) - max_prompt_tokens + len(bos) :]


def render(problem: Problem, tokenizer: Any) -> str:
    """The prompt as text. Without a template, a lone question stays plain and a dialogue gets role labels."""
    messages, chat = as_messages(problem.prompt), problem.chat
    if len(messages) == 1 and (chat.template == "none" or is_templated(messages[0]["content"], tokenizer, chat)):
        return messages[0]["content"]
    if tokenizer is not None and chat.template != "none":
        messages = [{**message, "content": _mark_control_tokens(message, tokenizer, chat)} for message in messages]
    continues = messages[-1]["role"] == "assistant" and chat.continues
    if _has_template(tokenizer, chat):
        options = {"add_generation_prompt": not continues, "continue_final_message": continues}
        messages = fit_arguments(messages, tokenizer, chat)
        return _apply_template(messages, tokenizer, chat, tools=problem.tools, **options)
    if len(messages) == 1:
        bos, text = getattr(tokenizer, "bos_token", None) or "", messages[0]["content"]
        return f"{bos}{text.removeprefix(_marked(bos))}\n" if bos and text.startswith(_marked(bos)) else f"{text}\n"
    dialogue = "\n\n".join(f"{message['role'].capitalize()}: {message['content']}" for message in messages)
    return dialogue if continues else f"{dialogue}\n\nAssistant:"


def encode_reply(
    messages: list[dict[str, Any]], tokenizer: Any, chat: ChatFormat, stop_ids: list[int], room: int, last_id: int
) -> list[int] | None:
    """The ids between the model's `last_id` and its next turn, or None if they take `room` tokens or more.

    Some templates rewrite earlier turns, so the messages are rendered after a fixed short dialogue, not the real one.
    """
    added = [token.content for token in tokenizer.added_tokens_decoder.values() if not token.special]
    tags = re.compile("|".join(re.escape(token) for token in added if token[0] in "<[") or "(?!)")
    texts = [tags.sub(lambda tag: tag[0][0] + _BREAK + tag[0][1:], x["content"]) for x in messages]
    messages = [{**x, "content": text.replace(_OWN_WORDS, "")} for x, text in zip(messages, texts, strict=True)]
    if chat.template == "none":
        text = "".join(_mark_control_tokens(message, tokenizer, chat) for message in messages)
    else:
        text = _after_a_turn(messages, tokenizer, chat)
    stops = re.compile("|".join(map(re.escape, filter(None, tokenizer.convert_ids_to_tokens(stop_ids)))) or "(?!)")
    start, skipped = 0, 0
    if stop := stops.search(text):
        # The model's stop token stands for the template's. But after a STOP string there is none, and where a template
        # ends no turn, as GLM's, its stop token is the reply's role.
        ends_turns = stops.search(_sample_dialogue(["user", "assistant"], tokenizer, chat).rpartition("'s words")[2])
        is_written = last_id in stop_ids if ends_turns else last_id == tokenizer.convert_tokens_to_ids(stop[0])
        start, skipped = stop.start(), int(is_written)
    for end in (100 * (room + 1), None):  # of a huge reply, the start is enough to know that it does not fit
        # The stop token is tokenised too and then dropped, since a tokenizer may treat the start of a text specially.
        ids = _tokenise(text[start:][:end], tokenizer)[skipped:]
        if len(ids) >= room:
            return None
    return ids


def encode_own_words(text: str, tokenizer: Any, chat: ChatFormat) -> list[int]:
    """Text that stands in the model's own turn. Its thinking tags become tokens, and other control tokens stay text."""
    return _tokenise(_mark_control_tokens({"role": "assistant", "content": text}, tokenizer, chat), tokenizer)


def _after_a_turn(messages: list[dict[str, Any]], tokenizer: Any, chat: ChatFormat) -> str:
    """All that the template writes after the last words of a made-up turn of the model, which the messages answer."""
    starts = [[{"role": "user", "content": "Hello."}, {"role": "assistant", "content": _OWN_WORDS}]]
    if messages[0]["role"] == "tool":  # some templates show a tool's output only after a call, and others show no calls
        function = {"name": messages[0].get("name", "tool"), "arguments": {"text": _OWN_WORDS}}
        starts.insert(0, dialogue_with_call(function))
        messages = [{"tool_call_id": f"call{index:05}", **message} for index, message in enumerate(messages)]
    for start in starts:
        if text := render(Problem([*start, *messages], None, {}, chat), tokenizer).partition(_OWN_WORDS)[2]:
            break
    return text


def dialogue_with_call(function: dict[str, Any]) -> list[dict[str, Any]]:
    calls = [{"type": "function", "id": "call00000", "function": function}]
    return [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "", "tool_calls": calls}]


def fit_arguments(messages: list[dict[str, Any]], tokenizer: Any, chat: ChatFormat) -> list[dict[str, Any]]:
    """Most templates take a call's arguments as a dict. Others, such as DeepSeek's, get them as JSON text."""
    if not any(message.get("tool_calls") for message in messages) or not _needs_text_arguments(tokenizer, chat):
        return messages
    return [map_arguments(x, dict, functools.partial(json.dumps, ensure_ascii=False)) for x in messages]


@functools.lru_cache(maxsize=8)
def _needs_text_arguments(tokenizer: Any, chat: ChatFormat) -> bool:
    dialogues = (dialogue_with_call({"name": "tool", "arguments": given}) for given in ({"a": 1}, '{"a": 1}'))
    from_dict, from_text = (try_template(dialogue, tokenizer, chat) for dialogue in dialogues)
    return '{"a": 1}' in from_text and (not from_dict or "{'a': 1}" in from_dict)


def is_templated(text: str, tokenizer: Any, chat: ChatFormat) -> bool:
    """Whether a text begins as the chat template begins a dialogue."""
    return text.lstrip().startswith(turn_markers(tokenizer, chat))


@functools.lru_cache(maxsize=8)
def turn_markers(tokenizer: Any, chat: ChatFormat) -> tuple[str, ...]:
    """The added tokens with which the template's dialogues begin, with and without a BOS before them."""
    markers, bos = [], getattr(tokenizer, "bos_token", None) or ""
    for roles in (["user"], ["system", "user"]):
        text = _sample_dialogue(roles, tokenizer, chat)
        markers.append(
            text and (_added_token_at(text.removeprefix(bos), tokenizer) or _added_token_at(text, tokenizer))
        )
    return tuple(start + marker for marker in markers if marker for start in ("", bos))


def end_of_turn(tokenizer: Any, chat: ChatFormat) -> list[int]:
    """The added token, if any, with which the template ends the model's turn."""
    text = _sample_dialogue(["user", "assistant"], tokenizer, chat)
    token = _added_token_at(text.rpartition("assistant's words")[2], tokenizer) if "assistant's words" in text else ""
    return [tokenizer.convert_tokens_to_ids(token)] if token else []


def length_check(tokenizer: Any, limit: int, chat: ChatFormat) -> Callable[[Problem], bool]:
    """Return a test for prompts over the limit. A token is at least a byte, so short ones need no tokenising."""

    @functools.cache
    def template_tokens(*roles: str) -> int:
        skeleton: Prompt = [{"role": role, "content": "a"} for role in roles]
        # The slack covers tokens that split differently where the template meets real text.
        return len(_token_ids(Problem(skeleton, None, {}, chat), tokenizer, limit)) + 4 * len(roles)

    def is_long(problem: Problem) -> bool:
        roles, size = [], limit if problem.tools else 0
        for message in as_messages(problem.prompt):
            roles.append(message["role"])
            text = message["content"]
            size += limit if len(message) > 2 else len(text if text.isascii() else text.encode())  # > 2: tool calls
        return size + template_tokens(*roles) > limit and len(_token_ids(problem, tokenizer, limit)) > limit

    return is_long if tokenizer is not None else lambda problem: False


def _token_ids(problem: Problem, tokenizer: Any, limit: int) -> list[int]:
    """Tokenise a prompt. Far beyond `limit`, its start may be left out, which spares minutes on a huge one."""
    text = render(problem, tokenizer)
    tail = text[-100 * (limit + 1) :]
    ids = _tokenise(tail, tokenizer)
    if tail != text and len(ids) <= limit:
        ids = _tokenise(text, tokenizer)
    # A BOS may come from the template, the tokenizer or the data, or from several of them.
    bos = tokenizer.bos_token_id
    if bos is not None and (text.startswith(tokenizer.bos_token) or tokenizer.encode("a")[:1] == [bos]):
        return [bos, *itertools.dropwhile(lambda token: token == bos, ids)]
    return ids


def _tokenise(text: str, tokenizer: Any) -> list[int]:
    """Special tokens become their ids, but those that bear the mark are spelled out as ordinary text."""
    pieces = _special_tokens(tokenizer).split(text) if _MARK in text else [text]
    pieces = [part for piece in pieces for part in piece.split(_BREAK)]
    plain = functools.partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    return [token for piece in pieces for token in plain(piece.replace(_MARK, ""), split_special_tokens=_MARK in piece)]


def _mark_control_tokens(message: dict[str, str], tokenizer: Any, chat: ChatFormat) -> str:
    """Only the model's own turns may hold special tokens, and only its thinking tags."""
    kept = THINKING_TAGS if message["role"] == "assistant" else ()
    pieces = _special_tokens(tokenizer).split(message["content"])
    pieces[1::2] = [token if token in kept else _marked(token) for token in pieces[1::2]]
    text = "".join(pieces)
    for token in _plain_turn_tokens(tokenizer, chat):
        text = text.replace(token, token[0] + _BREAK + token[1:])
    return text


@functools.lru_cache(maxsize=8)
def _plain_turn_tokens(tokenizer: Any, chat: ChatFormat) -> list[str]:
    """Added tokens that the template builds turns from, although they are not marked as special."""
    dialogue = _sample_dialogue(["user", "assistant", "user"], tokenizer, chat)
    added = [token.content for token in tokenizer.added_tokens_decoder.values() if not token.special]
    return [token for token in added if token in dialogue and token[0] in "<[" and token not in THINKING_TAGS]


def _marked(token: str) -> str:
    return token[0] + _MARK + token[1:]


@functools.lru_cache(maxsize=8)
def _special_tokens(tokenizer: Any) -> re.Pattern:
    tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")


def _added_token_at(text: str, tokenizer: Any) -> str:
    found = [token for token in tokenizer.get_added_vocab() if token.strip() and text.lstrip().startswith(token)]
    return max(found, key=len, default="")


def _has_template(tokenizer: Any, chat: ChatFormat) -> bool:
    if tokenizer is None or chat.template == "none":
        return False
    return chat.template != "auto" or bool(getattr(tokenizer, "chat_template", None))


def _sample_dialogue(roles: list[str], tokenizer: Any, chat: ChatFormat) -> str:
    return try_template([{"role": role, "content": f"{role}'s words"} for role in roles], tokenizer, chat)


def try_template(messages: list[dict[str, Any]], tokenizer: Any, chat: ChatFormat, **options: Any) -> str:
    """How the template writes made-up messages. Empty if it refuses them, or if there is no template."""
    try:
        return _apply_template(messages, tokenizer, chat, **options) if _has_template(tokenizer, chat) else ""
    except SystemExit:
        return ""


def _apply_template(messages: list[dict[str, str]], tokenizer: Any, chat: ChatFormat, **options: Any) -> str:
    template = None if chat.template == "auto" else chat.template
    try:
        options = {name: value for name, value in options.items() if value is not None}
        variables = {"strftime_now": chat.today.strftime} | chat.kwargs | options
        return tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **variables)
    except Exception as error:  # A template is a program, and may raise anything.
        roles = ", ".join(message["role"] for message in messages)
        problem = f"the chat template refuses a prompt with the roles {roles} ({str(error)[:300]})"
        raise user_error(f"{problem}; change those messages, --system-prompt or --chat-template") from None
