"""A task for ablations on a laptop: chains of sums modulo 10, and a small model that gets them partly right.

    python scripts/benchmarks/chain_task.py FOLDER      # writes train.jsonl, test.jsonl and model/

The question `7+5-3` has the worked answer `+5=2-3=9#9`. The model is fine-tuned on worked answers in which a quarter
of the steps are not carried out, so it can do the sums but is careless. This file is also the task's reward.
"""

import json
import random
import sys
import zlib
from pathlib import Path
from typing import Any

INSTRUCTION = ""

_ALPHABET = ["</s>", *"0123456789+-=#"]


def extract(response: str) -> str | None:
    return response.partition("#")[2] or None


def score(response: str, answer: str) -> float:
    return float(extract(response) == answer)


def problem(rng: random.Random, max_steps: int, held_out: bool, slips: float = 0.0) -> dict[str, str]:
    """A chain of 2 to `max_steps` steps. A tenth of all questions are held out, by their checksum."""
    while True:
        total = rng.randrange(10)
        question, work, shown = str(total), "", total
        for _ in range(rng.randint(2, max_steps)):
            step = f"{rng.choice('+-')}{rng.randint(1, 4)}"
            total = (total + int(step)) % 10
            shown = shown if rng.random() < slips else (shown + int(step)) % 10
            question, work = question + step, f"{work}{step}={shown}"
        if (zlib.crc32(question.encode()) % 10 == 0) == held_out:
            # Questions of one width make it quick to learn where the next step stands.
            return {"question": question.ljust(2 * max_steps + 1, "#"), "work": f"{work}#{shown}", "answer": str(total)}


def write(folder: Path, max_steps: int = 6, width: int = 128, layers: int = 4, updates: int = 600) -> None:
    """Write the data, and a model fine-tuned on worked answers with slips in them."""
    import tokenizers
    import torch
    import transformers

    from plain_rlvr.data.cells import Problem
    from plain_rlvr.data.prompts import encode

    rng = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in {"train": 8000, "test": 256}.items():
        rows = {row["question"]: row for row in (problem(rng, max_steps, split == "test") for _ in range(count))}
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows.values()))

    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(_ALPHABET)}, []))
    backend.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="</s>")
    torch.manual_seed(0)
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    shape = {"vocab_size": len(_ALPHABET), "n_positions": 64, "n_embd": width, "n_layer": layers, "n_head": 4}
    config = transformers.GPT2Config(**shape, **no_dropout, activation_function="gelu", bos_token_id=0, eos_token_id=0)
    model = transformers.AutoModelForCausalLM.from_config(config)

    def examples() -> tuple[Any, Any]:
        """Padded ids of 32 worked problems, and which of them belong to the answers."""
        rows = [problem(rng, max_steps, held_out=False, slips=0.25) for _ in range(32)]
        prompts = [encode(Problem(row["question"], "", {}), tokenizer, 64) for row in rows]
        texts = [ids + tokenizer.encode(row["work"] + "</s>") for ids, row in zip(prompts, rows, strict=True)]
        padded = tokenizer.pad({"input_ids": texts}, return_tensors="pt")
        return padded["input_ids"], padded["attention_mask"].index_fill(1, torch.arange(len(prompts[0])), 0)

    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98))
    for update in range(updates):
        optimizer.param_groups[0]["lr"] = 0.2 / width * min(1, (update + 1) / 20, 4 * (1 - update / updates))
        ids, is_answer = examples()
        logprobs = model(ids[:, :-1]).logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0] * is_answer[:, 1:]
        (-logprobs.sum() / is_answer.sum()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    tokenizer.save_pretrained(folder / "model.new")
    model.save_pretrained(folder / "model.new")
    (folder / "model.new").rename(folder / "model")


if __name__ == "__main__":
    if len(sys.argv) != 2 or Path(sys.argv[1], "model").exists():
        raise SystemExit("usage: python scripts/benchmarks/chain_task.py NEW_FOLDER")
    write(Path(sys.argv[1]))
