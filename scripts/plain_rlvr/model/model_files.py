"""Find a model by folder, Hub id or short name, and read its files. A missing or damaged file is a one-line error."""

import copy
import functools
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from safetensors import SafetensorError
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from plain_rlvr.console import require, user_error, warn
from plain_rlvr.data.cells import ChatFormat
from plain_rlvr.data.prompts import end_of_turn
from plain_rlvr.model import attention
from plain_rlvr.storage import atomic, saved_models

# The two layouts of multimodal checkpoints, and the names of their weights in a text model.
_TEXT_WEIGHTS = {r"^language_model\.": "", r"^model\.language_model\.": "model."}
# Weights that a critic may leave unused: an LM head, the parts for images and sound, and further layers, as for MTP.
_NO_VALUE_HEAD = re.compile(
    r"lm_head|embed_out|vis|image|audio|projector|connector|mtp|rotary|^(\w*model\.|transformer\.)*(layers|h)\.\d+\."
)
_OWNERS = {
    "qwen": "Qwen",
    "smollm": "HuggingFaceTB",
    "llama": "meta-llama",
    "meta-llama": "meta-llama",
    "deepseek": "deepseek-ai",
}

_PUBLISHED_FIELDS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
    "max_position_embeddings",
)
# An instruction-tuned model has its base model's shape. The context is the shorter of the two.
_PUBLISHED = {
    "qwen/qwen2.5-0.5b": ("qwen2", 24, 896, 4864, 14, 2, 151936, True, 32768),
    "qwen/qwen2.5-1.5b": ("qwen2", 28, 1536, 8960, 12, 2, 151936, True, 32768),
    "qwen/qwen2.5-7b": ("qwen2", 28, 3584, 18944, 28, 4, 152064, False, 32768),
    "qwen/qwen2.5-14b": ("qwen2", 48, 5120, 13824, 40, 8, 152064, False, 32768),
    "qwen/qwen2.5-32b": ("qwen2", 64, 5120, 27648, 40, 8, 152064, False, 32768),
    "deepseek-ai/deepseek-math-7b": ("llama", 30, 4096, 11008, 32, 32, 102400, False, 4096),
}


pinned: dict[str, str] = {}
"""What each model's name means to the set-up of this process: a run's step, a run's own copy, or a Hub commit."""
snapshots: dict[str, str] = {}
"""The folders in the Hub's cache of models that a job of several ranks has fetched."""


