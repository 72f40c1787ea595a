"""The tokens that the model sees for a problem: one chat template, one BOS, and no control token from a question."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable
from datetime import date
from typing import Any

from plain_rlvr.console import require, user_error
from plain_rlvr.data.cells import ChatFormat, Problem, Prompt, as_messages, map_arguments
from plain_rlvr.data.templates import read_template
from plain_rlvr.settings import PromptArgs

THINKING_TAGS = {"<think>": "<think>", "</think>": "</think>", "[THINK]": "<think>", "[/THINK]": "</think>"}
"""Each model's spelling, and the one that rewards see."""
_MARK = "\ufdd0"  # a noncharacter. Inside a special token's text, it keeps the tokenizer from finding that token.
_BREAK = "\ufdd1"  # likewise for other added tokens, which stay text only if they are tokenised in two parts
_MODEL_WORDS = "\ufdd2"  # stands for what the model wrote


def chat_format(args: PromptArgs) -> ChatFormat:
    """Read --chat-template, --chat-template-kwargs, --continue-final-message and --template-date."""
    template, kwargs, day = args.chat_template, args.chat_template_kwargs, args.template_date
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
    return ChatFormat(text, variables, args.continue_final_message, today)


def encode(problem: Problem, tokenizer: Any, max_prompt_tokens: int) -> list[int]:
    """Return the ids that the model sees. A prompt over the limit is truncated from the left, and keeps its BOS."""
    ids = _token_ids(problem, tokenizer, max_prompt_tokens)
    if len(ids) <= max_prompt_tokens:
        return ids
    bos = ids[:1] if ids[0] == tokenizer.bos_token_id else []
    return bos + ids[len(ids) - max_prompt_tokens + len(bos) :]


def render(problem: Problem, tokenizer: Any) -> str:
    """Write the prompt as text. Without a template, a lone question stays plain and a dialogue gets role labels."""
    messages, chat = as_messages(problem.prompt), problem.chat
    first = messages[0]["content"]
    if len(messages) == 1 and (chat.template == "none" or first.lstrip().startswith(turn_markers(tokenizer, chat))):
        return first
    if tokenizer is not None and chat.template != "none":
        messages = [{**message, "content": _mark_control_tokens(message, tokenizer, chat)} for message in messages]
    continues = messages[-1]["role"] == "assistant" and chat.continues
    if _has_template(tokenizer, chat):
        options = {"add_generation_prompt": not continues, "continue_final_message": continues}
        messages = fit_arguments(messages, tokenizer, chat)
        return _apply_template(messages, tokenizer, chat, tools=problem.tools, **options)
    if len(messages) == 1:
        text, bos = messages[0]["content"], getattr(tokenizer, "bos_token", None)
        if bos and text.startswith(_marked(bos)):  # a BOS that begins the question stays a BOS
            text = bos + text.removeprefix(_marked(bos))
        return f"{text}\n"
    dialogue = "\n\n".join(f"{message['role'].capitalize()}: {message['content']}" for message in messages)
    return dialogue if continues else f"{dialogue}\n\nAssistant:"


def encode_reply(
    messages: list[dict[str, Any]], tokenizer: Any, chat: ChatFormat, stop_ids: list[int], room: int, last_id: int
) -> list[int] | None:
    """Return the ids between the model's `last_id` and its next turn, or None if they take `room` tokens or more.

    Some templates rewrite earlier turns, so the messages are rendered after a fixed short dialogue, not the real one.
    """
    tags = _any_of(_plain_tags(tokenizer))
    messages = [dict(message) for message in messages]
    for message in messages:
        content = tags.sub(lambda tag: _marked(tag[0], _BREAK), message["content"])
        message["content"] = content.replace(_MODEL_WORDS, "")
    if chat.template == "none":
        text = "".join(_mark_control_tokens(message, tokenizer, chat) for message in messages)
    else:
        text = _after_a_turn(messages, tokenizer, chat)
    stops = _any_of(token for token in tokenizer.convert_ids_to_tokens(stop_ids) if token)
    start, skipped = 0, 0
    if stop := stops.search(text):
        # If the model wrote a stop token, the template's is skipped. After a STOP string it wrote none.
        sample = _sample_dialogue(["user", "assistant"], tokenizer, chat)
        if stops.search(sample.rpartition("'s words")[2]):
            is_written = last_id in stop_ids
        else:  # GLM's template ends no turn, and its stop token is the role of the reply
            is_written = last_id == tokenizer.convert_tokens_to_ids(stop[0])
        start, skipped = stop.start(), int(is_written)
    for end in (100 * (room + 1), None):  # of a huge reply, the start is enough to know that it does not fit
        # The stop token is tokenised too and then dropped, since a tokenizer may treat the start of a text specially.
        ids = _tokenise(text[start:][:end], tokenizer)[skipped:]
        if len(ids) >= room:
            return None
    return ids


