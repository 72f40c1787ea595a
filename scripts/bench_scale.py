"""Measure the parts whose cost grows with the papers' lengths and batches. It needs no download and no GPU.

python scripts/bench_scale.py gae|long-response|batch
"""

import functools
import itertools
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import torch
import transformers

from plain_rlvr import forward, packing
from plain_rlvr.ranks import Ranks
from plain_rlvr.reward_worker import Result

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import common
import dapo

_LIMIT = 20_480
_PROMPTS = 512


@contextmanager
def _measured(label: str) -> Iterator[None]:
    """Print a block's seconds, and how far resident memory rose in it."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    began = time.perf_counter()
    yield
    done.set()
    print(f"{label}: {time.perf_counter() - began:.3f} s, {(max(sizes) - sizes[0]) / 1e9:.2f} GB more", flush=True)


def gae() -> None:
    """common.gae against a loop over token positions that handles all 8 responses at once."""
    rewards, values, lam = torch.randn(8, _LIMIT) / 100, torch.randn(8, _LIMIT), torch.linspace(0.9, 1, 8)
    with _measured("a loop over tokens"):
        columns, next_value, advantage = [], torch.zeros(8), torch.zeros(8)
        for t in reversed(range(_LIMIT)):
            advantage = rewards[:, t] + next_value - values[:, t] + lam * advantage
            next_value = values[:, t]
            columns.append(advantage)
    with _measured("common.gae"):
        found = common.gae(rewards.flatten(), values.flatten(), torch.full((8,), _LIMIT), 1.0, lam)
    print(f"largest difference: {(found - torch.stack(columns[::-1], dim=1).flatten()).abs().max():.1e}")


def long_response() -> None:
    """Log-probs, entropy and the backward pass of both, for one full-length response and Qwen's vocabulary."""
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Qwen2Config(vocab_size=152_064, num_hidden_layers=1, **shape)
    network = forward.Network(transformers.AutoModelForCausalLM.from_config(config), None, 1.0, torch.float32)
    network.use_fast_paths(shares_prompts=True, chunks_logits=True)
    row = packing.PackedRow([(torch.arange(200), [torch.randint(config.vocab_size, (_LIMIT,))])], torch.device("cpu"))
    with _measured(f"{_LIMIT} tokens (whole logits take {4 * _LIMIT * config.vocab_size / 1e9:.1f} GB)"):
        logprobs, entropy = network(row)
        (logprobs.mean() + entropy.mean()).backward()


def batch() -> None:
    """One rank's work on 512 x 16 responses of 4,000 tokens on average, without the time on the network."""
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(0, 0.5, (_PROMPTS, 1)) * rng.lognormal(0, 0.4, (_PROMPTS, 16))  # alike within a group
    lengths = (lengths * 4000 / lengths.mean()).clip(1, _LIMIT).astype(int).flatten()
    results = [Result(float(rng.random() < 0.4), "ok", "1") for _ in lengths]
    tokens = np.ones(_LIMIT, np.int32), np.ones(_LIMIT, np.float32)
    samples = {row: (tokens[0][:length], tokens[1][:length]) for row, length in enumerate(lengths)}
    prompts = [torch.arange(150) for _ in range(_PROMPTS)]
    with _measured("in all"):
        with _measured("gather"):
            gathered = Ranks(0, 60, needs_group=False).gather_samples(samples, results)
            responses = [
                common.Response(None, prompts[row // 16], ids, logprobs, False, result)  # type: ignore[arg-type]
                for row, (ids, logprobs, result) in enumerate(gathered)
            ]
        with _measured("filter and group advantages"):
            groups = itertools.cycle(responses[start : start + 16] for start in range(0, len(responses), 16))
            sampler = SimpleNamespace(rollout=lambda count: list(itertools.islice(groups, count)))
            run = SimpleNamespace(state={}, log=lambda *_: None, count=lambda *_: None)
            whole = common.Batch(dapo.dynamic_sampling(dapo.Args(prompts_per_step=_PROMPTS), run, sampler))  # type: ignore[arg-type]
            dapo.group_advantages(whole.scores.view(-1, 16), divide_by_std=True)
        with _measured("GAE and whitening"):
            common.whiten(common.gae(whole.sampler_logprobs, whole.sampler_logprobs, whole.lengths, 1.0, 0.95))
        with _measured("deal the batch and its 16 mini-batches to 128 ranks"):
            parts = [torch.arange(len(whole)), *torch.arange(len(whole)).split(512)]
            deals = [packing.partition(whole.responses, rows.tolist(), 128) for rows in parts]
    # No deal can make the heaviest rank lighter than the longest response.
    spreads, tokens_of = [], functools.partial(packing.token_count, whole.responses)
    for shares in deals:
        loads = [tokens_of(share) for share in shares]
        spreads.append((max(loads) / min(loads) - 1, max(map(tokens_of, zip(sum(shares, [])))) / np.mean(loads)))
    even = [spread for spread, longest in spreads if longest <= 1]
    print(f"heaviest over lightest rank: at most {max(even):.1%} in the {len(even)} deals whose lengths allow it")
    print(f"in the other {len(spreads) - len(even)}, one response is longer than a rank's mean load")


if __name__ == "__main__":
    measurements = {"gae": gae, "long-response": long_response, "batch": batch}
    if len(sys.argv) != 2 or sys.argv[1] not in measurements:
        raise SystemExit(f"usage: python scripts/bench_scale.py {'|'.join(measurements)}")
    measurements[sys.argv[1]]()
