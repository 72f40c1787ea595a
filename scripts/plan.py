"""Estimate each GPU's peak memory from a model's config, and choose settings that fit. Loads no weights.

    python scripts/plan.py --model Qwen2.5-32B --plan-for 64x80 [--critic] [--reference]

A GPU takes turns at training and sampling, so the plan is two sums of bytes, and both must fit. The terms are
explained in docs/memory.md. They are estimates, and have not been checked on a GPU.
"""

import copy
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import torch
import transformers
import tyro

import model_files

_T = TypeVar("_T")
_Terms = dict[str, int]  # bytes on one GPU, by what holds them

_GIB = 2**30
_USABLE_SHARE = 0.9  # of a card; the rest is left to the allocator's fragmentation
_CONTEXT_BYTES = 3 * _GIB // 2  # CUDA context and NCCL buffers
_SLEEPING_VLLM_BYTES = _GIB  # CUDA graphs and buffers outlive sleep
_WORK_SPACE_BYTES = {"vllm": 3 * _GIB, "torch": 2 * _GIB}  # a sampler's activations and logits
_LOGIT_BYTES = 4 * 4 * 2**27  # four fp32 buffers of one chunk each
_LEAST_SEQUENCES = 4  # of full length, in one sampler's cache
_USEFUL_SEQUENCES = 16  # with fewer, a larger tensor-parallel group is worth its communication
_MICRO_BATCH_TOKENS = (16384, 8192, 4096, 2048, 1024)
_CPU_CACHE_BYTES = 2 * _GIB
_CPU_VLLM_SHARE = 0.1  # vLLM wants a positive share even where the cache is given in bytes


def parse_hardware(text: str) -> tuple[int, float]:
    """Read `64x80` as 64 GPUs of 80 GiB each."""
    match = re.fullmatch(r"(\d+)x(\d+(?:\.\d+)?)(?:gi?b)?", text.strip().lower())
    if match is None or int(match[1]) == 0 or float(match[2]) == 0:
        raise SystemExit(f"error: cannot read --plan-for {text}; give a GPU count and the GB of each, such as 64x80")
    return int(match[1]), float(match[2])


# ---- What is asked, and the answer ----


