"""Hold recorded responses to reference.py: their problems, prompts, seeds, endings, tokens and scores."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError
from torch import Tensor

from plain_rlvr.data.cells import Problem, as_messages
from plain_rlvr.model import model_files
from plain_rlvr.replay import comparison
from plain_rlvr.replay.comparison import Finding
from plain_rlvr.replay.rescoring import Case
from plain_rlvr.rollout.options import SamplingOptions
from plain_rlvr.rollout.response import Group, Response
from plain_rlvr.train.setup import Setup

_AS_WRITTEN = "{{ messages[0].content }}"  # --chat-template none
_ROUNDED_TOKENS = 256  # on so many tokens, the plain model is also run in bf16


class RolloutCheck:
    """Is shown the groups that one launch sampled, while the plain policy has the weights that sampled them."""

    def __init__(self, plain: Any, setup: Setup, launch: dict[str, Any], was_changed: bool = False) -> None:
        """`was_changed` says that a resume has let in a change of the run's data or settings."""
        self._was_changed = was_changed
        self._plain, self._task, self._settings = plain, setup.task, launch["settings"]
        self._models: dict[str, Any] = setup.models
        self._files = model_files.locate(setup.args.model)
        self._is_bf16 = launch["layout"]["compute_dtype"] == "bfloat16"
        had_vllm = launch["machine"]["gpu"] and "vllm" in launch["versions"]
        self._used_vllm = self._settings["engine"] == "vllm" or (self._settings["engine"] == "auto" and had_vllm)
        self._checked: Counter[str] = Counter()
        self._wrong: Counter[str] = Counter()
        self._sums: dict[str, float] = defaultdict(float)
        self._coincidences: list[float] = []  # for each pair in a group, the surprise of the tokens that begin both
        self._draws: set[int] = set()
        self._stops: set[int] = set()
        self.cases: list[Case] = []
        self.unchecked: dict[str, str] = {}
        """What could not be checked, and why."""

        chat = self._task.chat
        self._template_options = {"strftime_now": chat.today.strftime, **chat.kwargs}
        if chat.template != "auto":
            self._template_options["chat_template"] = _AS_WRITTEN if chat.template == "none" else chat.template
        added = self._task.tokenizer.added_tokens_decoder.values()
        tags = [x.content for x in added if x.content[0] in "<[" and x.content not in plain.THINKING_TAGS]
        self._control_tokens = [*tags, *(x.content for x in added if x.special)]

    # ---- Problems, prompts and seeds ----

    def add_drawn(self, groups: list[Group], how: SamplingOptions, count: int, before: int, after: int) -> None:
        """Check the answer to `rollout(count)`, which took the run's number of draws from `before` to `after`."""
        seed, problems = self._settings["seed"], len(self._task.train.problems) if self._task.train else 0
        draws = list(range(before, before + len(groups)))
        if self._settings["rollout_budget"]:  # groups come as they end, so each one's draw is found by its seed
            known = {self._plain.response_seed(seed, self._plain.DRAWN, draw, 0): draw for draw in range(after)}
            draws = [known.get(group[0].seed, after) for group in groups]
        is_counted = len(groups) == count and (self._settings["rollout_budget"] or after == before + count)
        for draw, group in zip(draws, groups, strict=True):
            if self._was_changed and group[0].stale_tokens:
                self.unchecked["groups that waited"] = "they may be from before a resume changed the run"
                continue
            is_new = is_counted and draw < after and draw not in self._draws
            self._draws.add(draw)
            self._count("problems", is_new and group[0].problem.id == self._plain.problem_of_draw(problems, seed, draw))
            self._add_group(group, how, self._plain.DRAWN, draw)

    def add_chosen(self, groups: list[Group], how: SamplingOptions, before: int, after: int) -> None:
        """Check the groups for problems that the script chose."""
        for place, group in enumerate(groups):
            prefix = how.prefixes[place].tolist() if how.prefixes else []
            self._count("problems", after == before + len(groups) and group[0].prefix_ids.tolist() == prefix)
            self._add_group(group, how, self._plain.CHOSEN, before + place)

    def add_evaluated(self, groups: list[Group], asked: int, has_weights: bool = True) -> None:
        """Check the groups of an evaluation set, of which the first so many problems were to be `asked`."""
        names = ("eval_samples", "temperature", "max_new_tokens", "eval_top_p")
        how = SamplingOptions(*map(self._settings.get, names))
        for place, group in enumerate(groups):
            self._count("problems", len(groups) == asked and group[0].problem.id == place)
            self._add_group(group, how, self._plain.EVALUATED, place, has_weights)

    def add_given(self, responses: Sequence[Response]) -> None:
        """Check responses that the script made from text."""
        for response in responses:
            self._check_prompt(response, self._plain.CHOSEN)
            self._add_case(response, responses)

    @torch.no_grad()
    def _add_group(self, group: Group, how: SamplingOptions, series: int, draw: int, has_weights: bool = True) -> None:
        seed = self._settings["seed"]
        if series == self._plain.EVALUATED and self._settings.get("eval_seed") is not None:
            seed = self._settings["eval_seed"]
        seeds = [self._plain.response_seed(seed, series, draw, sample) for sample in range(how.group_size)]
        self._count("seeds", [response.seed for response in group] == seeds)
        self._check_prompt(group[0], series)
        weights = self._models["policy"].samplers_weights()
        for response in group:
            self._count("endings", response.limit == how.max_new_tokens and self._ends_rightly(response))
            is_marked = response.on_policy == (how.temperature == self._settings["temperature"])
            self._count(
                "on-policy marks", is_marked and (self._settings["rollout_budget"] or not response.stale_tokens)
            )
            self._add_case(response, group, series != self._plain.EVALUATED)
            if has_weights and response.stale_tokens < len(response.ids):
                self._check_tokens(response, how, weights)
            if response.stale_tokens:
                self.unchecked["tokens of earlier steps"] = "other weights drew them"
            if response.replies:
                self.unchecked["replies"] = "tools and environments are not run again"
        if how.temperature and how.top_p == 1:
            self._coincidences += itertools.starmap(_shared_surprise, itertools.combinations(group, 2))

    def _check_prompt(self, response: Response, series: int) -> None:
        expected = self._prompt_ids(response.problem, is_loaded=series != self._plain.CHOSEN)
        if expected is None:
            self.unchecked["some prompts"] = "they hold control tokens or tool calls, or have no template to follow"
            return
        limit = self._settings["max_prompt_tokens"]
        if len(expected) > limit and self._settings["long_prompts"] == "cut" and series != self._plain.EVALUATED:
            bos = expected[:1] if expected[0] == self._task.tokenizer.bos_token_id else []
            expected = bos + expected[len(expected) - limit + len(bos) :]
        self._count("prompts", response.prompt_ids.tolist() == expected)

    def _prompt_ids(self, problem: Problem, is_loaded: bool) -> list[int] | None:
        """Tokenise a prompt plainly, if that gives what the run should have seen. A script may have made it up."""
        prompt, chat, settings = problem.prompt, problem.chat, self._settings
        instruction = settings["instruction"]
        if instruction is None and chat.template != "none":
            instruction = self._task.spec.instruction
        if is_loaded and isinstance(prompt, str) and not prompt.endswith(instruction or ""):
            prompt = f"{prompt}\n\n{instruction}"
        messages = as_messages(prompt)
        if is_loaded and settings["system_prompt"] and all(x["role"] != "system" for x in messages):
            messages = [{"role": "system", "content": settings["system_prompt"]}, *messages]
        options = self._template_options | ({"tools": problem.tools} if problem.tools else {})
        continues = chat.continues and messages[-1]["role"] == "assistant"
        if continues:
            options |= {"add_generation_prompt": False, "continue_final_message": True}
        has_template = chat.template != "none" and (chat.template != "auto" or self._task.tokenizer.chat_template)
        if not has_template and (continues or (chat.template == "none" and len(messages) > 1)):
            return None
        if any(x.get("tool_calls") or any(tag in x["content"] for tag in self._control_tokens) for x in messages):
            return None
        return self._plain.encode_prompt(self._task.tokenizer, messages, **options)

    # ---- Tokens ----

    def _stop_tokens(self) -> set[int]:
        if not self._stops:
            files, tokenizer = self._files, self._task.tokenizer
            configs = [files.saved_config, files.config(), self._models["policy"].lm.generation_config]
            try:
                self._stops = self._plain.stop_tokens(tokenizer, configs, **self._template_options)
            except TemplateError:  # it refuses the sample dialogue, and so names no end of turn
                self._stops = self._plain.stop_tokens(tokenizer, configs, chat_template=_AS_WRITTEN)
        return self._stops

    def _ends_rightly(self, response: Response) -> bool:
        """Each turn ends at its first stop token or `STOP` string. Only the last may instead reach the limit."""
        stops, strings, decode = self._stop_tokens(), self._task.turns.stop_strings, self._task.tokenizer.decode

        def has_stopped(ids: list[int]) -> bool:
            return not stops.isdisjoint(ids) or any(string in decode(ids) for string in strings)

        *earlier, last = turns = [x.tolist() for x in response.ids.tensor_split([r.after for r in response.replies])]
        length = len(response.prefix_ids) + len(response.ids) + sum(len(reply.ids) for reply in response.replies)
        if any(has_stopped(turn[:-1]) for turn in turns) or not all(map(has_stopped, earlier)):
            return False
        if not has_stopped(last):
            return response.truncated and length == response.limit
        may_be_truncated = self._task.turns.limit > 1  # by a reply that did not fit
        fits = length <= response.limit and len(turns) <= self._task.turns.limit
        return fits and (may_be_truncated or not response.truncated)

    def _check_tokens(self, response: Response, how: SamplingOptions, weights: dict[str, Tensor]) -> None:
        """Compare the tokens that the present weights drew with the plain model's distributions [T, V]."""
        policy, fresh = self._models["policy"], slice(response.stale_tokens, None)
        logprobs = (policy(response, weights) / (how.temperature or 1)).log_softmax(-1).clamp(min=-1e4)
        ids = response.ids.to(logprobs.device, torch.int64)
        taken = logprobs.gather(1, ids[:, None])[:, 0]
        probs = self._plain.nucleus(logprobs.exp(), how.top_p)
        if how.top_p == 1 or not self._used_vllm:  # vLLM's log-probs are those within the nucleus
            self._add_up("gap", (taken.cpu() - response.sampler_logprobs)[fresh].abs())
        if how.temperature:
            probs = probs / probs.sum(1, keepdim=True)
            mean = (probs * logprobs).sum(1)  # minus the entropy
            self._add_up("excess", (taken - mean)[fresh])
            self._add_up("variance", (probs * (logprobs - mean[:, None]).square()).sum(1)[fresh])
        if not how.temperature:
            self._add_up("redrawn", (logprobs.argmax(1) != ids)[fresh])
        elif not self._used_vllm:  # which has random numbers of its own
            self._add_up(
                "redrawn", (self._plain.draw_tokens(probs, np.random.default_rng(response.seed)) != ids)[fresh]
            )
        if self._is_bf16 and self._checked["rounding"] < _ROUNDED_TOKENS:
            logits = policy(response, {name: x.bfloat16() for name, x in weights.items()}).float() / (
                how.temperature or 1
            )
            self._add_up("rounding", (logits.log_softmax(-1).gather(1, ids[:, None])[:, 0] - taken).abs())

    # ---- Scores ----

    def _add_case(self, response: Response, group: Sequence[Response], is_trained_on: bool = True) -> None:
        """Decode a response for `rescoring`. One on which the reward failed must instead rank last in training."""
        if response.has_failed:
            self.unchecked["failed scores"] = "the reward raised, died or timed out on them"
            if is_trained_on:
                self._count("rank of failures", response.score <= min(x.score for x in group))
            return
        problem, replies, start = response.problem, response.replies, ""
        messages = list(as_messages(problem.prompt))
        if problem.chat.continues and messages[-1]["role"] == "assistant" and messages[-1]["content"]:
            start = messages.pop()["content"]
        before, ids = response.prompt_ids, torch.cat([response.prefix_ids, response.ids])
        if replies:
            before, ids, start = replies[-1].ids, response.ids[replies[-1].after :], ""
        text = self._plain.decode_turn(self._task.tokenizer, before.tolist(), ids.tolist(), self._stop_tokens(), start)
        messages += [*(x for reply in replies for x in reply.messages), {"role": "assistant", "content": text}]
        given = {"answer": problem.answer, "row": problem.row, "prompt": problem.question, "messages": messages}
        self.cases.append(given | {"recorded": [response.score, response.correct, response.extracted]})

    # ---- The verdict ----

    def findings(self) -> Iterator[Finding]:
        checked, sums = self._checked, self._sums
        for stage in ("problems", "prompts", "seeds", "endings", "on-policy marks", "rank of failures"):
            if checked[stage]:
                yield comparison.count(stage, self._wrong[stage], checked[stage])
        rounding = sums["rounding"] / checked["rounding"] if checked["rounding"] else 0.0
        if tokens := checked["gap"]:
            yield comparison.logprob_gap(sums["gap"] / tokens, rounding, tokens)
        if tokens := checked["redrawn"]:
            yield comparison.redrawn(int(sums["redrawn"]), rounding, tokens)
        if tokens := checked["excess"]:
            yield comparison.surprise(sums["excess"], sums["variance"], rounding, tokens)
        if pairs := len(self._coincidences):
            yield comparison.coincidence(max(self._coincidences), pairs)

    def _count(self, stage: str, is_right: object) -> None:
        self._checked[stage] += 1
        self._wrong[stage] += not is_right

    def _add_up(self, name: str, per_token: Tensor) -> None:
        self._checked[name] += len(per_token)
        self._sums[name] += float(per_token.sum())


def _shared_surprise(first: Response, second: Response) -> float:
    """Return minus the log-prob of the tokens with which both begin. Above x, that has a chance of at most e^−x."""
    length = min(len(first.ids), len(second.ids))
    shared = int((first.ids[:length] == second.ids[:length]).cumprod(0).sum())
    return min(abs(float(response.sampler_logprobs[:shared].sum())) for response in (first, second))