def encode_own_words(text: str, tokenizer: Any, chat: ChatFormat) -> list[int]:
    """Tokenise text for the model's turn. Thinking tags become tokens, and other control tokens stay text."""
    return _tokenise(_mark_control_tokens({"role": "assistant", "content": text}, tokenizer, chat), tokenizer)


def _after_a_turn(messages: list[dict[str, Any]], tokenizer: Any, chat: ChatFormat) -> str:
    """Render `messages` after a made-up turn of the model, and return all that follows that turn's words."""
    starts = [[{"role": "user", "content": "Hello."}, {"role": "assistant", "content": _MODEL_WORDS}]]
    if messages[0]["role"] == "tool":  # some templates show a tool's output only after a call, and others show no calls
        function = {"name": messages[0].get("name", "tool"), "arguments": {"text": _MODEL_WORDS}}
        starts.insert(0, dialogue_with_call(function))
        messages = [{"tool_call_id": f"call{index:05}", **message} for index, message in enumerate(messages)]
    for start in starts:
        dialogue = render(Problem([*start, *messages], None, {}, chat), tokenizer)
        if text := dialogue.partition(_MODEL_WORDS)[2]:
            break
    return text


def dialogue_with_call(function: dict[str, Any]) -> list[dict[str, Any]]:
    calls = [{"type": "function", "id": "call00000", "function": function}]
    return [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "", "tool_calls": calls}]


def fit_arguments(messages: list[dict[str, Any]], tokenizer: Any, chat: ChatFormat) -> list[dict[str, Any]]:
    """Give tool calls' arguments as JSON text to a template that needs it, such as DeepSeek's. Most take a dict."""
    if not any(message.get("tool_calls") for message in messages) or not _needs_text_arguments(tokenizer, chat):
        return messages
    to_text = functools.partial(json.dumps, ensure_ascii=False)
    return [map_arguments(message, dict, to_text) for message in messages]


@functools.lru_cache(maxsize=8)
def _needs_text_arguments(tokenizer: Any, chat: ChatFormat) -> bool:
    from_dict = try_template(dialogue_with_call({"name": "tool", "arguments": {"a": 1}}), tokenizer, chat)
    from_text = try_template(dialogue_with_call({"name": "tool", "arguments": '{"a": 1}'}), tokenizer, chat)
    return '{"a": 1}' in from_text and (not from_dict or "{'a': 1}" in from_dict)


@functools.lru_cache(maxsize=8)
def turn_markers(tokenizer: Any, chat: ChatFormat) -> tuple[str, ...]:
    """Find the added tokens that begin the template's dialogues, with and without a BOS before them."""
    bos = getattr(tokenizer, "bos_token", None) or ""
    markers = []
    for roles in (["user"], ["system", "user"]):
        text = _sample_dialogue(roles, tokenizer, chat)
        if marker := _added_token_at(text.removeprefix(bos), tokenizer) or _added_token_at(text, tokenizer):
            markers += [marker, bos + marker]
    return tuple(markers)


def end_of_turn(tokenizer: Any, chat: ChatFormat) -> list[int]:
    """Find the added token, if any, with which the template ends the model's turn."""
    _, words, ending = _sample_dialogue(["user", "assistant"], tokenizer, chat).rpartition("assistant's words")
    token = _added_token_at(ending, tokenizer) if words else ""
    return [tokenizer.convert_tokens_to_ids(token)] if token else []


