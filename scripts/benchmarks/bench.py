"""Time this project and TRL's GRPOTrainer in turn on the same work. TRL is the `bench` extra: pip install '.[bench]'

    python scripts/benchmarks/bench.py --work gsm8k long-prompts sampling
    python scripts/benchmarks/bench.py --model Qwen2.5-1.5B --random-weights      # needs no Hub

Both sides train on the same prompts in every step, fully on-policy, with no KL term, fp32 weights, the same
precision of arithmetic, and no activation checkpointing. Each runs in its own process, to measure its peak memory.
"""

import contextlib
import importlib.util
import io
import math
import multiprocessing
import os
import random
import resource
import statistics
import string
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import datasets
import tokenizers
import torch
import torch.nn.functional as F
import transformers
import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # this checkout, whichever one is installed
import grpo
from plain_rlvr.console import user_error
from plain_rlvr.data.cells import Problem
from plain_rlvr.data.problems import load
from plain_rlvr.data.prompts import encode
from plain_rlvr.distributed import devices
from plain_rlvr.model import model_files
from plain_rlvr.rollout import torch_engine
from plain_rlvr.storage import run_folder

_ON_GPU = bool(devices.gpu_count())
_DEVICE, _DTYPE = ("cuda", torch.bfloat16) if _ON_GPU else ("cpu", torch.float32)
_REWARD_FILE = "import zlib\ndef score(response, answer):\n    return zlib.crc32(response.encode()) / 2**32\n"


@dataclass(kw_only=True)
class Args:
    """Print median times per sampled token, peak memory, and their ratios."""

    work: tuple[Literal["gsm8k", "long-prompts", "sampling"], ...] = ("gsm8k", "long-prompts", "sampling")
    """gsm8k: 4 prompts x 8, 128 new tokens. long-prompts: 2 x 16 of 512 tokens, 32 new. sampling: against generate."""
    model: str = "SmolLM2-135M-Instruct"
    """A folder, a Hub id or a short name."""
    data: str = "openai/gsm8k:main:train"
    """Where the prompts come from."""
    random_weights: bool = False
    """Build the model from its config alone, and make up a tokenizer and prompts."""
    steps: int = 3
    """Steps on each side. Peak memory needs two, as the first makes the optimizer state."""
    trl_micro_batch: int | None = None
    """TRL's per_device_train_batch_size. By default, the fastest size in a short trial."""


@dataclass(frozen=True)
class _Work:
    prompts: int
    group_size: int
    new_tokens: int
    prompt_tokens: int | None = None  # None: the questions as they are


_WORK = {"gsm8k": _Work(4, 8, 128), "long-prompts": _Work(2, 16, 32, 512), "sampling": _Work(4, 8, 256)}
_Steps = list[dict[str, float]]  # per step, tokens/sampled and the seconds of time/step, time/sample and time/update


# ---- The model and the prompts ----


def _write_random_model(name: str, folder: Path) -> None:
    """Its tokenizer reads one letter per token. Every 64th id is an EOS token, so that lengths vary."""
    config = model_files.locate(name).config_or_published()
    tokens = ["</s>", *string.ascii_letters, *(f"w{index}" for index in range(53, config.vocab_size))]
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE({token: index for index, token in enumerate(tokens)}, []))
    bpe.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="</s>", pad_token="</s>")
    tokenizer.save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.generation_config.eos_token_id = list(range(0, config.vocab_size, 64))
    model.save_pretrained(folder)


def _prompts(args: Args, work: _Work) -> list[Problem]:
    tokenizer = model_files.locate(args.model).tokenizer()
    if args.random_weights:
        rng = random.Random(0)
        questions = ["".join(rng.choices(string.ascii_letters, k=rng.randint(60, 120))) for _ in range(64)]
    else:
        questions = [str(x.prompt) for x in load(args.data, None, max_prompt_tokens=2048).problems[:64]]

    def problem(text: str) -> Problem:
        return Problem([{"role": "user", "content": text}] if tokenizer.chat_template else text, "0", {})

    if work.prompt_tokens:  # join questions, and truncate them to that length
        room = work.prompt_tokens - len(encode(problem(""), tokenizer, work.prompt_tokens))
        texts = [" ".join(questions[start :: work.prompts]) for start in range(work.prompts)]
        questions = [tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)[:room]) for text in texts]
    return [problem(question) for question in questions[: work.prompts]]


def _encoded(args: Args, work: _Work) -> list[list[int]]:
    tokenizer = model_files.locate(args.model).tokenizer()
    return [encode(problem, tokenizer, 1024) for problem in _prompts(args, work)]


def _clock() -> float:
    if _ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


