"""Find a model by folder, Hub id or short name, and read its config, tokenizer, stop ids and weights.

python scripts/model_files.py SmolLM2-135M-Instruct      # download it ahead of a job, and show what was found
"""

import sys
from contextlib import suppress
from typing import Any

import transformers
from safetensors import SafetensorError

from plan import load_config, load_config_or_published, resolve_model  # noqa: F401


def load_tokenizer(name: str) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(resolve_model(name))
    except (OSError, ValueError, TypeError) as error:
        raise SystemExit(f"error: --model {name} has no usable tokenizer: {str(error).splitlines()[0]}") from None
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # what transformers builds when it finds no files
        raise SystemExit(f"error: --model {name} has no tokenizer files; save its tokenizer into the same folder")
    return tokenizer


def load_stop_ids(name: str, tokenizer: Any) -> list[int]:
    """Every id that ends a response: those of the tokenizer, the config and the generation config together."""
    sources = [tokenizer, load_config(name)]
    with suppress(OSError):  # a generation config is optional
        sources.append(transformers.GenerationConfig.from_pretrained(resolve_model(name)))
    stop_ids: list[int] = []
    for source in sources:
        ids = getattr(source, "eos_token_id", None)
        stop_ids += [] if ids is None else [ids] if isinstance(ids, int) else ids
    return list(dict.fromkeys(stop_ids))


def is_reward_model(config: Any) -> bool:
    return any(name.endswith("SequenceClassification") for name in config.architectures or ())


def load_weights(name: str) -> Any:
    """A language or reward model without dropout. Its weights are mapped from the files as stored, not yet read."""
    config = load_config(name)
    for key, value in config.to_dict().items():  # eval() would do this too, but turns activation checkpointing off
        if isinstance(value, float) and ("dropout" in key or key.endswith("pdrop")):
            setattr(config, key, 0.0)
    loader = transformers.AutoModelForCausalLM
    if is_reward_model(config):
        loader = transformers.AutoModelForSequenceClassification
    try:
        return loader.from_pretrained(resolve_model(name), config=config, dtype="auto")
    except (OSError, ValueError, SafetensorError) as error:
        raise SystemExit(f"error: cannot load the weights of {name}: {str(error).splitlines()[0]}") from None


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit("usage: python scripts/model_files.py MODEL")
    model, found = load_weights(sys.argv[1]), load_tokenizer(sys.argv[1])
    print(f"{resolve_model(sys.argv[1])}: {type(model).__name__}, {model.num_parameters():,} parameters")
    print(f"chat template: {'yes' if found.chat_template else 'no'}; stop ids: {load_stop_ids(sys.argv[1], found)}")
