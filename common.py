"""The mechanisms that the four scripts share. Whatever a paper decides is in that paper's script.

Each section depends only on earlier ones:

1. Settings     Args, parse_args
2. Math         loss_weights, gae, whiten, explained_variance, deal
3. Ranks        launch, and the collectives that join all ranks
4. Set-up       Setup: all that is checked and prepared before any weights load
5. Models       Model, load_policy, load_reference, load_critic
6. Samplers     the torch engine and colocated vLLM
7. Rollouts     Response, Sampler
8. Batches      Batch, MicroBatch, micro_batches, predict
9. Evaluation   evaluation_metrics
10. Run folder  Run: logging, checkpoints and the trained model

Shapes: P prompts, G samples per prompt, B responses, N tokens of all responses laid end to end, T response tokens
of one micro-batch, V vocabulary. Nothing is padded, and position t always means response token t.
"""

import atexit
import copy
import ctypes
import dataclasses
import functools
import heapq
import importlib.util
import itertools
import json
import math
import os
import platform
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

import numpy as np
import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
import tyro
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint as _checkpoint
from tqdm import tqdm

# scripts/ is installed under the longer name. It leaves the path again, so that it hides none of the user's modules.
_SCRIPTS = next(filter(Path.is_dir, map(Path(__file__).resolve().with_name, ["plain_rlvr_scripts", "scripts"])))
sys.path.insert(0, str(_SCRIPTS))
import model_files as _model_files  # noqa: E402
import plan as _plan  # noqa: E402
import prepare as _prepare  # noqa: E402
import relaunch as _relaunch  # noqa: E402
import run_folder as _run_folder  # noqa: E402
import score as _score  # noqa: E402
import tensor_files as _tensor_files  # noqa: E402
import torch_sampler as _torch_sampler  # noqa: E402

sys.path.remove(str(_SCRIPTS))

# ---------------------------------------------------------------------------------------------------------------------
# 1. Settings
# ---------------------------------------------------------------------------------------------------------------------


@dataclass(kw_only=True)
class Args:
    """Flags about the machine and the files. Each script adds its paper's settings and fills in the first block."""

    model: str
    data: str
    eval_data: tuple[str, ...]
    steps: int
    prompts_per_step: int
    group_size: int
    minibatch_size: int
    max_prompt_tokens: int
    max_new_tokens: int
    temperature: float
    eval_samples: int
    eval_top_p: float

    reward: str = "math"
    """The verifier: math, dapo (that paper's string matcher), code, last-number, FILE.py or FILE.py:function."""
    reward_timeout: float | None = None
    """Seconds that the verifier may spend on one response. By default the reward file decides."""
    reward_workers: int | None = None
    """Verifier processes per rank. By default the ranks of a node share its cores."""
    prompt_key: str | None = None
    """The column with the question or the chat messages; a.b reads a nested one. Usual names are found unasked."""
    answer_key: str | None = None
    """The column with the reference answer, likewise."""
    instruction: str | None = None
    """Text added to each bare question; '' adds nothing. By default it asks for the form that --reward reads."""
    long_prompts: Literal["drop", "cut"] = "drop"
    """Leave out prompts over --max-prompt-tokens, or cut them from the left. Both are reported."""

    out: str = ""
    """The run folder, by default runs/SCRIPT-MODEL-seedN. The same command again resumes the run in it."""
    seed: int = 0
    """Seeds the order of the problems, every response, and new weights."""
    eval_every: int = 5
    """Steps between evaluations, besides one at the start and one at the end. 0 loads no evaluation data."""
    eval_problems: int | None = None
    """Evaluate on only the first so many problems of each set."""
    save_every: int = 5
    """Steps between checkpoints, besides one at the end. 0 saves only then."""
    keep_checkpoints: int = 2
    """How many of the newest checkpoints stay on disk."""
    save_dtype: Literal["float32", "bfloat16"] = "float32"
    """Precision of model/. bfloat16 halves its size and rounds small updates away."""
    accept_changes: bool = False
    """Resume although settings, data or reward differ from those that the run began with."""
    track: bool = False
    """Send the metrics to wandb as well."""
    wandb_project: str = "plain-rlvr"
    """The wandb project for --track."""
    plot: bool = False
    """Draw curves.png in the run folder at the end."""

    engine: Literal["auto", "vllm", "torch"] = "auto"
    """What samples: auto is vLLM on CUDA and the torch sampler elsewhere."""
    parallel: Literal["auto", "ddp", "fsdp"] = "auto"
    """How ranks share a model: auto is DDP where the memory plan says that it fits."""
    nproc: int | None = None
    """Ranks to start on this machine: by default one per visible GPU, else 1. Ignored under torchrun."""
    lora_rank: int = 0
    """Train LoRA adapters of this rank on all linear layers but the head, with alpha = rank. 0 trains all weights."""
    compute_dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Precision of the arithmetic: auto is bfloat16 on a GPU. Trained weights and optimizer state are always fp32."""
    micro_batch_tokens: int | None = None
    """Tokens per forward pass, a memory setting only. By default the memory plan decides, as for the next four."""
    tensor_parallel: int | None = None
    """GPUs per vLLM engine."""
    vllm_share: float | None = None
    """The share of each GPU's memory that vLLM takes while it is awake."""
    activation_checkpointing: bool | None = None
    """Recompute each layer's activations in the backward pass."""
    offload: bool | None = None
    """Keep optimizer state, critic and reference in host memory while sampling."""
    max_logprob_gap: float | None = None
    """Stop if sampler and trainer differ by more than this per token, on average: 0.005 in fp32, 0.25 in bf16."""
    rank_timeout: float = 7200
    """Seconds that a rank waits for the others before it ends the job."""
    dry_run: bool = False
    """Print the settings, the memory plan and the data report, and load no weights."""
    plan_for: str | None = None
    """Make a dry run for other hardware: 32x80 is 32 GPUs of 80 GB."""


_POSITIVE_SETTINGS = """
    steps prompts_per_step group_size minibatch_size max_prompt_tokens max_new_tokens temperature eval_samples
    eval_top_p reward_timeout reward_workers eval_problems keep_checkpoints nproc micro_batch_tokens tensor_parallel
    rank_timeout
"""
_ArgsT = TypeVar("_ArgsT", bound=Args)


def parse_args(schema: type[_ArgsT], presets: dict[str, dict[str, Any]], argv: Sequence[str] | None = None) -> _ArgsT:
    """Read the command line. A preset changes the defaults, so explicit flags win over it."""
    words = sys.argv[1:] if argv is None else list(argv)
    parse = functools.partial(tyro.cli, schema, args=words)
    preset = presets.get(getattr(parse(), "preset", None) or "", {})
    args = parse(default=schema(**preset))
    if not any(word.replace("_", "-").startswith("--minibatch-size") for word in words):
        args.minibatch_size = min(args.minibatch_size, args.prompts_per_step * args.group_size)
    return args


def require(condition: object, message: str) -> None:
    """End the program with a message, and no traceback, unless the condition holds."""
    if not condition:
        raise SystemExit(f"error: {message}")


def _check_settings(args: Args) -> None:
    for name, value in vars(args).items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, int | float):
            require(value > 0 or name not in _POSITIVE_SETTINGS.split(), f"{flag} must be above 0, not {value}")
            require(value >= 0, f"{flag} must be 0 or more, not {value}")
    require(args.eval_top_p <= 1, "--eval-top-p is a share of the probability, so at most 1")
    responses = args.prompts_per_step * args.group_size
    require(
        responses % args.minibatch_size == 0,
        f"--minibatch-size {args.minibatch_size} must divide the {responses} responses of a step "
        f"(--prompts-per-step {args.prompts_per_step} x --group-size {args.group_size})",
    )


# ---------------------------------------------------------------------------------------------------------------------
# 2. Math
# ---------------------------------------------------------------------------------------------------------------------

