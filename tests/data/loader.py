"""Call the loader with flags as keywords."""

from plain_rlvr.data import problems
from plain_rlvr.data.files import Source
from plain_rlvr.data.rows import RewardNeeds
from plain_rlvr.settings import PromptArgs


def load(names, tokenizer=None, max_prompt_tokens=500, is_evaluation=False, needs_answer=True, sees_row=False, **flags):
    flag = "--eval-data" if is_evaluation else "--data"
    sources = [Source(str(name), flag, is_evaluation) for name in (names if isinstance(names, list) else [names])]
    reward = RewardNeeds(needs_answer=needs_answer, sees_row=sees_row)
    return problems.load(sources, tokenizer, PromptArgs(**flags), reward, max_prompt_tokens)