@dataclass(frozen=True)
class ModelFiles:
    """A resolved model path. Do not cache it: a live run may save a newer checkpoint."""

    name: str
    role: str
    flag: str  # what error messages call it
    base: str  # the name itself, or the model that a checkpoint builds on
    updates: saved_models.Updates

    @property
    def folder(self) -> str:
        """The folder or Hub id with the config, the tokenizer, and the weights before the updates."""
        return snapshots.get(self.base) or full_name(saved_models.split_commit(self.base)[0])

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of every `from_pretrained`: read the pinned commit, and execute none of the model's code."""
        return {"revision": saved_models.split_commit(self.base)[1], "trust_remote_code": False}

    def local_folder(self) -> Path:
        """Find the files on this machine. For a Hub id, that is its commit's folder in the cache, as far as fetched."""
        if os.path.isdir(self.folder):
            return Path(self.folder)
        return Path(transformers.utils.cached_file(self.folder, "config.json", **self.options)).parent

    @functools.cached_property
    def saved_config(self) -> Any:
        """config.json as it is. It is read on first use, so a folder with only a tokenizer can be located."""
        require(
            not os.path.isfile(f"{self.folder}/adapter_config.json"),
            f"{self.flag} {self.name} is a peft adapter. Merge it with `peft.AutoPeftModelForCausalLM.from_pretrained("
            f"{self.folder!r}).merge_and_unload().save_pretrained('merged')`, save its tokenizer there too, and pass "
            "that folder",
        )
        try:
            return transformers.AutoConfig.from_pretrained(self.folder, **self.options)
        except Exception as error:  # A damaged config raises errors of many types.
            reason = _explain_failure(full_name(self.base), error)
            raise user_error(f"{self.flag} {self.name}: {reason}") from None

    @property
    def is_multimodal(self) -> bool:
        return "text_config" in self.saved_config.sub_configs

    def config(self) -> Any:
        """A copy of the config, or of a multimodal model's text config."""
        saved = copy.deepcopy(self.saved_config)
        if not self.is_multimodal:
            return saved
        config = saved.get_text_config()
        architecture = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
        require(architecture and not is_reward_model(saved), f"{self.flag} {self.name} holds no causal language model")
        config.architectures, config.dtype = [architecture], config.dtype or saved.dtype
        # If the checkpoint has its own LM head, transformers leaves it untied whatever this says.
        config.tie_word_embeddings = any(getattr(part, "tie_word_embeddings", False) for part in (saved, config))
        if quantization := getattr(saved, "quantization_config", None):
            config.quantization_config = quantization
        return config

    def config_or_published(self) -> Any:
        """Like `config`, but fall back on a well-known model's published shape, which is good for planning only."""
        try:
            return self.config()
        except SystemExit:
            published = _PUBLISHED.get(self.folder.lower().removesuffix("-instruct"))
            if published is None:
                raise
        notice = f"notice: the config of {self.folder} could not be fetched; planning from its published shape"
        print(notice, file=sys.stderr)
        model_type, *values = published
        return transformers.AutoConfig.for_model(model_type, **dict(zip(_PUBLISHED_FIELDS, values, strict=True)))

    def tokenizer(self) -> Any:
        """Load the tokenizer that tokenizer.json describes, with the special tokens that transformers gives it.

        AutoTokenizer may keep only that file's vocabulary: a byte-level tokenizer that is labelled LlamaTokenizerFast
        then reads "What is 0 + 3?" as "Whatis0+3?".
        """
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder, **self.options)
            folder, backend = self.local_folder(), transformers.TokenizersBackend
            if (folder / "tokenizer.json").is_file() and type(tokenizer) is not backend:
                tokenizer = backend.from_pretrained(folder, trust_remote_code=False, **tokenizer.special_tokens_map)
        except Exception as error:  # The tokenizers library raises a bare Exception.
            reason = str(error).splitlines()[0]
            raise user_error(f"--model {self.name} has no usable tokenizer: {reason}") from None
        has_files = len(tokenizer) > len(tokenizer.added_tokens_decoder)  # without files, transformers builds one
        require(has_files, f"--model {self.name} has no tokenizer files; save its tokenizer into the same folder")
        mistake = round_trip_mistake(tokenizer)
        require(not mistake, f"the tokenizer of {self.name} {mistake}; replace its tokenizer.json with the model's own")
        return tokenizer

    def stop_ids(self, tokenizer: Any, chat: ChatFormat | None = None) -> list[int]:
        """Every id that ends a response: the EOS ids of the tokenizer and the configs, and the end-of-turn token."""
        holders = [tokenizer, self.saved_config, self.config()]
        try:
            holders.append(
                transformers.GenerationConfig.from_pretrained(self.folder, revision=self.options["revision"])
            )
        except (OSError, TypeError, AttributeError):  # a generation config is optional
            path = Path(self.folder, "generation_config.json")
            require(not path.exists(), f"--model {self.name}: cannot read {path.name}; copy or download it again")
        stop_ids: list[int] = []
        for holder in holders:
            ids = getattr(holder, "eos_token_id", None)
            stop_ids += [] if ids is None else [ids] if isinstance(ids, int) else ids
        return list(dict.fromkeys(stop_ids + end_of_turn(tokenizer, chat or ChatFormat())))

    def saved_name(self, module: str) -> str:
        """The name that a module of the policy has in the model that transformers loads from these files."""
        model_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(self.saved_config.model_type, "")
        is_wrapped = self.is_multimodal and not model_class.endswith("ForCausalLM")
        return module.replace("model.", "model.language_model.", 1) if is_wrapped else module


def locate(name: str, role: str = "policy", flag: str = "--model", base: str | None = None) -> ModelFiles:
    """Find a model by folder, Hub id, short name, run or checkpoint. `role` and `base` are as for `trace`."""
    return ModelFiles(name, role, flag, *saved_models.trace(pinned.get(name, name), role, base))


def full_name(name: str) -> str:
    """The folder or Hub id that `name` means: `Qwen2.5-32B` is `Qwen/Qwen2.5-32B`, unless it is a folder."""
    if name.startswith("~/"):
        return str(Path(name).expanduser())
    if Path(name).is_dir() or "/" in name:
        return name
    for family, owner in _OWNERS.items():
        if name.lower().startswith(family):
            return f"{owner}/{name}"
    return name


def _explain_failure(folder: str, error: Exception) -> str:
    """Say why the config in `folder` did not load, and how to fix it."""
    path = Path(folder)
    if path.is_file():
        return "this is a file; pass the folder that holds config.json and the weights"
    if path.is_dir() and not (path / "config.json").is_file():
        return "the folder has no config.json; pass a folder written by save_pretrained"
    if path.is_dir() or isinstance(error, ValueError):
        reason = str(error).strip().partition("\n")[0].partition(". ")[0]
        return f"cannot read its config.json ({reason}); it must be complete, and the model must need no custom code"
    if folder.startswith((".", "/")) or folder.count("/") > 1:
        return "there is no such folder; check the path"
    if isinstance(error.__cause__, GatedRepoError):
        return f"{folder} is gated; accept its licence on the Hub, then run `hf auth login`"
    if isinstance(error.__cause__, RepositoryNotFoundError):
        return f"there is no such folder, and the Hub has no {folder}; check the spelling, or run `hf auth login`"
    return f"there is no such folder, and {folder} could not be fetched from the Hub; check the name and the network"


def check_reference(policy: ModelFiles, reference: ModelFiles) -> None:
    """Refuse a reference that would read the policy's token ids as other tokens."""
    ours, theirs = (files.tokenizer().get_vocab() for files in (policy, reference))
    require(
        ours.items() <= theirs.items() and reference.config().vocab_size >= policy.config().vocab_size,
        f"the reference {reference.name} has another tokenizer or a smaller vocabulary than --model; "
        "choose one of its family",
    )