def length_check(tokenizer: Any, limit: int, chat: ChatFormat) -> Callable[[Problem], bool]:
    """Return a test for prompts over the limit. A token is at least a byte, so short ones need no tokenising."""

    @functools.cache
    def template_tokens(*roles: str) -> int:
        skeleton: Prompt = [{"role": role, "content": "a"} for role in roles]
        # The slack covers tokens that split differently where the template meets real text.
        return len(_token_ids(Problem(skeleton, None, {}, chat), tokenizer, limit)) + 4 * len(roles)

    def is_long(problem: Problem) -> bool:
        roles = []
        most_tokens = limit if problem.tools else 0  # only tokenising tells the size of tools and tool calls
        for message in as_messages(problem.prompt):
            roles.append(message["role"])
            most_tokens += limit if len(message) > 2 else len(message["content"].encode())
        return most_tokens + template_tokens(*roles) > limit and len(_token_ids(problem, tokenizer, limit)) > limit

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
    """Turn special tokens into their ids, but spell out as ordinary text those that bear `_MARK` or `_BREAK`."""
    pieces = _special_tokens(tokenizer).split(text) if _MARK in text else [text]
    encode_part = functools.partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    ids = []
    for piece in pieces:
        for part in piece.split(_BREAK):
            ids += encode_part(part.replace(_MARK, ""), split_special_tokens=_MARK in part)
    return ids


def _mark_control_tokens(message: dict[str, str], tokenizer: Any, chat: ChatFormat) -> str:
    """Mark the control tokens in a message, so that they stay text. The model's own turns keep their thinking tags."""
    kept = THINKING_TAGS if message["role"] == "assistant" else ()
    pieces = _special_tokens(tokenizer).split(message["content"])
    pieces[1::2] = [token if token in kept else _marked(token) for token in pieces[1::2]]
    text = "".join(pieces)
    for token in _plain_turn_tokens(tokenizer, chat):
        text = text.replace(token, _marked(token, _BREAK))
    return text


@functools.lru_cache(maxsize=8)
def _plain_turn_tokens(tokenizer: Any, chat: ChatFormat) -> list[str]:
    """List the tags that the template builds turns from, although they are not marked as special."""
    dialogue = _sample_dialogue(["user", "assistant", "user"], tokenizer, chat)
    return [tag for tag in _plain_tags(tokenizer) if tag in dialogue and tag not in THINKING_TAGS]


def _plain_tags(tokenizer: Any) -> list[str]:
    """List the added tokens that look like tags, such as `<tool_call>`, but are not marked as special."""
    added = tokenizer.added_tokens_decoder.values()
    return [token.content for token in added if not token.special and token.content[0] in "<["]


def _marked(token: str, mark: str = _MARK) -> str:
    return token[0] + mark + token[1:]


def _any_of(texts: Iterable[str]) -> re.Pattern:
    pattern = "|".join(map(re.escape, texts)) or "(?!)"  # with no texts, it never matches
    return re.compile(f"({pattern})")


@functools.lru_cache(maxsize=8)
def _special_tokens(tokenizer: Any) -> re.Pattern:
    tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return _any_of(sorted(tokens, key=len, reverse=True))


def _added_token_at(text: str, tokenizer: Any) -> str:
    """Return the longest added token that begins `text`, or ""."""
    tokens = tokenizer.get_added_vocab() if text else ()
    found = [token for token in tokens if token.strip() and text.lstrip().startswith(token)]
    return max(found, key=len, default="")


def _has_template(tokenizer: Any, chat: ChatFormat) -> bool:
    if tokenizer is None or chat.template == "none":
        return False
    return chat.template != "auto" or bool(getattr(tokenizer, "chat_template", None))


def _sample_dialogue(roles: list[str], tokenizer: Any, chat: ChatFormat) -> str:
    return try_template([{"role": role, "content": f"{role}'s words"} for role in roles], tokenizer, chat)


def try_template(messages: list[dict[str, Any]], tokenizer: Any, chat: ChatFormat, **options: Any) -> str:
    """Render made-up messages. The text is empty if the template refuses them, or if there is no template."""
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