@dataclass(frozen=True, kw_only=True)
class Job:
    """A run and its hardware. The last five fields are the user's explicit choices; None leaves one to the plan."""

    config: Any
    gpus: int
    gpu_gb: float | None  # GiB of each; None means CPU ranks
    max_prompt_tokens: int
    max_new_tokens: int
    engine: str  # "vllm" or "torch"
    host_bytes: int | None = None  # a CPU rank is refused only if its weights and optimizer alone take more
    compute_bytes: int = 2
    reference: bool = False
    critic_config: Any = None
    critic_ranks: int = 0  # the last N of `gpus` hold the critic and nothing else
    lora_rank: int = 0
    parallel: str | None = None  # "ddp" or "fsdp"
    tensor_parallel: int | None = None
    micro_batch_tokens: int | None = None
    activation_checkpointing: bool | None = None
    offload: bool | None = None

    @property
    def actor_ranks(self) -> int:
        """How many ranks hold the policy and sample."""
        return self.gpus - self.critic_ranks

    @property
    def sequence_tokens(self) -> int:
        """The length of the longest prompt with the longest response."""
        return self.max_prompt_tokens + self.max_new_tokens


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The settings to run with, and what they cost. If nothing fits, these are the most frugal ones."""

    parallel: str
    tensor_parallel: int
    micro_batch_tokens: int
    activation_checkpointing: bool
    offload: bool
    vllm_share: float  # vLLM's gpu_memory_utilization: its weights, cache and work space
    cache_bytes: int  # the sampler's KV cache on each rank
    training_bytes: int  # peak on the fullest GPU
    sampling_bytes: int
    fits: bool
    table: str
    advice: str  # a sentence on what would fit; empty if this does


@dataclass(frozen=True, kw_only=True)
class _Settings:
    """One candidate for the choices that a `Job` may leave open."""

    parallel: str
    tensor_parallel: int
    micro_batch_tokens: int
    activation_checkpointing: bool
    offload: bool


# ---- A model's sizes ----


@dataclass(frozen=True, kw_only=True)
class _Shape:
    """The sizes of one model, in elements."""

    parameters: int
    stored_in_bf16: bool
    root: int  # outside the decoder layers: embedding, last norm and head
    head: int  # 0 for a critic, whose head is a single row
    largest_tensor: int
    adapter_per_rank: int  # LoRA's parameters at rank 1
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_size: int


def _measure(config: Any, *, critic: bool = False) -> _Shape:
    """Build the model on the meta device, where tensors have shapes but no memory, and count."""
    stored_in_bf16 = config.dtype in (None, torch.bfloat16)  # a published shape names no dtype
    try:
        with torch.device("meta"):
            # A copy, because building a model writes into its config.
            model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))
    except ValueError:
        flag = "the critic" if critic else "--model"
        raise SystemExit(f"error: {flag} is a {config.model_type} model; use a causal language model") from None
    head = 0 if critic else model.get_output_embeddings().weight.numel()
    model = model.base_model if critic else model
    config = config.get_text_config()

    stacks = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    layer_weights = list(max(stacks, key=len).parameters())
    sizes = [weight.numel() for weight in model.parameters()]
    heads = getattr(config, "num_attention_heads", 1)
    return _Shape(
        parameters=sum(sizes),
        stored_in_bf16=stored_in_bf16,
        root=sum(sizes) - sum(weight.numel() for weight in layer_weights),
        head=head,
        largest_tensor=max(sizes),
        adapter_per_rank=sum(sum(weight.shape) for weight in layer_weights if weight.ndim == 2),
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        mlp=getattr(config, "intermediate_size", None) or getattr(config, "n_inner", None) or 4 * config.hidden_size,
        heads=heads,
        kv_heads=getattr(config, "num_key_value_heads", None) or heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // heads,
    )


def _layer_activation_bytes(shape: _Shape, compute_bytes: int) -> int:
    """What one decoder layer saves for the backward pass, per token."""
    norms = 2 * 2 * 4 * shape.hidden  # two norms, each with its input and its result in fp32
    projection_inputs = 5 * shape.hidden  # autocast makes a copy for each of q, k, v, gate and up
    attention = 5 * shape.heads * shape.head_size  # q, k and v at full width, the output and its joined copy
    mlp = 4 * shape.mlp  # gate, its activation, up, and their product
    return norms + compute_bytes * (projection_inputs + attention + mlp)


def _sequence_cache_bytes(job: Job, shape: _Shape, tensor_parallel: int) -> int:
    """One GPU's part of the keys and values of one full-length sequence."""
    kv_heads = max(shape.kv_heads // tensor_parallel, 1)  # vLLM repeats heads when there are too few to share out
    return job.sequence_tokens * shape.layers * 2 * kv_heads * shape.head_size * job.compute_bytes


# ---- Bytes on one GPU ----


def _state_terms(job: Job, settings: _Settings, shape: _Shape, name: str, ranks: int) -> _Terms:
    """The weights, gradients and AdamW state of a model that trains on `ranks` ranks."""
    shards = ranks if settings.parallel == "fsdp" else 1
    trainable = job.lora_rank * shape.adapter_per_rank if job.lora_rank else shape.parameters
    frozen = shape.parameters if job.lora_rank else 0
    frozen_bytes = job.compute_bytes if shape.stored_in_bf16 else 4  # LoRA's base is never rounded
    return {
        f"{name} weights": (4 * trainable + frozen_bytes * frozen) // shards,
        f"{name} gradients": 4 * trainable // shards,
        f"{name} optimizer": 8 * trainable // shards,
    }


def _pass_terms(job: Job, settings: _Settings, shape: _Shape) -> _Terms:
    """What exists only during one micro-batch's forward and backward pass."""
    full_training = not job.lora_rank
    autocast = settings.parallel == "ddp" and full_training and job.compute_bytes < 4

    copies = job.compute_bytes * shape.parameters if autocast else 0
    if settings.parallel == "fsdp":
        layer = (shape.parameters - shape.root) // shape.layers
        copies = job.compute_bytes * (shape.root + 2 * layer)
        if full_training:
            copies += job.compute_bytes * shape.root + 4 * layer  # their gradients, before they are reduced

    tokens = max(settings.micro_batch_tokens, job.sequence_tokens)
    layer_bytes = _layer_activation_bytes(shape, job.compute_bytes)
    saved = shape.layers * layer_bytes
    if settings.activation_checkpointing:
        input_bytes = shape.hidden * (4 if autocast else job.compute_bytes)
        saved = shape.layers * input_bytes + layer_bytes  # every layer's input, and one layer recomputed
    in_flight = layer_bytes // 2  # the gradients passing through one layer

    logits = _LOGIT_BYTES if shape.head else 0
    head_gradient = 4 * shape.head if full_training else 0
    return {
        "working copies of weights": copies,
        "activations": tokens * (saved + in_flight),
        "logits and head gradient": logits + head_gradient,
    }


def _resident_terms(job: Job, settings: _Settings, policy: _Shape, critic: _Shape | None) -> _Terms:
    """What an actor rank holds between passes."""
    terms = _state_terms(job, settings, policy, "policy", job.actor_ranks)
    if job.reference and not job.lora_rank:
        shards = job.actor_ranks if settings.parallel == "fsdp" else 1
        terms["reference weights"] = job.compute_bytes * policy.parameters // shards
    if critic and not job.critic_ranks:
        terms |= _state_terms(job, settings, critic, "critic", job.gpus)
    return terms


def _training_terms(job: Job, settings: _Settings, policy: _Shape, critic: _Shape | None) -> _Terms:
    """An actor rank's peak while training."""
    passes = [_pass_terms(job, settings, policy)]
    if critic and not job.critic_ranks:
        passes.append(_pass_terms(job, settings, critic))
    terms = _resident_terms(job, settings, policy, critic) | max(passes, key=_total)
    if job.engine == "vllm":
        terms["sleeping vLLM"] = _SLEEPING_VLLM_BYTES
    return terms


def _sampling_terms(job: Job, settings: _Settings, policy: _Shape, critic: _Shape | None) -> _Terms:
    """An actor rank's peak while sampling. The cache takes whatever is left, but no less than it needs."""
    absent = []
    if settings.parallel == "fsdp":  # under DDP the gradients live in buckets, which stay
        absent += ["policy gradients", "critic gradients"]
    if settings.offload:
        absent += ["policy optimizer", "reference weights", "critic weights", "critic optimizer"]
    terms = {name: size for name, size in _resident_terms(job, settings, policy, critic).items() if name not in absent}
    terms["weight sync"] = 4 * policy.largest_tensor
    terms["sampler weights"] = job.compute_bytes * policy.parameters // settings.tensor_parallel
    terms["sampler work space"] = _WORK_SPACE_BYTES[job.engine]

    if job.gpu_gb is None:
        return terms | {"sampler cache": _CPU_CACHE_BYTES}
    left = _usable_bytes(job.gpu_gb) - _CONTEXT_BYTES - _total(terms)
    least = _LEAST_SEQUENCES * _sequence_cache_bytes(job, policy, settings.tensor_parallel)
    return terms | {"sampler cache": max(left, least)}


def _phases(job: Job, settings: _Settings, policy: _Shape, critic: _Shape | None) -> dict[str, _Terms]:
    """Every peak that has to fit, by the name of its column in the table."""
    phases = {
        "training": _training_terms(job, settings, policy, critic),
        "sampling": _sampling_terms(job, settings, policy, critic),
    }
    if critic and job.critic_ranks:
        state = _state_terms(job, settings, critic, "critic", job.critic_ranks)
        phases["critic ranks"] = state | _pass_terms(job, settings, critic)
    return {name: terms | {"CUDA and NCCL": _CONTEXT_BYTES} for name, terms in phases.items()}


def _total(terms: _Terms) -> int:
    return sum(terms.values())


def _usable_bytes(gpu_gb: float) -> int:
    return int(_USABLE_SHARE * gpu_gb * _GIB)


# ---- Choosing ----


def make(job: Job) -> Plan:
    """Choose the settings that `job` leaves open, and estimate their memory. Refusing is up to the caller."""
    policy = _measure(job.config)
    critic = None if job.critic_config is None else _measure(job.critic_config, critic=True)
    _check(job, policy)
    settings = _choose(job, policy, critic)
    fits = _fits(job, settings, policy, critic)
    advice = "" if fits else _advice(job, policy, critic)
    state_bytes = _total(_resident_terms(job, settings, policy, critic))
    if job.host_bytes and job.gpu_gb is None and state_bytes > job.host_bytes:
        fits = False
        advice = (
            f"No GPU was found, and weights and optimizer alone take {state_bytes / _GIB:.0f} GiB of this machine's "
            f"{job.host_bytes / _GIB:.0f}. Use a smaller --model or --preset demo, or add --plan-for 8x80."
        )

    phases = _phases(job, settings, policy, critic)
    sampler_bytes = sum(size for name, size in phases["sampling"].items() if name.startswith("sampler"))
    vllm_share = _CPU_VLLM_SHARE if job.gpu_gb is None else min(sampler_bytes / (job.gpu_gb * _GIB), _USABLE_SHARE)
    return Plan(
        **vars(settings),
        vllm_share=vllm_share,
        cache_bytes=phases["sampling"]["sampler cache"],
        training_bytes=max(_total(terms) for name, terms in phases.items() if name != "sampling"),
        sampling_bytes=_total(phases["sampling"]),
        fits=fits,
        table=_table(job, settings, policy, critic),
        advice=advice,
    )


def _check(job: Job, policy: _Shape) -> None:
    """Exit if no amount of memory could run this job."""
    if job.critic_ranks and job.critic_config is None:
        raise SystemExit(f"error: --critic-ranks {job.critic_ranks} is set, but there is no critic; drop the flag")
    if not 0 <= job.critic_ranks < job.gpus:
        raise SystemExit(
            f"error: --critic-ranks {job.critic_ranks} must lie between 0 and {job.gpus - 1}, to leave the actor one "
            f"of the {job.gpus} ranks; change it, or raise --nproc"
        )
    size = job.tensor_parallel
    if size is None or size == 1:
        return
    if job.engine != "vllm":
        raise SystemExit(f"error: --tensor-parallel {size} needs vLLM; drop the flag, or pass --engine vllm")
    possible = _tensor_parallel_sizes(job, policy)
    if size not in possible:
        raise SystemExit(
            f"error: --tensor-parallel {size} cannot split {job.actor_ranks} sampling rank(s), {policy.heads} "
            f"attention heads and {policy.kv_heads} KV heads evenly; use one of {possible}"
        )


def _tensor_parallel_sizes(job: Job, policy: _Shape) -> list[int]:
    """The group sizes that the sampler can run with, smallest first."""
    if job.engine != "vllm":
        return [1]
    sizes = []
    for size in range(1, min(job.actor_ranks, policy.heads) + 1):
        divides = job.actor_ranks % size == 0 and policy.heads % size == 0 and policy.mlp % size == 0
        if divides and (policy.kv_heads % size == 0 or size % policy.kv_heads == 0):
            sizes.append(size)
    return sizes


def _options(explicit: _T | None, choices: Sequence[_T]) -> Sequence[_T]:
    return choices if explicit is None else [explicit]


def _choose(job: Job, policy: _Shape, critic: _Shape | None) -> _Settings:
    """Return the first settings that fit, trying fast ones before frugal ones; if none does, the last."""
    if job.gpu_gb is None:
        return _Settings(
            parallel=job.parallel or "ddp",
            tensor_parallel=job.tensor_parallel or 1,
            micro_batch_tokens=job.micro_batch_tokens or 640,
            activation_checkpointing=bool(job.activation_checkpointing),
            offload=bool(job.offload),
        )
    can_shard = max(job.actor_ranks, job.critic_ranks) > 1
    # The longest sequence has to fit anyway, so a micro-batch below its length would save nothing.
    lengths = [max(tokens, job.sequence_tokens) for tokens in _MICRO_BATCH_TOKENS]
    for parallel, offload, checkpointing, tokens in itertools.product(
        _options(job.parallel, ["ddp", "fsdp"] if can_shard else ["ddp"]),
        _options(job.offload, [False, True]),
        _options(job.activation_checkpointing, [False, True]),
        _options(job.micro_batch_tokens, lengths),
    ):
        settings = _Settings(
            parallel=parallel,
            tensor_parallel=1,
            micro_batch_tokens=tokens,
            activation_checkpointing=checkpointing,
            offload=offload,
        )
        settings = _with_tensor_parallel(job, settings, policy, critic)
        if _fits(job, settings, policy, critic):
            break
    return settings


def _with_tensor_parallel(job: Job, settings: _Settings, policy: _Shape, critic: _Shape | None) -> _Settings:
    """Take the smallest group that leaves a useful cache; if none does, the largest."""
    within_a_node = [size for size in _tensor_parallel_sizes(job, policy) if size in (1, 2, 4, 8)]
    for size in _options(job.tensor_parallel, within_a_node):
        settings = replace(settings, tensor_parallel=size)
        if _cached_sequences(job, settings, policy, critic) >= _USEFUL_SEQUENCES:
            break
    return settings


def _cached_sequences(job: Job, settings: _Settings, policy: _Shape, critic: _Shape | None) -> int:
    cache_bytes = _sampling_terms(job, settings, policy, critic)["sampler cache"]
    return cache_bytes // _sequence_cache_bytes(job, policy, settings.tensor_parallel)


def _fits(job: Job, settings: _Settings, policy: _Shape, critic: _Shape | None) -> bool:
    peak = max(_total(terms) for terms in _phases(job, settings, policy, critic).values())
    return job.gpu_gb is None or peak <= _usable_bytes(job.gpu_gb)


# ---- Reporting ----


def _advice(job: Job, policy: _Shape, critic: _Shape | None) -> str:
    """Plan again with one kind of change at a time, and list the smallest of each kind that fits."""
    explicit = ("parallel", "tensor_parallel", "micro_batch_tokens", "activation_checkpointing", "offload")
    unset: dict[str, Any] = {name: None for name in explicit if getattr(job, name) is not None}
    flags = ", ".join("--" + name.replace("_", "-") for name in unset)
    lora_ranks = [rank for rank in (32, 8) if not job.lora_rank or rank < job.lora_rank]
    lengths = [2**power for power in range(17, 7, -1) if 2**power < job.max_new_tokens]
    kinds = [
        {f"{flags} left unset": replace(job, **unset)},
        _larger_jobs(job),
        {f"--lora-rank {rank}": replace(job, lora_rank=rank) for rank in lora_ranks},
        {f"--max-new-tokens {length}": replace(job, max_new_tokens=length) for length in lengths},
    ]
    mends = [_first_fit(kind, policy, critic) for kind in kinds]
    if not any(mends[2:]) and not job.lora_rank:  # neither is enough alone, so try the two together
        both = {f"--lora-rank 32 {text}": replace(shorter, lora_rank=32) for text, shorter in kinds[-1].items()}
        mends.append(_first_fit(both, policy, critic))
    if not any(mends):
        return "Use a smaller model, or GPUs with more memory."
    return "It would fit with " + ", or with ".join(mend for mend in mends if mend) + "."


def _larger_jobs(job: Job) -> dict[str, Job]:
    """The same job on 2 or 4 GPUs or on whole nodes of 8, with the critic's share of them kept."""
    jobs = {}
    for gpus in (2, 4, *range(8, 1025, 8)):
        larger = replace(job, gpus=gpus, critic_ranks=job.critic_ranks * gpus // job.gpus)
        if gpus > job.gpus and larger.actor_ranks % (job.tensor_parallel or 1) == 0:
            split = f" and --critic-ranks {larger.critic_ranks}" if job.critic_ranks else ""
            jobs[f"{gpus} GPUs of {job.gpu_gb:g} GB{split}"] = larger
    return jobs


def _first_fit(jobs: dict[str, Job], policy: _Shape, critic: _Shape | None) -> str | None:
    for description, job in jobs.items():
        if _fits(job, _choose(job, policy, critic), policy, critic):
            return description
    return None


def _table(job: Job, settings: _Settings, policy: _Shape, critic: _Shape | None) -> str:
    """The settings, then on GPUs one row per term and one column per phase."""
    count = f"{policy.parameters / 1e9:.2f}B" if policy.parameters >= 1e9 else f"{policy.parameters / 1e6:.1f}M"
    hardware = f"{job.gpus} CPU rank(s)" if job.gpu_gb is None else f"{job.gpus} x {job.gpu_gb:.4g} GiB"
    lines = [f"memory plan: {count} parameters on {hardware}, sequences of up to {job.sequence_tokens:,} tokens"]
    lines += [f"  {name.replace('_', ' ')}: {value}" for name, value in vars(settings).items()]
    if job.gpu_gb is None:
        return "\n".join(lines)

    phases = _phases(job, settings, policy, critic)
    names = [name for terms in phases.values() for name, size in terms.items() if size]
    lines += ["", _row("estimated GiB per GPU", list(phases))]
    for name in dict.fromkeys(names):
        lines.append(_row(name, [f"{terms[name] / _GIB:.1f}" if terms.get(name) else "-" for terms in phases.values()]))
    lines.append(_row("peak", [f"{_total(terms) / _GIB:.1f}" for terms in phases.values()]))
    lines += ["", f"  sampler cache: {_cached_sequences(job, settings, policy, critic):,} full-length sequences"]
    verdict = "yes" if _fits(job, settings, policy, critic) else "no"
    lines.append(f"  fits: {verdict} ({_usable_bytes(job.gpu_gb) / _GIB:.1f} GiB of each GPU are usable)")
    return "\n".join(lines)


def _row(label: str, cells: list[str]) -> str:
    return f"  {label:<26}" + "".join(f"{cell:>14}" for cell in cells)


# ---- Command line ----


@dataclass(frozen=True, kw_only=True)
class _Args:
    """Print a run's memory plan. The exit status is non-zero if it does not fit."""

    model: str
    """A folder, a Hub id, or a short name such as Qwen2.5-32B."""
    plan_for: str
    """The hardware: 64x80 is 64 GPUs of 80 GB."""
    max_prompt_tokens: int = 2048
    """The longest prompt."""
    max_new_tokens: int = 20480
    """The longest response."""
    engine: Literal["vllm", "torch"] = "vllm"
    """The sampler."""
    critic: bool = False
    """Also train a critic of the policy's shape, as PPO and VAPO do."""
    critic_ranks: int = 0
    """Give the critic this many of the GPUs to itself. Implies --critic."""
    reference: bool = False
    """Also hold a frozen reference model, as a KL penalty does."""
    lora_rank: int = 0
    """Train adapters of this rank on all linear layers; 0 trains every weight."""
    parallel: Literal["auto", "ddp", "fsdp"] = "auto"
    """Whether each rank holds the whole model or a shard. This flag and those below are chosen if left out."""
    tensor_parallel: int | None = None
    """GPUs per vLLM engine."""
    micro_batch_tokens: int | None = None
    """Tokens per forward and backward pass."""
    activation_checkpointing: bool | None = None
    """Recompute each layer in the backward pass."""
    offload: bool | None = None
    """Move optimizer state, critic and reference to the host while sampling."""


def _main(args: _Args) -> None:
    for name, least in {"max_prompt_tokens": 1, "max_new_tokens": 1, "micro_batch_tokens": 1, "lora_rank": 0}.items():
        value = getattr(args, name)
        if value is not None and value < least:
            raise SystemExit(f"error: --{name.replace('_', '-')} is {value}; it must be at least {least}")
    gpus, gpu_gb = parse_hardware(args.plan_for)
    config = model_files.load_config_or_published(args.model)
    job = Job(
        config=config,
        gpus=gpus,
        gpu_gb=gpu_gb,
        max_prompt_tokens=args.max_prompt_tokens,
        max_new_tokens=args.max_new_tokens,
        engine=args.engine,
        reference=args.reference,
        critic_config=config if args.critic or args.critic_ranks else None,
        critic_ranks=args.critic_ranks,
        lora_rank=args.lora_rank,
        parallel=None if args.parallel == "auto" else args.parallel,
        tensor_parallel=args.tensor_parallel,
        micro_batch_tokens=args.micro_batch_tokens,
        activation_checkpointing=args.activation_checkpointing,
        offload=args.offload,
    )
    plan = make(job)
    print(plan.table, flush=True)
    if not plan.fits:
        raise SystemExit(f"error: {args.model} does not fit on {args.plan_for}. {plan.advice}")


if __name__ == "__main__":
    _main(tyro.cli(_Args))