# ---- The two sides ----


def _train_ours(args: Args, work: _Work) -> _Steps:
    with tempfile.TemporaryDirectory() as folder:
        rows = [{"prompt": problem.prompt, "answer": "0"} for problem in _prompts(args, work)]
        datasets.Dataset.from_list(rows).to_json(f"{folder}/data.jsonl")
        Path(folder, "reward.py").write_text(_REWARD_FILE)
        settings = grpo.Args(
            model=args.model,
            data=f"{folder}/data.jsonl",
            reward=f"{folder}/reward.py",
            out=f"{folder}/run",
            steps=args.steps,
            prompts_per_step=work.prompts,
            group_size=work.group_size,
            minibatch_size=work.prompts * work.group_size,
            max_new_tokens=work.new_tokens,
            loss_agg="token-mean",
            kl_coef=0,
            eval_every=0,
            save_every=0,
            engine="torch",
            nproc=1,
            activation_checkpointing=False,
        )
        grpo.main(settings)
        return run_folder.read_log(Path(folder, "run/metrics.jsonl"))


def _train_trl(args: Args, work: _Work) -> _Steps:
    import trl

    steps: _Steps = []

    class Timer(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.began = _clock()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            steps[-1]["time/step"] = _clock() - self.began
            steps[-1]["time/update"] = steps[-1]["time/step"] - steps[-1]["time/sample"]

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        steps.append({"tokens/sampled": sum(map(len, completion_ids)), "time/sample": _clock() - timer.began})
        return [zlib.crc32(str(ids).encode()) / 2**32 for ids in completion_ids]

    timer, tokenizer = Timer(), model_files.locate(args.model).tokenizer()
    assert args.trl_micro_batch
    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            output_dir=folder,
            max_steps=args.steps,
            per_device_train_batch_size=args.trl_micro_batch,
            gradient_accumulation_steps=work.prompts * work.group_size // args.trl_micro_batch,
            num_generations=work.group_size,
            max_completion_length=work.new_tokens,
            generation_kwargs={"eos_token_id": model_files.locate(args.model).stop_ids(tokenizer)},
            model_init_kwargs={"dtype": torch.float32},
            beta=0,
            optim="adamw_torch_fused",
            gradient_checkpointing=False,
            bf16=_ON_GPU,
            use_cpu=not _ON_GPU,
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
        )
        data = datasets.Dataset.from_list([{"prompt": problem.prompt} for problem in _prompts(args, work)])
        trl.GRPOTrainer(model_files.locate(args.model).folder, reward, config, data, callbacks=[timer]).train()
    return steps


def _fastest_micro_batch(args: Args, work: _Work) -> int:
    """Double the micro-batch size for as long as that makes each padded sequence 3% faster."""
    model = model_files.map_weights(model_files.locate(args.model)).to(_DEVICE, torch.float32)
    length = max(map(len, _encoded(args, work))) + work.new_tokens

    def seconds_each(size: int) -> float:
        ids, began = torch.ones(size, length, dtype=torch.int64, device=_DEVICE), _clock()
        with contextlib.suppress(torch.OutOfMemoryError), torch.autocast(_DEVICE, torch.bfloat16, enabled=_ON_GPU):
            model(ids, logits_to_keep=work.new_tokens, use_cache=False).logits.logsumexp(-1).mean().backward()
            return (_clock() - began) / size
        return math.inf

    best = math.inf
    for size in (1, 2, 4, 8, 16, 32):
        seconds = min(seconds_each(size), seconds_each(size))  # the first call at a size also pays for new memory
        if seconds > 0.97 * best:
            return size // 2
        best = seconds
    return size


def _sample(args: Args, work: _Work, ours: bool) -> _Steps:
    tokenizer, model = (
        model_files.locate(args.model).tokenizer(),
        model_files.map_weights(model_files.locate(args.model)).to(_DEVICE, _DTYPE),
    )
    stop_ids, steps = model_files.locate(args.model).stop_ids(tokenizer), []
    prompts = [ids for ids in map(torch.tensor, _encoded(args, work)) for _ in range(work.group_size)]
    for step in range(args.steps):
        began = _clock()
        if ours:
            lm = torch_engine.sampling_model(model, dict(model.named_parameters()), shares_prompts=True)
            settings = torch_engine.Settings(max_new_tokens=work.new_tokens, stop_ids=stop_ids)
            seeds = range(step * len(prompts), (step + 1) * len(prompts))
            tokens = sum(len(ids) for ids, _ in torch_engine.generate(lm, prompts, seeds, settings))
        else:
            inputs = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt").to(_DEVICE)
            options = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0, "repetition_penalty": 1.0}
            output = model.generate(**inputs, **options, max_new_tokens=work.new_tokens, eos_token_id=stop_ids)
            stops = torch.isin(output[:, inputs["input_ids"].shape[1] :].cpu(), torch.tensor(stop_ids))
            tokens = int((stops.cumsum(1) - stops.int() == 0).sum())
        steps.append({"tokens/sampled": tokens, "time/sample": _clock() - began})
    return steps