LossAgg = Literal["token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]


def loss_weights(lengths: Tensor, rows: Tensor, mode: LossAgg, max_new_tokens: float) -> Tensor:
    """Loss aggregation: the weight [B] of each response's tokens in the loss over `rows`, and 0 for other responses.

    Denominators count all of `rows`, so weighted sums add up to the same loss however passes and ranks split them.
    """
    counts = lengths[rows].double()
    denominators: dict[str, Tensor | float] = {
        "token-mean": counts.sum(),
        "seq-mean-token-mean": counts.count_nonzero() * counts,
        "seq-mean-token-sum": counts.count_nonzero().double(),
        "seq-mean-token-sum-norm": len(rows) * max_new_tokens,
    }
    weights = torch.zeros(len(lengths), dtype=torch.float64)
    weights[rows] = torch.where(counts > 0, torch.ones_like(counts) / denominators[mode], 0)
    return weights


def gae(rewards: Tensor, values: Tensor, lengths: Tensor, gamma: float, lam: float | Tensor) -> Tensor:
    """Generalised advantage estimates [N] from rewards and values [N], with one λ for all responses or one each [B].

    A_t = Σ_k (γλ)^k δ_{t+k}, where δ_t = r_t + γ V_{t+1} − V_t and the value after the last token is 0.
    """
    advantages = torch.empty_like(values)
    sizes = lengths.tolist()
    lams = torch.as_tensor(lam, dtype=torch.float64).expand(len(sizes)).tolist()
    responses = zip(advantages.split(sizes), rewards.split(sizes), values.split(sizes), lams, strict=True)
    for advantage, reward, value, own_lam in responses:
        total = reward.double() - value
        total[:-1].add_(value[1:], alpha=gamma)
        # Each total holds `span` terms of its sum and each round doubles that: 15 rounds for 20,480 tokens.
        span = 1
        while span < len(total):
            total[:-span] += (gamma * own_lam) ** span * total[span:]
            span *= 2
        advantage.copy_(total)
    return advantages


def whiten(x: Tensor) -> Tensor:
    """Shift to mean 0 and scale to variance 1. A single number becomes 0."""
    if len(x) < 2:
        return torch.zeros_like(x)
    return (x - x.mean()).div_((x.var() + 1e-8).sqrt())


def explained_variance(values: Tensor, returns: Tensor) -> Tensor:
    """1 for a perfect critic, 0 for a constant one, and NaN if the returns do not vary beyond rounding."""
    variance = returns.var(correction=0)
    return torch.where(variance > 1e-10, 1 - (returns - values).var(correction=0) / variance, math.nan)


def deal(sizes: Sequence[int], parts: int) -> list[list[int]]:
    """Deal the indices of `sizes` into parts of nearly equal total size."""
    size, owner = np.array(sizes, dtype=np.int64), np.zeros(len(sizes), dtype=np.int64)
    heap = [(0, part) for part in range(parts)]
    for item in np.argsort(-size, kind="stable").tolist():  # the largest first, to the lightest part
        load, owner[item] = heap[0]
        heapq.heapreplace(heap, (load + sizes[item], heap[0][1]))
    while len(sizes) > parts:  # then the best swap with the lightest or heaviest part, while one evens the loads
        loads = np.bincount(owner, size, parts)
        if loads.max() <= 1.01 * loads.min():
            break
        extreme = np.flatnonzero((loads[owner] == loads.min()) | (loads[owner] == loads.max()))
        moved = size[extreme, None] - size
        gain = moved * (loads[owner[extreme], None] - loads[owner] - moved)
        if gain.max() <= 0:
            break
        first, second = np.unravel_index(gain.argmax(), gain.shape)
        owner[extreme[first]], owner[second] = owner[second], owner[extreme[first]]
    return [np.flatnonzero(owner == part).tolist() for part in range(parts)]


# ---------------------------------------------------------------------------------------------------------------------
# 3. Ranks
# ---------------------------------------------------------------------------------------------------------------------


def _world_size(args: Args) -> int:
    return int(os.environ.get("WORLD_SIZE", 0)) or args.nproc or torch.cuda.device_count() or 1


def say(text: str) -> None:
    """Print once, however many ranks there are, and above the progress bar."""
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(text)
        sys.stdout.flush()


def warn(text: str) -> None:
    """Print a warning on stderr, once, however many ranks there are."""
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(f"warning: {text}", file=sys.stderr)


def launch(main: Callable[[_ArgsT], None], args: _ArgsT) -> None:
    """Run `main` in this process, or run this same command again under torchrun if it is to have several ranks."""
    if "WORLD_SIZE" not in os.environ and _world_size(args) > 1 and not (args.dry_run or args.plan_for):
        gpus = torch.cuda.device_count()
        require(not gpus or _world_size(args) <= gpus, f"--nproc {args.nproc} is more than the {gpus} visible GPUs")
        raise SystemExit(_relaunch.run(_world_size(args), sys.orig_argv[1:], args.rank_timeout))
    with _relaunch.as_rank():
        try:
            main(args)
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and "out of memory" not in str(error):  # vLLM's wording
                raise
            raise SystemExit(
                f"error: out of GPU memory ({str(error).split('. ')[0]}). Lower --micro-batch-tokens, --vllm-share "
                "or --max-new-tokens, or add --activation-checkpointing True, --offload True, --parallel fsdp or "
                "--lora-rank 32"
            ) from None
        except KeyboardInterrupt:
            raise SystemExit("Interrupted. The same command resumes from the last checkpoint.") from None


def _reuse_freed_memory() -> None:
    """Have glibc keep freed memory for the next tensor. Otherwise every pass on a CPU pays for fresh pages."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-1, -1)  # M_TRIM_THRESHOLD: never shrink the heap
        mallopt(-4, 0)  # M_MMAP_MAX: take large blocks from the heap too
        mallopt(1, 0)  # M_MXFAST: merge small free blocks at once, or they keep large ones apart


class _Ranks:
    """This process's place in the job. The last `critic_ranks` ranks are the critic's pool, the others the actor's.

    Each pool has its own default process group, which is all that DDP, FSDP2 and vLLM ever see. One more gloo group
    joins all ranks, for CPU data.
    """

    def __init__(self, critic_ranks: int, seconds: float, needs_group: bool) -> None:
        self.rank, self.world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.actors = self.world_size - critic_ranks
        self.is_actor = self.rank < self.actors
        self.is_critic = not critic_ranks or not self.is_actor
        self.pool_rank = self.rank if self.is_actor else self.rank - self.actors
        self.pool_size = self.actors if self.is_actor else critic_ranks
        self.device = torch.device("cpu")
        if torch.cuda.is_available():
            self.device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            torch.cuda.set_device(self.device)
            torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a new plan for every length of response
        else:
            _reuse_freed_memory()
        if (self.world_size > 1 or needs_group) and not dist.is_initialized():
            timeout = timedelta(seconds=seconds)
            store = _relaunch.open_store(timeout)
            dist.init_process_group(
                "nccl" if self.device.type == "cuda" else "gloo",
                store=dist.PrefixStore("actor" if self.is_actor else "critic", store),
                rank=self.pool_rank,
                world_size=self.pool_size,
                timeout=timeout,
            )
            _Ranks._all = dist.ProcessGroupGloo(dist.PrefixStore("all", store), self.rank, self.world_size, timeout)
            # Dropping the group joins its threads. One that frees a tensor while Python shuts down aborts the process.
            atexit.register(setattr, _Ranks, "_all", None)

    _all: Any  # like the default group, it lasts as long as the process

    def sum(self, tensor: Tensor) -> Tensor:
        """Add up a CPU tensor over all ranks, in place. Where each rank fills its own part of zeros, this gathers."""
        if self.world_size > 1:
            self._all.allreduce([tensor]).wait()
        return tensor

    def gather(self, value: Any) -> list[Any]:
        """Every rank's small JSON value, in rank order."""
        data = np.frombuffer(json.dumps(value).encode(), dtype=np.uint8)
        sizes = torch.zeros(self.world_size, dtype=torch.int64)
        sizes[self.rank] = len(data)
        joined = torch.zeros(int(self.sum(sizes).sum()), dtype=torch.uint8)
        parts = [part.numpy() for part in joined.split(sizes.tolist())]
        parts[self.rank][:] = data
        self.sum(joined)
        return [json.loads(part.tobytes()) for part in parts]


# ---------------------------------------------------------------------------------------------------------------------
# 4. Set-up
# ---------------------------------------------------------------------------------------------------------------------


class Setup:
    """Settings, memory plan, reward, data and ranks: all that can be checked before any weights load.

    `reference` and `critic` (the critic's checkpoint) tell the memory plan which other models will be loaded.
    """

    def __init__(self, args: Args, reference: bool = False, critic: str | None = None, critic_ranks: int = 0) -> None:
        _check_settings(args)
        transformers.logging.disable_progress_bar()
        self.args = args
        self.state: dict[str, Any] = {"problems_drawn": 0}
        """What a checkpoint holds besides tensors. A script may add JSON values that are equal on all ranks."""
        self._models: dict[str, Model] = {}
        self._means: dict[str, list[Any]] = defaultdict(lambda: [0.0, 0])
        self._totals: dict[str, float] = defaultdict(int)
        self._interrupted = False

        self._plan_memory(reference, critic, critic_ranks)
        if args.dry_run or args.plan_for:
            self._dry_run()
        if not self._plan.fits:
            chosen = args.parallel != "auto" or args.micro_batch_tokens or args.tensor_parallel
            require(chosen, f"this run does not fit. {self._plan.advice} To try anyway, set --parallel.")
            warn(f"by the memory plan this run does not fit. {self._plan.advice}")
        self._load_reward_and_data()
        needs_group = self._engine == "vllm" or self._plan.parallel == "fsdp"
        self._ranks = _Ranks(critic_ranks, args.rank_timeout, needs_group)

    def _plan_memory(self, reference: bool, critic: str | None, critic_ranks: int) -> None:
        args = self.args
        gpus, gpu_gb = _world_size(args), None
        if args.plan_for:
            gpus, gpu_gb = _plan.parse_hardware(args.plan_for)
        elif torch.cuda.is_available():
            gpu_gb = torch.cuda.get_device_properties(0).total_memory / 2**30
        require(critic_ranks < gpus, f"--critic-ranks {critic_ranks} of {gpus} leaves the actor none; raise --nproc")

        has_vllm = bool(args.plan_for or importlib.util.find_spec("vllm"))
        require(has_vllm or args.engine != "vllm", "--engine vllm needs `pip install vllm==0.32.0`")
        self._engine = args.engine if args.engine != "auto" else "vllm" if gpu_gb and has_vllm else "torch"
        if gpu_gb and not has_vllm and args.engine == "auto":
            warn("vLLM is not installed, so the much slower torch sampler is used; `pip install vllm==0.32.0`")
        bf16 = args.compute_dtype == "bfloat16" or (args.compute_dtype == "auto" and gpu_gb)
        self._dtype = torch.bfloat16 if bf16 else torch.float32

        load_config = _model_files.load_config_or_published if args.plan_for else _model_files.load_config
        self._config = load_config(args.model)
        critic_config = load_config(critic, "--critic-model") if critic else None
        for config in filter(None, [self._config, critic_config]):
            self._fit_context(getattr(config, "max_position_embeddings", None) or sys.maxsize)
            require(
                config.vocab_size == self._config.vocab_size,
                f"--critic-model {critic} has another vocabulary than --model; choose one of the same family",
            )
        job = _plan.Job(
            config=self._config,
            gpus=gpus,
            gpu_gb=gpu_gb,
            max_prompt_tokens=args.max_prompt_tokens,
            max_new_tokens=args.max_new_tokens,
            engine=self._engine,
            host_bytes=psutil.virtual_memory().total,
            compute_bytes=self._dtype.itemsize,
            reference=reference,
            critic_config=critic_config,
            critic_ranks=critic_ranks,
            lora_rank=args.lora_rank,
            parallel=None if args.parallel == "auto" else args.parallel,
            tensor_parallel=args.tensor_parallel,
            micro_batch_tokens=args.micro_batch_tokens,
            activation_checkpointing=args.activation_checkpointing,
            offload=args.offload,
        )
        self._plan = _plan.make(job)
        if gpu_gb or args.dry_run:
            say(self._plan.table)

    def _fit_context(self, context: int) -> None:
        """The script's default prompt limit gives way to a short context. Any other limit must fit."""
        args = self.args
        room = context - args.max_new_tokens
        is_default = args.max_prompt_tokens == getattr(type(args), "max_prompt_tokens", None)
        if is_default and 0 < room < args.max_prompt_tokens:
            warn(f"the model's context of {context} tokens leaves {room} for a prompt")
            args.max_prompt_tokens = room
        require(
            args.max_prompt_tokens <= room,
            f"--max-prompt-tokens {args.max_prompt_tokens} plus --max-new-tokens {args.max_new_tokens} is more than "
            f"the model's context of {context} tokens; lower them",
        )

    def _load_reward_and_data(self) -> None:
        args = self.args
        self._reward = _score.Pool(args.reward, args.reward_workers, args.reward_timeout)
        self._tokenizer = _model_files.load_tokenizer(args.model)
        self._train = self._load_problems(args.data, "--data") if args.data else None
        self._eval: dict[str, Sequence[_prepare.Problem]] = {}
        for source in args.eval_data if args.eval_every else ():
            loaded = self._load_problems(source, "--eval-data")
            require(loaded.name not in self._eval, f"two sets in --eval-data are called {loaded.name}; rename one")
            self._eval[loaded.name] = loaded.problems[: args.eval_problems]
            if self._train and (repeated := _prepare.overlap(self._train, loaded)):
                warn(f"{repeated} evaluation problems of {loaded.name} also occur in the training data")

    def _load_problems(self, source: str, flag: str) -> _prepare.Problems:
        args = self.args
        loaded = _prepare.load(
            source,
            self._tokenizer,
            max_prompt_tokens=args.max_prompt_tokens,
            instruction=(self._reward.instruction or "") if args.instruction is None else args.instruction,
            prompt_key=args.prompt_key,
            answer_key=args.answer_key,
            long_prompts=args.long_prompts,
            flag=flag,
        )
        say(loaded.report)
        if unreadable := self._reward.unreadable([problem.answer for problem in loaded.problems]):
            index, reason = next(iter(unreadable.items()))
            message = (
                f"--reward {args.reward} cannot read {len(unreadable)} of the reference answers in {source}, "
                f"such as {str(loaded.problems[index].answer)[:80]!r}: {reason}"
            )
            require(len(unreadable) < len(loaded.problems), f"{message}; check --reward and --answer-key")
            warn(message)
        return loaded

    def _dry_run(self) -> NoReturn:
        say("\n".join(["settings", *(f"  {name} = {value!r}" for name, value in vars(self.args).items())]))
        try:
            self._load_reward_and_data()
            if self._train:
                prompt = self._tokenizer.decode(self._encode(self._train.problems[0]))
                say(f"The first prompt, as the model sees it:\n{prompt}")
        except SystemExit as error:
            if not self.args.plan_for:
                raise
            warn(f"planned without a data report ({error})")  # the machine that plans may lack the data
        require(self._plan.fits, f"this run does not fit. {self._plan.advice}")
        raise SystemExit(0)

    def _encode(self, problem: _prepare.Problem) -> list[int]:
        return _prepare.encode(problem, self._tokenizer, self.args.max_prompt_tokens)

    def log(self, name: str, value: float | Tensor) -> None:
        """Add to a metric. The step reports the mean of all the numbers given, over all calls and ranks."""
        numbers = torch.as_tensor(value, dtype=torch.float64).detach()
        self._means[name][0] += numbers.sum()
        self._means[name][1] += numbers.numel()

    def mean(self, name: str) -> float:
        """The mean of what this rank has logged under a name in this step."""
        return float(self._means[name][0] / self._means[name][1])

    def count(self, name: str, amount: float) -> None:
        """Add to a metric that the step reports as a total. Where ranks differ, the largest total counts."""
        self._totals[name] += amount

    def stop(self, message: str) -> NoReturn:
        """End the program on all ranks, which must all call this."""
        raise SystemExit(message)


# ---------------------------------------------------------------------------------------------------------------------
# 5. Models
# ---------------------------------------------------------------------------------------------------------------------


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **kwargs: Any) -> tuple[Tensor, None]:
    """Hand each layer's attention to the `attend` that came with the forward call. Tensors are [1, head, token, d]."""
    attend = kwargs.get("attend") or functools.partial(_attend_to_segments, [(q.shape[2], True)])
    return attend(module, q, k, v, kwargs.get("scaling") or q.shape[-1] ** -0.5).transpose(1, 2), None


