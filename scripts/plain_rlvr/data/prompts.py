"""The tokens that the model sees for a problem: its chat template, exactly one BOS, and no more than the limit."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from plain_rlvr.data.cells import Problem, Prompt, as_messages


def encode(problem: Problem, tokenizer: Any, max_prompt_tokens: int) -> list[int]:
    """Return the ids that the model sees. A prompt over the limit is cut from the left, and keeps its BOS."""
    ids = _token_ids(problem.prompt, tokenizer, max_prompt_tokens)
    if len(ids) <= max_prompt_tokens:
        return ids
    bos = ids[:1] if ids[0] == tokenizer.bos_token_id else []
    return bos + ids[len(ids) - max_prompt_tokens + len(bos) :]


def _token_ids(prompt: Prompt, tokenizer: Any, limit: int) -> list[int]:
    """Tokenise a prompt. Far beyond `limit`, its start may be left out, which spares minutes on a huge one."""
    text = render(prompt, tokenizer)
    tail = text[-100 * (limit + 1) :]
    ids = tokenizer.encode(tail, add_special_tokens=False, verbose=False)
    if tail != text and len(ids) <= limit:
        ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    # A BOS may come from the template, the tokenizer or the data, or from several of them.
    bos = tokenizer.bos_token_id
    if bos is not None and (text.startswith(tokenizer.bos_token) or tokenizer.encode("a")[:1] == [bos]):
        return [bos, *itertools.dropwhile(lambda token: token == bos, ids)]
    return ids


def render(prompt: Prompt, tokenizer: Any) -> str:
    """Apply the chat template. With none, a lone question stays plain text and a dialogue gets role labels."""
    messages = as_messages(prompt)
    if getattr(tokenizer, "chat_template", None):
        try:
            return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except Exception as error:  # A template is a program, and may raise anything.
            roles = ", ".join(message["role"] for message in messages)
            raise SystemExit(
                f"error: the chat template of --model refuses a prompt with the roles {roles} ({error}); "
                "change those messages in the data"
            ) from None
    if len(messages) == 1:
        return messages[0]["content"] + "\n"
    return "".join(f"{message['role'].capitalize()}: {message['content']}\n\n" for message in messages) + "Assistant:"


def length_check(tokenizer: Any, limit: int) -> Callable[[Prompt], bool]:
    """Return a test for prompts over the limit. A token is at least a byte, so short ones need no tokenising."""

    @functools.cache
    def template_tokens(*roles: str) -> int:
        skeleton = [{"role": role, "content": "a"} for role in roles]
        # The slack covers tokens that split differently where the template meets real text.
        return len(_token_ids(skeleton, tokenizer, limit)) + 4 * len(roles)

    def is_long(prompt: Prompt) -> bool:
        if tokenizer is None:
            return False
        roles, size = [], 0
        for message in as_messages(prompt):
            roles.append(message["role"])
            size += len(message["content"].encode())
        return size + template_tokens(*roles) > limit and len(_token_ids(prompt, tokenizer, limit)) > limit

    return is_long