# ---- Measuring and reporting ----


def _with_peak(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    torch.manual_seed(0)
    with contextlib.redirect_stdout(io.StringIO()):
        result = function(*arguments)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return result, (torch.cuda.max_memory_allocated() if _ON_GPU else resident) / 1e9


def _alone(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """A function's result and its peak memory in GB, from a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_with_peak, function, *arguments).result()


def _matrix_rate() -> float:
    """The best FLOP/s of any matrix product tried."""
    products: list[Callable[..., Any]] = [F.linear]
    if not _ON_GPU and torch.backends.mkldnn.is_available():
        products.append(lambda x, weight: torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], ""))  # noqa: SLF001
    rates = []
    for size in (4096, 8192) if _ON_GPU else (768, 1536):
        matrix = torch.randn(size, size, device=_DEVICE, dtype=_DTYPE)
        for product in products * 20:
            began = _clock()
            product(matrix, matrix)
            rates.append(2 * size**3 / (_clock() - began))
    return max(rates)


def _compute_lower_bound(args: Args, work: _Work, tokens: float, rate: float) -> float:
    """Seconds per sampled token for the linear layers alone, at `rate` FLOP/s and with each prompt run once.

    A forward pass takes 2 FLOPs per weight and token. Sampling costs one forward pass, and training as much as three.
    """
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(model_files.locate(args.model).config())
    head, body = model.get_output_embeddings().weight.numel(), model.base_model.num_parameters(exclude_embeddings=True)
    prompt_tokens = sum(map(len, _encoded(args, work)))
    return 4 * 2 * (body * (prompt_tokens + tokens) + head * tokens) / rate / tokens


def _compare(args: Args, name: str, rate: float) -> None:
    work = _WORK[name]
    if name == "sampling":
        other, ours, theirs = "generate", _alone(_sample, args, work, True), _alone(_sample, args, work, False)
    else:
        size = args.trl_micro_batch or _alone(_fastest_micro_batch, args, work)[0]
        other, ours = f"TRL ({size})", _alone(_train_ours, args, work)
        theirs = _alone(_train_trl, replace(args, trl_micro_batch=size), work)
    figures = {}
    for key in filter(theirs[0][0].__contains__, ["time/step", "time/sample", "time/update"]):
        per_token = [[1000 * step[key] / step["tokens/sampled"] for step in steps] for steps, _ in (ours, theirs)]
        figures[f"{key.removeprefix('time/')}, ms per token"] = list(map(statistics.median, per_token))
    figures["peak memory, GB"] = [ours[1], theirs[1]]
    figures["tokens per step"] = [statistics.median(x["tokens/sampled"] for x in steps) for steps, _ in (ours, theirs)]
    print(f"\n{name:34}{'plain-rlvr':>12}{other:>12}{'ratio':>8}")
    for label, (own, others) in figures.items():
        print(f"{label:34}{own:12.2f}{others:12.2f}{others / own:8.2f}", flush=True)
    if name != "sampling":
        bound = 1000 * _compute_lower_bound(args, work, figures["tokens per step"][0], rate)
        best_ratio = figures["step, ms per token"][1] / bound
        print(f"{'compute lower bound, ms per token':34}{bound:12.2f}{'':12}{best_ratio:8.2f}", flush=True)


def main(args: Args) -> None:
    if set(args.work) != {"sampling"} and not importlib.util.find_spec("trl"):
        raise user_error("TRL is not installed; pip install '.[bench]'")
    if args.steps < 1 or args.trl_micro_batch not in (None, 1, 2, 4, 8, 16, 32):
        raise user_error("--steps must be at least 1, and --trl-micro-batch must divide a step's 32 responses")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # TRL would report each run
    rate = _matrix_rate()
    machine = torch.cuda.get_device_name() if _ON_GPU else f"{torch.get_num_threads()} CPU threads"
    print(f"{args.model} on {machine}, {_DTYPE}, {rate / 1e9:.0f} GFLOP/s; medians of {args.steps} steps", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        if args.random_weights:
            _alone(_write_random_model, args.model, Path(folder))
            args.model = folder
        for name in args.work:
            _compare(args, name, rate)


if __name__ == "__main__":
    main(tyro.cli(Args))