transformers.AttentionInterface.register("plain_rlvr", _attention)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None = None) -> Tensor:
    if q.is_cuda and (mask is not None or v.dtype == torch.float32):  # the fused kernel for these needs equal heads
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)


def _attend_to_segments(
    segments: list[tuple[int, bool]], module: Any, q: Tensor, k: Tensor, v: Tensor, scale: float
) -> Tensor:
    """Attention over a row of (length, is a prompt) segments. A response sees the prompt before it, and itself."""
    outputs = []
    pieces = (x.split([length for length, _ in segments], dim=2) for x in (q, k, v))
    for (length, is_prompt), own_q, own_k, own_v in zip(segments, *pieces, strict=True):
        if is_prompt:
            prompt_length, prompt_k, prompt_v = length, own_k, own_v
            outputs.append(_sdpa(own_q, own_k, own_v, scale))
            continue
        keys, values = torch.cat([prompt_k, own_k], dim=2), torch.cat([prompt_v, own_v], dim=2)
        mask_is_quicker = length < prompt_length or (length < 512 and not q.is_cuda)
        if mask_is_quicker:
            mask = torch.ones(length, prompt_length + length, dtype=torch.bool, device=q.device).tril(prompt_length)
            outputs.append(_sdpa(own_q, keys, values, scale, mask))
        else:  # a mask would grow with the square of the length, so pad the queries to make the plain causal one fit
            padded = F.pad(own_q, (0, 0, prompt_length, 0))
            outputs.append(_sdpa(padded, keys, values, scale)[:, :, prompt_length:])
    return torch.cat(outputs, dim=2)


class _Row:
    """One unpadded row of model input: each prompt once, then its responses, whose positions continue the prompt's."""

    def __init__(self, groups: Iterable[tuple[Tensor, list[Tensor]]], device: torch.device) -> None:
        ids, positions, segments = [], [], []
        sources, targets = [torch.arange(0)], [torch.arange(0)]
        end = 0
        for prompt, responses in groups:
            ids.append(prompt)
            positions.append(torch.arange(len(prompt)))
            segments.append((len(prompt), True))
            end += len(prompt)
            last_of_prompt = torch.tensor([end - 1])
            for response in responses:
                # The one shift: token t is predicted from the position before it, so the last token is no input.
                inputs = len(response) - 1
                ids.append(response[:inputs])
                positions.append(torch.arange(inputs) + len(prompt))
                segments += [(inputs, False)] if inputs else []
                sources += [last_of_prompt, torch.arange(end, end + inputs)]
                targets.append(response)
                end += inputs
        self._ids, self._positions = (torch.cat(x)[None].to(device, torch.int64) for x in (ids, positions))
        self._sources, self._targets = (torch.cat(x).to(device, torch.int64) for x in (sources, targets))  # [T]
        self._segments = segments


