"""Work that a real run does once, and that the tests would repeat for each of a thousand tiny runs."""

import functools
import importlib.metadata
import os
import threading
from pathlib import Path

import transformers

from plain_rlvr import source_code
from plain_rlvr.rewards.pool import Pool
from plain_rlvr.rollout import task


def take():
    """Keep only answers that cannot change while the tests run. Files are still read and hashed for every run."""
    importlib.metadata.version = functools.cache(importlib.metadata.version)
    # transformers formats each config that it loads as JSON, for a log line that is not shown.
    transformers.PreTrainedConfig.__repr__ = transformers.GenerationConfig.__repr__ = object.__repr__
    os.fsync = lambda descriptor: None  # it matters only if the machine stops, and tests kill only processes

    git, checkout = source_code._git, source_code.COMMANDS
    git_once = functools.cache(git)  # a test that edits a checkout makes its own, and points COMMANDS at that
    source_code._git = lambda *words: (git_once if checkout == source_code.COMMANDS else git)(*words)

    imported = source_code._imported
    source_code._imported = functools.cache(lambda name, source: list(imported(name, source)))


def keep_the_workers_of(stateless_reward):
    """Let runs whose reward.py has this very text share its workers. Any other reward starts and ends its own."""

    class KeptPool(Pool):
        def close(self):
            """A worker ends by itself once its pool is dropped, or this process ends."""

    @functools.lru_cache(maxsize=1)
    def kept(process, folder, workers, timeout, uses_tools):
        return KeptPool("reward.py", workers, timeout, None, uses_tools)

    def start(reward, workers, timeout, cancelled, uses_tools):
        if reward != "reward.py" or not os.path.isfile(reward) or Path(reward).read_text() != stateless_reward:
            return Pool(reward, workers, timeout, cancelled, uses_tools)
        pool = kept(os.getpid(), os.getcwd(), workers, timeout, uses_tools)
        pool._cancelled = cancelled or threading.Event()
        return pool

    task.Pool = start