def round_trip_mistake(tokenizer: Any) -> str | None:
    """Say how a sample text comes back changed, if it does. A toy tokenizer is given only the characters it knows."""
    text, vocabulary = "What is 12 + 3?", tokenizer.get_vocab()
    if not set("what12?") <= vocabulary.keys():
        text = "".join(character for character in text if character in vocabulary).strip()
    found = tokenizer.decode(tokenizer.encode(text, add_special_tokens=False), clean_up_tokenization_spaces=False)
    return None if found.strip() == text else f"turns {text!r} into {found!r}"


def check_value_head(critic: ModelFiles) -> None:
    """Refuse a critic whose files hold a trained head that would be dropped, such as TRL's `v_head`."""
    if critic.updates:  # a checkpoint has its own head, or none
        return
    with _quietly():
        unused = _from_pretrained(critic, critic.config())[1]["unexpected_keys"]
    heads = sorted(name for name in unused if not _NO_VALUE_HEAD.search(name))
    require(
        not heads,
        f"the critic {critic.name} has weights that would not be used: {', '.join(heads[:4])}. Give --critic-model a "
        "*ForTokenClassification model with one label, or to start a new head, a model without these weights",
    )


def is_reward_model(config: Any) -> bool:
    """Tell whether a model has a head for scores: per sequence, or one per token, as verl's critics do."""
    kinds = ("SequenceClassification", "TokenClassification") if config.num_labels == 1 else "SequenceClassification"
    return any(name.endswith(kinds) for name in config.architectures or ())


def disable_dropout(config: Any) -> None:
    """eval() would do this too, but it turns activation checkpointing off."""
    for key, value in config.to_dict().items():
        if isinstance(value, float) and ("dropout" in key or key.endswith("pdrop")):
            setattr(config, key, 0.0)


def _from_pretrained(files: ModelFiles, config: Any) -> tuple[Any, dict[str, Any]]:
    """Load a model in the class that its config names, and list the weights that are missing or unused."""
    loader = transformers.AutoModelForCausalLM
    if is_reward_model(config) and config.architectures[0].endswith("TokenClassification"):
        loader = transformers.AutoModelForTokenClassification
        config.token_classification_bias = True  # as a new head has one; it is 0 if the files have none
    elif is_reward_model(config):
        loader = transformers.AutoModelForSequenceClassification
    try:
        return loader.from_pretrained(
            files.folder,
            config=config,
            dtype="auto",
            attn_implementation=attention.own_implementation(config),
            output_loading_info=True,
            key_mapping=_TEXT_WEIGHTS if files.is_multimodal else None,
            **files.options,
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise user_error(f"cannot load the weights of {files.base}: {str(error).splitlines()[0]}") from None


def map_weights(files: ModelFiles) -> Any:
    """A language or reward model, before the updates, in the files' dtype. It is memory-mapped, but for experts."""
    config, name = files.config(), files.base
    disable_dropout(config)
    with _quietly() if files.is_multimodal else nullcontext():  # it would list every weight of the vision tower
        lm, info = _from_pretrained(files, config)
    if files.is_multimodal:
        require(not info["missing_keys"], f"{name} lacks text weights such as {min(info['missing_keys'], default='')}")
        lm.config.tie_word_embeddings = lm.get_input_embeddings().weight is lm.get_output_embeddings().weight
    used = lm.base_model if files.role == "critic" and not is_reward_model(config) else lm  # a critic gets a new head
    absent = set(info["missing_keys"]) - {"score.bias"}
    lacking = [key for key, x in lm.named_parameters() if key in absent and x in set(used.parameters())]
    require(not lacking, f"{name} lacks weights such as {min(lacking, default='')}; copy or download it again")
    folder = Path(files.folder)
    missing = [key for key, _ in lm.named_buffers() if key in info["missing_keys"]]
    if missing and atomic.step_of(folder) is not None:  # an older export, which holds only the parameters
        run, lacks = folder.resolve().parent, f"{folder} lacks buffers such as {missing[0]}"
        require(saved_models.run_of(str(run)), f"{lacks}; export it again from its run")
        base = saved_models.first_model(run, "policy")
        warn(f"{lacks}, so they are read from {base}")
        state = map_weights(locate(base)).state_dict()
        lm.load_state_dict({key: state[key] for key in missing}, strict=False, assign=True)
    lm._weight_conversions = None  # noqa: SLF001 (so that it is saved in its class's layout, whatever its files had)
    return lm


def as_saved(lm: Any, state: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """A state dict with the names and shapes that `save_pretrained` writes, such as one matrix for each expert."""
    if not get_model_conversion_mapping(lm, add_legacy=False):
        yield from state
        return
    # A conversion may join several tensors of a layer, so it is given one layer at a time.
    for _, layer in itertools.groupby(state, lambda item: re.findall(r"\.\d+\.", item[0])[:1]):
        yield from revert_weight_conversion(lm, dict(layer)).items()


@contextmanager
def _quietly() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