class _ChunkedLogprobs(torch.autograd.Function):
    """Log-probs and entropies [T] from hidden states [T, H], with one slice of the vocabulary's logits at a time."""

    @staticmethod
    def chunks(
        hidden: Tensor, head: Tensor, targets: Tensor, temperature: float
    ) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        """Each slice, its logits [T, slice], each target's column among them [T, 1], and whether it is there."""
        numbers = 2**27 if hidden.is_cuda else 2**20  # on a CPU, what fits in its cache
        size = 256 * max(1, numbers // 256 // max(1, len(hidden)))
        for start in range(0, len(head), size):
            logits = (hidden @ head[start : start + size].T).float().div_(temperature)
            column = (targets[:, None] - start).clamp(0, logits.shape[1] - 1)
            yield slice(start, start + size), logits, column, column + start == targets[:, None]

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        # With z the logits less `top`, their largest so far: total = Σ exp(z) and moment = Σ z exp(z). All are [T, 1].
        chosen, total, moment = hidden.new_zeros(3, len(hidden), 1, dtype=torch.float32)
        top = torch.full_like(total, -1e30)
        for _, logits, column, in_chunk in _ChunkedLogprobs.chunks(hidden, head, targets, temperature):
            chosen += logits.gather(1, column) * in_chunk
            old_top, top = top, torch.maximum(top, logits.amax(1, keepdim=True))
            z, shift = logits.sub_(top), old_top - top
            exp_z = z.exp()
            moment = (moment + shift * total) * shift.exp() + z.mul_(exp_z).sum(1, keepdim=True)
            total = total * shift.exp() + exp_z.sum(1, keepdim=True)
        logprobs, entropy = chosen - top - total.log(), total.log() - moment / total
        ctx.save_for_backward(hidden, head, targets, top + total.log(), entropy)
        ctx.temperature = temperature
        ctx.set_materialize_grads(False)
        return logprobs[:, 0].clone(), entropy[:, 0].clone()  # no views, which FSDP2 and in-place edits cannot take

    @staticmethod
    def backward(ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, head, targets, logsumexp, entropy = ctx.saved_tensors
        grad_chosen = torch.zeros_like(entropy) if grad_logprobs is None else grad_logprobs[:, None] / ctx.temperature
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_head = torch.empty_like(head) if ctx.needs_input_grad[1] else None
        for chunk, logits, column, in_chunk in _ChunkedLogprobs.chunks(hidden, head, targets, ctx.temperature):
            # By the scaled logits, d logprob = onehot(target) − p and d entropy = −p (log p + entropy).
            logprobs, factor = logits.sub_(logsumexp), grad_chosen
            if grad_entropy is not None:
                factor = factor + grad_entropy[:, None] / ctx.temperature * (logprobs + entropy)
            grad = logprobs.exp_().mul_(-factor)
            grad = grad.scatter_add_(1, column, grad_chosen * in_chunk).to(head.dtype)
            grad_hidden += grad @ head[chunk]
            if grad_head is not None:
                grad_head[chunk] = grad.T @ hidden
        return grad_hidden, grad_head, None, None


def _recompute_cheap_activations(lm: nn.Module) -> None:
    """Redo norms and MLP gating in the backward pass, which saves a third of the activations."""
    recomputed = functools.partial(_checkpoint, use_reentrant=False, preserve_rng_state=False)

    def gated_mlp(mlp: Any, x: Tensor) -> Tensor:
        # down_proj is inside, so that its input is not kept. Recomputation ends with that input, before the product.
        return recomputed(lambda gate, up: mlp.down_proj(mlp.act_fn(gate) * up), mlp.gate_proj(x), mlp.up_proj(x))

    for module in lm.modules():
        if type(module).__name__ in ("LlamaMLP", "Qwen2MLP", "Qwen3MLP") and type(module.down_proj) is nn.Linear:
            module.forward = functools.partial(gated_mlp, module)
        elif type(module).__name__.endswith("RMSNorm"):
            module.forward = functools.partial(recomputed, module.forward)


class _Network(nn.Module):
    """Backbone and head in one forward call, so that DDP and FSDP2 see both. With a value head it is a critic."""

    def __init__(self, lm: Any, value_head: nn.Linear | None, temperature: float, dtype: torch.dtype) -> None:
        super().__init__()
        self.lm, self.value_head, self.temperature, self.dtype = lm, value_head, temperature, dtype
        self.stock_attention = lm.config._attn_implementation
        self.shares_prompts = self.chunks_logits = False

    def use_fast_paths(self, shares_prompts: bool, chunks_logits: bool) -> None:
        self.shares_prompts, self.chunks_logits = shares_prompts, chunks_logits
        self.lm.set_attn_implementation("plain_rlvr" if shares_prompts else self.stock_attention)

    def forward(self, row: _Row) -> tuple[Tensor, ...]:
        inputs: dict[str, Any] = {"input_ids": row._ids, "use_cache": False}
        if self.shares_prompts:  # as a keyword argument, which survives activation checkpointing
            inputs.update(position_ids=row._positions, attend=functools.partial(_attend_to_segments, row._segments))
        with torch.autocast(row._ids.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            if self.value_head is None and not self.chunks_logits:
                logits = self.lm(**inputs).logits[0, row._sources]
                logprobs = (logits.float() / self.temperature).log_softmax(-1)
                return logprobs[torch.arange(len(logits)), row._targets], -(logprobs.exp() * logprobs).sum(-1)
            hidden = self.lm.base_model(**inputs).last_hidden_state[0].index_select(0, row._sources)  # [T, H]
        if self.value_head is not None:
            values = hidden.float() @ self.value_head.weight[0].float()
            return (values if self.value_head.bias is None else values + self.value_head.bias,)
        head = self.lm.get_output_embeddings().weight
        return _ChunkedLogprobs.apply(hidden.to(self.dtype), head.to(self.dtype), row._targets, self.temperature)


def _obstacle_to_sharing(config: Any, max_tokens: int) -> str | None:
    """What in a config rules out the shared-prompt pass, though a short comparison might not show it."""
    layer_types = set(getattr(config, "layer_types", None) or ())
    if others := layer_types - {"full_attention", "attention"}:
        return f"has {others.pop()} layers"
    if not layer_types and (getattr(config, "sliding_window", None) or math.inf) < max_tokens:
        return "has a sliding window"
    if "local" in getattr(config, "attention_layers", ()) or hasattr(config, "state_size"):
        return "has local or recurrent layers"
    if any(value for name, value in config.to_dict().items() if "softcap" in name):
        return "has a soft cap"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "scales positions by the length of the input"
    return None


def _load_network(setup: Setup, source: str, is_critic: bool) -> _Network:
    lm, head = _model_files.load_weights(source), None
    torch.manual_seed(setup.args.seed)  # new weights are the same on every rank and in every placement
    if _model_files.is_reward_model(lm.config):
        require(
            is_critic and lm.config.num_labels == 1, f"{source} is a classifier; only a critic can be, with 1 output"
        )
        head = lm.score
    elif is_critic:
        head = nn.Linear(lm.config.hidden_size, 1)
        nn.init.normal_(head.weight, std=0.01 / head.in_features**0.5)
        nn.init.zeros_(head.bias)
    return _Network(lm.base_model if is_critic else lm, head, setup.args.temperature, setup._dtype).train()


_MakeOptimizer = Callable[[list[nn.Parameter]], torch.optim.Optimizer]


class Model:
    """A policy, reference or critic, placed on its pool of ranks. On other ranks `here` is False and it is empty."""

    def __init__(self, setup: Setup, name: str, source: str, make_optimizer: _MakeOptimizer | None) -> None:
        self.here = setup._ranks.is_critic if name == "critic" else setup._ranks.is_actor
        self._setup, self._name = setup, name
        self._loss: float | Tensor = 0.0
        self._skipped_in_a_row = 0
        self._adapters: dict[str, Any] = {}
        self._adapters_off = self._keeps_gradients = False
        self._trains = make_optimizer is not None
        setup._models[name] = self
        if not self.here:
            return
        self._network = _load_network(setup, source, is_critic=name == "critic")
        self._network.requires_grad_(self._trains)
        if self._trains and setup.args.lora_rank:
            self._add_adapters(setup.args.lora_rank)
        if self._trains and setup._plan.activation_checkpointing:
            self._network.lm.gradient_checkpointing_enable({"use_reentrant": False})
        elif self._trains and setup._ranks.device.type == "cpu":
            _recompute_cheap_activations(self._network.lm)
        self._place()
        self._choose_paths()
        self._wrapped: nn.Module = self._network
        if make_optimizer:
            self.optimizer = make_optimizer(list(self._trained().values()))
            if setup._plan.parallel == "ddp" and setup._ranks.pool_size > 1:
                self._wrap_in_ddp()
            elif setup._plan.parallel == "ddp" and setup._ranks.device.type == "cpu" and name == "policy":
                self._spare_the_heap()

    def _add_adapters(self, rank: int) -> None:
        import peft

        lm = self._network.lm
        conv1d = any(isinstance(module, transformers.Conv1D) for module in lm.modules())
        self._lora = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear", fan_in_fan_out=conv1d)
        peft.inject_adapter_in_model(self._lora, lm)
        for name, module in lm.named_modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                self._adapters[name] = module

    def _place(self) -> None:
        """Copy the weights to the device one decoder layer at a time. FSDP2 shards each before the next is read."""
        setup, network = self._setup, self._network
        device = setup._ranks.device
        layers = [module for module in network.modules() if isinstance(module, transformers.GradientCheckpointingLayer)]
        placed = set()
        for module in [*layers, network]:
            for weight in module.parameters():
                if not isinstance(weight, DTensor) and id(weight) not in placed:
                    # LoRA's base is saved again, so it may be held in the compute dtype only if that rounds nothing.
                    narrow = not self._trains or (not weight.requires_grad and weight.dtype == setup._dtype)
                    weight.data = weight.data.to(device, setup._dtype if narrow else torch.float32, copy=True)
                    placed.add(id(weight))
            if setup._plan.parallel == "fsdp":
                precision = MixedPrecisionPolicy(setup._dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
                mesh = dist.init_device_mesh(device.type, (setup._ranks.pool_size,))
                fully_shard(module, mesh=mesh, mp_policy=precision)
        for buffer in network.buffers():
            buffer.data = buffer.data.to(device)

    def _choose_paths(self) -> None:
        """Take each fast path only if the config allows it and it gives the stock model's numbers on a small group."""
        args, network, config = self._setup.args, self._network, self._network.lm.config
        prompt, *responses = torch.randint(config.vocab_size, (12,), generator=torch.Generator()).split([4, 5, 3])

        def run(shares_prompts: bool, chunks_logits: bool) -> Tensor:
            network.use_fast_paths(shares_prompts, chunks_logits)
            passes = [responses] if shares_prompts else [[response] for response in responses]
            return torch.cat([self._infer(_Row([(prompt, part)], self._setup._ranks.device)) for part in passes])

        stock = run(False, False)
        tolerance = stock.std() * (1e-3 if network.dtype == torch.float32 else 0.15)
        obstacle = _obstacle_to_sharing(config, args.max_prompt_tokens + args.max_new_tokens)
        plain_head = network.value_head is not None or (
            network.lm.get_output_embeddings().bias is None and not getattr(config, "final_logit_softcapping", None)
        )
        if plain_head and not obstacle and (run(True, True) - stock).abs().mean() <= tolerance:
            return
        network.use_fast_paths(False, plain_head and bool((run(False, True) - stock).abs().mean() <= tolerance))
        obstacle = obstacle or ("gives other results with shared prompts" if plain_head else "has a head with a bias")
        warn(f"the {self._name} {obstacle}, so it takes one stock forward pass per response, which is slower")

    def _wrap_in_ddp(self) -> None:
        self._wrapped = DistributedDataParallel(self._network, gradient_as_bucket_view=True, forward_sync_buffers=False)
        self._keeps_gradients = True
        # DDP settles its buckets in two passes. Empty ones here keep the order of its sums the same after a resume,
        # and make the gradients views of the buckets before a second copy of them could pile up.
        for _ in range(2):
            empty = _Row([(torch.arange(1), [])], self._setup._ranks.device)
            self._wrapped(empty)[0].sum().backward()

    def _spare_the_heap(self) -> None:
        """Large blocks that come and go leave holes in a CPU's heap, so a lone policy there makes few of them."""
        self._keeps_gradients = True
        for weight in self._trained().values():
            weight.grad = torch.zeros_like(weight)
        embedding = self._network.lm.get_input_embeddings()
        embedding.sparse = embedding.weight is self._network.lm.get_output_embeddings().weight  # adds into the head's

    @torch.no_grad()
    def _infer(self, row: _Row) -> Tensor:
        for adapter in self._adapters.values():
            adapter.set_scale("default", 0 if self._adapters_off else 1)
        output = self._network(row)[0]
        for adapter in self._adapters.values():
            adapter.set_scale("default", 1)
        if isinstance(self._network, FSDPModule):
            self._network.reshard()  # the root would wait, unsharded, for a backward pass
        return output

    def _trained(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self._network.named_parameters() if weight.requires_grad}

    def _merged_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The stock model's weights, one whole tensor at a time. Adapters are added to a copy, never to the base."""
        for name, weight in self._network.lm.named_parameters():
            if ".lora_" in name:
                continue
            tensor = _tensor_files.whole(weight)
            if adapter := self._adapters.get(name.removesuffix(".base_layer.weight")):
                b, a = (_tensor_files.whole(matrix["default"].weight) for matrix in (adapter.lora_B, adapter.lora_A))
                delta = b @ a
                tensor = tensor + adapter.scaling["default"] * (delta.T if adapter.fan_in_fan_out else delta)
            yield name.replace(".base_layer", ""), tensor

    def logprobs(self, micro: "MicroBatch") -> tuple[Tensor, Tensor]:
        """A policy's log-prob of each response token at the sampling temperature [T], and the entropy there [T]."""
        return self._wrapped(micro)

    def values(self, micro: "MicroBatch") -> Tensor:
        """A critic's value of the text before each response token [T]."""
        return self._wrapped(micro)[0]

    def backward(self, loss: Tensor) -> None:
        """Add one micro-batch's part of the update's loss to the gradient."""
        loss = loss * self._setup._ranks.pool_size  # DDP and FSDP2 take the mean over ranks, and these parts add up
        loss.backward()
        self._loss += loss.detach()

    def clip_grad_norm(self, max_norm: float) -> Tensor:
        """Clip the gradient (0: leave it), log the update's loss, and return the norm before clipping."""
        norm = _tensor_files.whole(nn.utils.clip_grad_norm_(self._trained().values(), max_norm or math.inf))
        self._setup.log(f"{self._name}/loss", self._loss)
        self._setup.log(f"{self._name}/grad_norm", norm)
        self._setup.count(f"{self._name}/skipped_updates", not norm.isfinite())
        self._loss = 0.0
        self._skipped_in_a_row = 0 if norm.isfinite() else self._skipped_in_a_row + 1
        require(
            self._skipped_in_a_row < 5,
            f"the {self._name}'s gradient was not finite in 5 updates in a row; lower the learning rate, or look for "
            "a division by zero in the loss. The last checkpoint is intact",
        )
        return norm

    def zero_grad(self) -> None:
        """Clear the gradient, and free it unless it has a fixed place, as in DDP's buckets."""
        self.optimizer.zero_grad(set_to_none=not self._keeps_gradients)

    def set_lr(self, lr: float) -> None:
        """Set and log the learning rate."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self._setup.log(f"{self._name}/lr", lr)


def load_policy(setup: Setup, make_optimizer: _MakeOptimizer | None) -> Model:
    """The model that samples. `make_optimizer` gets its trainable weights; without one it is frozen."""
    return Model(setup, "policy", setup.args.model, make_optimizer)


def load_reference(setup: Setup) -> Model:
    """The policy as it began. Under LoRA that is the loaded policy with its adapters off, not a second copy."""
    if not setup.args.lora_rank:
        return Model(setup, "reference", setup.args.model, None)
    reference = copy.copy(setup._models["policy"])
    reference._adapters_off = True
    return reference


def load_critic(setup: Setup, source: str, make_optimizer: _MakeOptimizer) -> Model:
    """A value model: a reward model with its own head, or a language model with a new one."""
    return Model(setup, "critic", source, make_optimizer)


@contextmanager
def _offloaded(models: Iterable[Model]) -> Iterator[None]:
    """Keep all but the policy's weights in host memory. Only storage moves, so DDP's and FSDP2's hooks stay valid."""
    tensors: list[Tensor] = []
    for model in filter(lambda model: model.here, models):
        if model._name != "policy":
            tensors += model._network.parameters()
        if model._trains:
            tensors += [x for state in model.optimizer.state.values() for x in state.values() if x.dim()]
    parked = []
    for tensor in tensors:
        storage = _tensor_files.local_part(tensor).untyped_storage()
        parked.append((storage, torch.UntypedStorage(storage.nbytes()).copy_(storage)))
        storage.resize_(0)
    yield
    torch.cuda.empty_cache()
    for storage, on_host in parked:
        storage.resize_(on_host.nbytes())
        storage.copy_(on_host)


# ---------------------------------------------------------------------------------------------------------------------
# 6. Samplers
# ---------------------------------------------------------------------------------------------------------------------

_Sample = tuple[np.ndarray, np.ndarray]  # token ids, and the sampler's log-probs of them


class _TorchEngine:
    """The sampler for machines without vLLM."""

    def __init__(self, setup: Setup, stop_ids: list[int]) -> None:
        self.setup, self.stop_ids = setup, stop_ids

    def wake(self, policy: Model) -> None:
        """Make a plain, unsharded model. Weights that need no merging, gathering or casting are shared, not copied."""
        weights = {name: tensor.to(self.setup._dtype) for name, tensor in policy._merged_weights()}
        self.lm = _torch_sampler.sampling_model(policy._network.lm, weights, policy._network.shares_prompts)

    def sleep(self) -> None:
        del self.lm

    def generate(self, prompts: list[Tensor], seeds: list[int], top_p: float) -> list[_Sample]:
        settings = _torch_sampler.Settings(
            max_new_tokens=self.setup.args.max_new_tokens,
            temperature=self.setup.args.temperature,
            top_p=top_p,
            stop_ids=self.stop_ids,
            cache_bytes=self.setup._plan.cache_bytes,
            prefill_tokens=self.setup._plan.micro_batch_tokens,
            cancelled=lambda: self.setup._interrupted,
        )
        return _torch_sampler.generate(self.lm, prompts, seeds, settings)


class _VllmEngine:
    """vLLM in this process. Consecutive ranks form one tensor-parallel engine, and must give it the same requests."""

    def __init__(self, setup: Setup, stop_ids: list[int]) -> None:
        for name, value in {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "WARNING"}.items():
            os.environ.setdefault(name, value)
        import vllm

        self.setup, self.stop_ids, self.vllm = setup, stop_ids, vllm
        options: dict[str, Any] = {"gpu_memory_utilization": setup.args.vllm_share or setup._plan.vllm_share}
        if setup._ranks.device.type == "cpu":
            options = {"enforce_eager": True, "kv_cache_memory_bytes": setup._plan.cache_bytes // 8, "block_size": 32}
            options["compilation_config"] = {"custom_ops": ["none"]}
        max_tokens = setup.args.max_prompt_tokens + setup.args.max_new_tokens
        self.llm = vllm.LLM(
            _model_files.resolve_model(setup.args.model),
            distributed_executor_backend="external_launcher",
            tensor_parallel_size=setup._plan.tensor_parallel,
            dtype=setup._dtype,
            load_format="dummy",  # every wake-up brings all weights
            max_model_len=max_tokens,
            max_num_seqs=256,
            max_num_batched_tokens=min(8192, 256 * max_tokens),
            enable_sleep_mode=True,
            enable_prefix_caching=True,
            logprobs_mode="processed_logprobs",
            generation_config="vllm",
            **options,
        )
        self.sleep()

    def wake(self, policy: Model) -> None:
        torch.cuda.empty_cache()
        self.llm.wake_up(tags=["weights"])
        self.llm.apply_model(lambda model: model.load_weights(policy._merged_weights()))
        torch.cuda.empty_cache()
        self.llm.wake_up(tags=["kv_cache"])

    def sleep(self) -> None:
        self.llm.sleep(level=2)  # frees the weights and the cache, and forgets cached prefixes

    def generate(self, prompts: list[Tensor], seeds: list[int], top_p: float) -> list[_Sample]:
        engine, samples = self.llm.llm_engine, {}
        for index, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True)):
            params = self.vllm.SamplingParams(
                temperature=self.setup.args.temperature,
                top_p=top_p,
                max_tokens=self.setup.args.max_new_tokens,
                stop_token_ids=self.stop_ids,
                seed=seed,
                logprobs=0,
                detokenize=False,
                output_kind=self.vllm.sampling_params.RequestOutputKind.FINAL_ONLY,
            )
            engine.add_request(str(index), self.vllm.inputs.tokens_input(prompt.tolist()), params)
        for turn in itertools.count():
            if not engine.has_unfinished_requests() or (turn % 32 == 0 and self._engine_interrupted()):
                break
            for result in engine.step():
                output = result.outputs[0]
                logprobs = [top[token].logprob for top, token in zip(output.logprobs, output.token_ids, strict=True)]
                samples[int(result.request_id)] = (np.array(output.token_ids, np.int32), np.array(logprobs, np.float32))
        engine.abort_request([str(index) for index in range(len(prompts)) if index not in samples])
        return [samples[index] for index in sorted(samples)]

    def _engine_interrupted(self) -> bool:
        """The ranks of one engine have to stop in the same turn."""
        signals = torch.tensor(int(self.setup._interrupted))
        dist.all_reduce(signals, group=self.vllm.distributed.get_tp_group().cpu_group)
        return bool(signals)


# ---------------------------------------------------------------------------------------------------------------------
# 7. Rollouts
# ---------------------------------------------------------------------------------------------------------------------


@dataclass(eq=False)
class Response:
    """One sampled and scored response."""

    problem: _prepare.Problem
    prompt_ids: Tensor  # the same object for all responses of a group
    ids: Tensor  # as sampled, with the end token if there was one
    sampler_logprobs: Tensor
    truncated: bool
    result: _score.Result

    @property
    def score(self) -> float:
        """The verifier's score in [0, 1], where 1 means correct."""
        return self.result.score


class _Interrupted(Exception):
    """A signal reached some rank while sampling."""


@functools.lru_cache(maxsize=2)
def _epoch_order(problems: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(problems)


def _gather_samples(
    ranks: _Ranks, samples: dict[int, _Sample], results: list[_score.Result]
) -> Iterator[tuple[Tensor, Tensor, _score.Result]]:
    """Every rank's samples and scores, in order. Per-token vectors travel as two flat arrays."""
    own = [(row, len(samples[row][0]), vars(result)) for row, result in zip(samples, results, strict=True)]
    _, lengths, all_results = zip(*sorted(itertools.chain(*ranks.gather(own))), strict=True)
    flat = torch.zeros(sum(lengths), dtype=torch.int32), torch.zeros(sum(lengths))
    ids, logprobs = (vector.split(lengths) for vector in flat)
    for row, sample in samples.items():
        ids[row].numpy()[:], logprobs[row].numpy()[:] = sample
    for vector in flat:
        ranks.sum(vector)
    return zip(ids, logprobs, (_score.Result(**result) for result in all_results), strict=True)


class Sampler:
    """Samples and scores responses, and hands all of them to every rank. Make it first: vLLM needs an empty GPU."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._stop_ids = _model_files.load_stop_ids(setup.args.model, setup._tokenizer)
        engine = _VllmEngine if setup._engine == "vllm" else _TorchEngine
        self._engine = engine(setup, self._stop_ids) if setup._ranks.is_actor else None

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Give the engine the policy's newest weights and the GPU's memory. It sleeps again on leaving."""
        setup, began, interrupted = self._setup, time.perf_counter(), False
        with _offloaded(setup._models.values()) if setup._plan.offload and self._engine else nullcontext():
            if self._engine:
                self._engine.wake(setup._models["policy"])
            try:
                yield
            except _Interrupted:
                interrupted = True
            if self._engine:
                self._engine.sleep()
        if interrupted:
            setup.stop("Interrupted.")
        setup.count("time/sample", time.perf_counter() - began)

    def rollout(self, prompts: int) -> list[list[Response]]:
        """A group of responses to each of the next so many training problems, which are reshuffled every epoch."""
        setup, args = self._setup, self._setup.args
        assert setup._train is not None
        problems, first = setup._train.problems, setup.state["problems_drawn"]
        setup.state["problems_drawn"] += prompts
        places = (divmod(draw, len(problems)) for draw in range(first, first + prompts))
        chosen = [problems[_epoch_order(len(problems), args.seed, epoch)[index]] for epoch, index in places]
        groups = self._sample(chosen, args.group_size, top_p=1.0, stream=0, first=first)

        responses = list(itertools.chain(*groups))
        setup.log("train/accuracy", torch.tensor([response.score == 1 for response in responses]))
        setup.log("train/response_length", torch.tensor([len(response.ids) for response in responses]))
        setup.log("train/truncated", torch.tensor([response.truncated for response in responses]))
        for status in ("no_answer", "timeout", "error"):
            setup.log(f"verifier/{status}", torch.tensor([response.result.status == status for response in responses]))
        setup.count("tokens/sampled", sum(len(response.ids) for response in responses))
        return groups

    def evaluation_sets(self) -> Iterator[tuple[str, list[list[Response]]]]:
        """The name of each evaluation set, and a group of responses to each of its problems."""
        args = self._setup.args
        for name, problems in self._setup._eval.items():
            yield name, self._sample(problems, args.eval_samples, args.eval_top_p, stream=1, first=0)

    def record(self, response: Response) -> dict[str, Any]:
        """A response as text, with its prompt, reference answer and score."""
        prompt = response.problem.prompt
        return {
            "question": prompt if isinstance(prompt, str) else prompt[-1]["content"],
            "prompt": self._setup._tokenizer.decode(response.prompt_ids.tolist()),
            "response": self._text(response.ids.tolist()),
            "answer": response.problem.answer,
            "score": response.score,
            "status": response.result.status,
            "truncated": response.truncated,
        }

    def _stop_if_interrupted(self) -> None:
        if any(self._setup._ranks.gather(self._setup._interrupted)):
            raise _Interrupted

    def _text(self, ids: list[int]) -> str:
        return self._setup._tokenizer.decode(ids[:-1] if ids[-1] in self._stop_ids else ids, skip_special_tokens=True)

    def _sample(
        self, problems: Sequence[_prepare.Problem], size: int, top_p: float, stream: int, first: int
    ) -> list[list[Response]]:
        setup, ranks, width = self._setup, self._setup._ranks, self._setup._plan.tensor_parallel
        prompts = [torch.tensor(setup._encode(problem)) for problem in problems]
        samples: dict[int, _Sample] = {}
        if self._engine:
            rows = np.array_split(np.arange(len(problems) * size), ranks.actors // width)[ranks.rank // width].tolist()
            # A response's random stream depends on which draw and which sample it is, and on nothing else.
            keys = [[setup.args.seed, stream, first + row // size, row % size] for row in rows]
            seeds = [int(np.random.SeedSequence(key).generate_state(1, np.uint64)[0]) >> 1 for key in keys]
            generated = self._engine.generate([prompts[row // size] for row in rows], seeds, top_p)
            samples = dict(list(zip(rows, generated, strict=False))[ranks.rank % width :: width])
        self._stop_if_interrupted()
        results = setup._reward.score(
            [self._text(ids.tolist()) for ids, _ in samples.values()],
            [problems[row // size].answer for row in samples],
            [problems[row // size].row for row in samples] if setup._reward.takes_row else None,
        )
        self._stop_if_interrupted()  # a signal to the whole job also ends the programs that a verifier is running
        responses = []
        for row, (ids, logprobs, result) in enumerate(_gather_samples(ranks, samples, results)):
            truncated = int(ids[-1]) not in self._stop_ids
            responses.append(Response(problems[row // size], prompts[row // size], ids, logprobs, truncated, result))
        _score.check_results([response.result for response in responses])
        return [responses[start : start + size] for start in range(0, len(responses), size)]


# ---------------------------------------------------------------------------------------------------------------------
# 8. Batches
# ---------------------------------------------------------------------------------------------------------------------


class Batch:
    """The responses of one step, group after group, as CPU tensors. Every rank holds the same one."""

    def __init__(self, groups: list[list[Response]]) -> None:
        self.responses = list(itertools.chain(*groups))
        self.lengths = torch.tensor([len(response.ids) for response in self.responses])  # [B]
        self.prompt_lengths = torch.tensor([len(response.prompt_ids) for response in self.responses])  # [B]
        self.scores = torch.tensor([response.score for response in self.responses], dtype=torch.float32)  # [B]
        self.truncated = torch.tensor([response.truncated for response in self.responses])  # [B]
        self.sampler_logprobs = torch.cat([response.sampler_logprobs for response in self.responses])  # [N]

    def __len__(self) -> int:
        return len(self.responses)

    def _by_prompt(self, rows: Iterable[int]) -> list[list[int]]:
        return [list(run) for _, run in itertools.groupby(rows, lambda row: id(self.responses[row].prompt_ids))]

    def _tokens(self, rows: Iterable[int]) -> int:
        """What sorted rows cost to run together."""
        return sum(
            len(self.responses[group[0]].prompt_ids) + sum(len(self.responses[row].ids) for row in group)
            for group in self._by_prompt(rows)
        )


class MicroBatch(_Row):
    """The responses of one forward pass on this rank, with T tokens in all. It may hold none."""

    def __init__(self, batch: Batch, rows: list[int], device: torch.device) -> None:
        groups = [[batch.responses[row] for row in group] for group in batch._by_prompt(rows)]
        pairs = [(group[0].prompt_ids, [response.ids for response in group]) for group in groups]
        super().__init__(pairs or [(torch.arange(1), [])], device)
        self._device = device
        index = torch.tensor(rows, dtype=torch.int64)
        self.lengths = batch.lengths[index]
        """The lengths of its responses, which add up to T."""
        self._rows = index.repeat_interleave(self.lengths)  # [T], each token's response
        shifts = batch.lengths.cumsum(0)[index] - self.lengths.cumsum(0)
        self._places = torch.arange(len(self._rows)) + shifts.repeat_interleave(self.lengths)  # [T], its place in N

    def select(self, per_token: Tensor) -> Tensor:
        """This micro-batch's tokens [T] out of the batch's [N]."""
        return per_token[self._places].to(self._device)

    def repeat(self, per_response: Tensor) -> Tensor:
        """One number per response of the batch [B], repeated for each of its tokens here [T]."""
        return per_response[self._rows].to(self._device)

    def aggregate(self, losses: Tensor, weights: Tensor) -> Tensor:
        """This micro-batch's part of a loss, from token losses [T] and `loss_weights` [B]."""
        return (losses * self.repeat(weights).to(losses.dtype)).sum()


def _pack(batch: Batch, rows: list[int], budget: int, copy_cost: float = 0) -> list[list[int]]:
    """Cut sorted rows into runs of at most `budget` tokens. A longer response gets a run of its own.

    A group begins in a run that is partly used only if all of it fits, or enough to be worth a copy of its prompt.
    Attention keeps a copy of the prompt's keys and values per response, which counts as `copy_cost` of the prompt.
    """
    runs: list[list[int]] = []
    room = 0.0
    for group in batch._by_prompt(rows):
        prompt = len(batch.responses[group[0]].prompt_ids)
        costs = [len(batch.responses[row].ids) + prompt * copy_cost for row in group]
        joins = room >= min(prompt + sum(costs), 4 * prompt)
        room = room - prompt if joins else 0
        for row, cost in zip(group, costs, strict=True):
            if cost > room:
                runs.append([])
                room = budget - prompt
            runs[-1].append(row)
            room -= cost
    return runs


def _deal_to_ranks(batch: Batch, rows: list[int], ranks: int) -> list[list[int]]:
    """Even token loads. Groups stay whole where that gives loads within 5%, and are cut ever finer where not."""
    groups, mean_load = batch._by_prompt(rows), batch._tokens(rows) // ranks
    for limit in (2 * mean_load, mean_load // 4, 0):
        pieces = [piece for group in groups for piece in _pack(batch, group, limit)]
        hands = deal([batch._tokens(piece) for piece in pieces], ranks)
        shares = [sorted(row for index in hand for row in pieces[index]) for hand in hands]
        loads = [batch._tokens(share) for share in shares]
        if max(loads) <= 1.05 * min(loads):
            break
    return shares


def _passes(model: Model, batch: Batch, rows: Tensor) -> list[list[int]]:
    """This rank's rows for each forward pass. All ranks make equally many, since FSDP2 communicates in every one."""
    setup, ranks = model._setup, model._setup._ranks
    on_cpu = ranks.device.type == "cpu"
    if not model._network.shares_prompts:
        budget = 0
    elif on_cpu and not setup.args.micro_batch_tokens:  # a CPU's small default leaves a long prompt too few responses
        budget = max(setup._plan.micro_batch_tokens, 2 * int(batch.prompt_lengths.max()))
    else:
        budget = setup._plan.micro_batch_tokens
    copy_cost = 0 if on_cpu else 1 / 12  # about the share of a token's activations that its keys and values take
    shares = _deal_to_ranks(batch, sorted(rows.tolist()), ranks.pool_size)
    packed = [_pack(batch, share, budget, copy_cost) for share in shares]
    own = packed[ranks.pool_rank]
    return own + [[]] * (max(1, *map(len, packed)) - len(own))


def micro_batches(model: Model, batch: Batch, rows: Tensor) -> Iterator[MicroBatch]:
    """This rank's share of one update on `rows`. Call `model.backward` once for each; DDP reduces in the last."""
    passes = _passes(model, batch, rows)
    for number, own_rows in enumerate(passes, 1):
        wrapped, is_last = model._wrapped, number == len(passes)
        with wrapped.no_sync() if isinstance(wrapped, DistributedDataParallel) and not is_last else nullcontext():
            yield MicroBatch(batch, own_rows, model._setup._ranks.device)


def predict(model: Model, batch: Batch, rows: Tensor | None = None) -> Tensor:
    """A policy's log-probs or a critic's values [N], without gradient and 0 outside `rows`.

    Every rank calls this and gets the result, whether or not it holds the model.
    """
    result = torch.zeros_like(batch.sampler_logprobs)
    if model.here:
        for own_rows in _passes(model, batch, torch.arange(len(batch)) if rows is None else rows):
            micro = MicroBatch(batch, own_rows, model._setup._ranks.device)
            result[micro._places] = model._infer(micro).cpu()
    return model._setup._ranks.sum(result)


# ---------------------------------------------------------------------------------------------------------------------
# 9. Evaluation
# ---------------------------------------------------------------------------------------------------------------------


def _majority_is_right(group: list[Response]) -> bool:
    """Responses without an answer do not vote, and a tie goes to the answer that was sampled first."""
    voters = [response for response in group if response.result.extracted is not None]
    votes = Counter(response.result.extracted for response in voters)
    return bool(voters) and max(voters, key=lambda response: votes[response.result.extracted]).score == 1


def evaluation_metrics(groups: list[list[Response]]) -> dict[str, float]:
    """avg@k with its standard error over problems, pass@k and maj@k, from k responses to each problem."""
    responses, k = list(itertools.chain(*groups)), len(groups[0])
    accuracy = np.array([[response.score == 1 for response in group] for group in groups]).mean(axis=1)  # [P]
    metrics = {
        f"avg@{k}": accuracy.mean(),
        "stderr": accuracy.std(ddof=1) / len(groups) ** 0.5 if len(groups) > 1 else math.nan,
        f"pass@{k}": (accuracy > 0).mean(),
        "finished": np.mean([not response.truncated for response in responses]),
        "response_length": np.mean([len(response.ids) for response in responses]),
    }
    # A reward file without `extract` gives nothing to vote on.
    if any(response.result.extracted is not None or response.result.status == "no_answer" for response in responses):
        metrics[f"maj@{k}"] = np.mean([_majority_is_right(group) for group in groups])
    return {name: float(value) for name, value in metrics.items()}


# ---------------------------------------------------------------------------------------------------------------------
# 10. Run folder
# ---------------------------------------------------------------------------------------------------------------------


class Run(Setup):
    """A set-up with a run folder: it counts the steps, evaluates, logs, saves and resumes. Rank 0 keeps the folder."""

    def __init__(self, args: Args, reference: bool = False, critic: str | None = None, critic_ranks: int = 0) -> None:
        require(args.data, "--data is empty; name a file, a folder or a Hub id")
        script = Path(getattr(sys.modules.get(type(args).__module__), "__file__", "run")).stem
        args.out = args.out or f"runs/{script}-{Path(args.model).name}-seed{args.seed}"
        super().__init__(args, reference, critic, critic_ranks)
        assert self._train is not None
        self._path = Path(args.out)
        self._folder = _run_folder.RunFolder(self._path) if self._ranks.rank == 0 else None
        contents = {"the script": script, "--data": self._train.fingerprint, "--reward": self._reward.fingerprint}
        self._saved_step, exported = self._ranks.gather(self._folder and self._folder.open(args, contents))[0]
        require(self._path.is_dir(), f"rank {self._ranks.rank} does not see --out {args.out}; use a shared file system")
        self._step: int = self._saved_step or 0
        if exported and self._step >= args.steps:
            say(f"{args.out} has finished its {self._step} steps; a larger --steps extends it.")
            self.close()
            raise SystemExit(0)

    def steps(self, sampler: Sampler) -> Iterator[int]:
        """Load the newest checkpoint, or evaluate the untrained model, and count the remaining steps from 1."""
        metrics: dict[str, Any] = {}
        if self._saved_step is not None:
            checkpoint = _run_folder.checkpoint_path(self._path, self._step)
            saved_state, metrics = _run_folder.read_progress(checkpoint)
            self.state.update(saved_state)
            for name, model in self._trained_models():
                _tensor_files.load_training_state(checkpoint, name, model._trained(), model.optimizer)
            say(f"Resuming {self.args.out} after step {self._step}.")
        if self._folder:
            self._folder.start_logs(self._step, evaluated="time/eval" in metrics)
        with closing(self), _relaunch.catching_signals(lambda: setattr(self, "_interrupted", True)):
            self._conclude(sampler, metrics)
            remaining, quiet = range(self._step + 1, self.args.steps + 1), True if self._ranks.rank else None
            for step in tqdm(remaining, initial=self._step, total=self.args.steps, unit="step", disable=quiet):
                self._began = time.perf_counter()
                yield step
            self._save()
            self._export()
            if self._folder:
                say(_run_folder.summary(self._path))
            if self._folder and self.args.plot:
                subprocess.run([sys.executable, _SCRIPTS / "plot.py", self._path], check=False)
        self._ranks.gather(None)  # no rank leaves, and so ends the job, while rank 0 still writes

    def end_step(self, sampler: Sampler, batch: Batch) -> None:
        """Check the sampler against the trainer, then evaluate, log and save as is due."""
        metrics = self._collect_metrics()
        metrics["time/step"] = time.perf_counter() - self._began
        metrics["time/update"] = metrics["time/step"] - metrics["time/sample"]
        self._check_gap(batch, metrics)
        self._step += 1
        if self._folder:
            shown = batch.responses[:: max(1, len(batch) // 4)][:4]
            self._folder.append("samples.jsonl", self._step, [sampler.record(response) for response in shown])
        self._conclude(sampler, metrics)
        if self.args.save_every and self._step % self.args.save_every == 0:
            self._save()
        if any(self._ranks.gather(self._interrupted)) and self._step < self.args.steps:
            self.stop("Interrupted.")

    def stop(self, message: str) -> NoReturn:
        """Save the run as it was after the last step and end the program. All ranks call this, before any update."""
        self._save()
        if not any(self._ranks.gather(self._interrupted)):
            self._export()
        self.close()
        self._ranks.gather(None)
        message += f" Step {self._step} is saved in {self.args.out}; the same command resumes."
        raise SystemExit(message if self._folder else 1)

    def close(self) -> None:
        """End the verifier's workers and wandb, and unlock the folder. `steps` does this when it ends in any way."""
        self._reward.close()
        if self._folder:
            self._folder.close()

    def _collect_metrics(self) -> dict[str, Any]:
        own = {name: (float(total), count) for name, (total, count) in self._means.items() if count}
        means, totals = zip(*self._ranks.gather((own, self._totals)), strict=True)
        self._means.clear()
        self._totals.clear()
        metrics = {name: max(rank.get(name, 0) for rank in totals) for name in set().union(*totals)}
        for name in set().union(*means):
            sums, counts = zip(*(rank[name] for rank in means if name in rank), strict=True)
            metrics[name] = sum(sums) / sum(counts)
        return metrics

    def _check_gap(self, batch: Batch, metrics: dict[str, Any]) -> None:
        if "sampler/logprob_gap" not in metrics and "policy/loss" not in metrics:
            # The policy did not run in this step, as in critic warm-up, so try it on one response per rank.
            rows = torch.arange(min(len(batch), self._ranks.actors))
            gaps = (predict(self._models["policy"], batch, rows) - batch.sampler_logprobs).abs()
            metrics["sampler/logprob_gap"] = gaps[: int(batch.lengths[rows].sum())].mean().item()
        gap = metrics.get("sampler/logprob_gap", 0)
        limit = self.args.max_logprob_gap or (0.005 if self._dtype == torch.float32 else 0.25)
        require(
            not gap > limit,
            f"the sampler's log-probs differ from the trainer's by {gap:.3g} per token at step {self._step + 1}, so "
            f"its weights are probably stale; this step is not saved. If the gap is only rounding, raise "
            f"--max-logprob-gap above {limit} and consider --tis-cap 2",
        )

    def _conclude(self, sampler: Sampler, metrics: dict[str, Any]) -> None:
        """Make this the point that a checkpoint returns to, evaluate if that is due and not done, and log the step."""
        self._progress = copy.deepcopy(self.state), metrics
        due = self._eval and (self._step % self.args.eval_every == 0 or self._step == self.args.steps)
        if due and "time/eval" not in metrics:
            scores: dict[str, float] = {}
            shown = []
            with sampler.awake():
                for name, groups in sampler.evaluation_sets():
                    scores |= {f"eval/{name}/{key}": value for key, value in evaluation_metrics(groups).items()}
                    shown += [{"set": name, **sampler.record(group[0])} for group in groups[:3]]
            metrics |= scores | {"time/eval": self._totals.pop("time/sample")}
            if self._folder:
                self._folder.append("eval_samples.jsonl", self._step, shown)
        if self._folder and metrics:
            say(self._folder.log_step(self._step, metrics))

    def _trained_models(self) -> list[tuple[str, Model]]:
        return [(name, model) for name, model in self._models.items() if model.here and model._trains]

    def _write(self, name: str, write: Callable[[Path], dict[str, str]]) -> None:
        """Let all ranks write into a folder set aside, which gets its real name only once it is whole."""
        with _run_folder.explaining_write_errors(self._path / name):
            aside = self._ranks.gather(self._folder and str(self._folder.begin(name)))[0]
            checksums = self._ranks.gather(write(Path(aside)))
            if self._folder:
                self._folder.commit(name, self._step, {file: crc for part in checksums for file, crc in part.items()})

    def _save(self) -> None:
        def write(folder: Path) -> dict[str, str]:
            if self._folder:
                _run_folder.write_progress(folder, *self._progress)
            checksums: dict[str, str] = {}
            for name, model in self._trained_models():
                tensors = _tensor_files.training_state(model._trained(), model.optimizer)
                checksums |= _tensor_files.save(tensors, folder, name)
            return checksums

        if self._saved_step != self._step:
            self._write(f"checkpoints/step_{self._step}", write)
            self._saved_step = self._step
            if self._folder:
                self._folder.prune(self.args.keep_checkpoints)

    def _export(self) -> None:
        """Write model/, and adapter/ under LoRA, for `from_pretrained`."""
        policy, dtype = self._models["policy"], getattr(torch, self.args.save_dtype)

        def write_adapter(folder: Path) -> dict[str, str]:
            if not policy.here:
                return {}
            if self._folder:
                base = _model_files.resolve_model(self.args.model)
                config = dataclasses.replace(policy._lora, base_model_name_or_path=base, task_type="CAUSAL_LM")
                config.save_pretrained(folder)
            weights = (
                ("base_model.model." + name.removeprefix("lm.").replace(".default", ""), weight)
                for name, weight in policy._trained().items()
            )
            return _tensor_files.save(weights, folder, "adapter_model", file_bytes=math.inf)

        def write_model(folder: Path) -> dict[str, str]:
            if not policy.here:
                return {}
            if self._folder:
                generation = copy.deepcopy(policy._network.lm.generation_config)
                generation.eos_token_id = _model_files.load_stop_ids(self.args.model, self._tokenizer)
                generation.to_json_file(folder / "generation_config.json")
                self._config.dtype = dtype
                self._config.save_pretrained(folder)
                self._tokenizer.save_pretrained(folder)
            return _tensor_files.save(((name, x.to(dtype)) for name, x in policy._merged_weights()), folder, "model")

        if self.args.lora_rank:
            self._write("adapter", write_adapter)
        self._write("model", write_model)
