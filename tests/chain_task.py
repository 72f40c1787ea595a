"""A task that the scripts learn in seconds: two sums modulo 10, and a small model that gets them partly right.

    python tests/chain_task.py tests/fixtures/chain_model      # makes the committed model again

The question `7+5-3` has the worked answer `+5=2-3=9#9`. The model is fine-tuned on worked answers in which a quarter
of the steps are not carried out, so it can do the sums but is careless. The reward is testbed_reward.py.
"""

import json
import random
import sys
import zlib
from pathlib import Path

import tokenizers
import torch
import transformers

MODEL = Path(__file__).parent / "fixtures/chain_model"
ALPHABET = ["</s>", *"0123456789+-=#"]
QUESTION_TOKENS = 5


def problem(rng, held_out, slips=0.0):
    """Draw a chain of two steps. A tenth of all questions are held out, by their checksum."""
    while True:
        total = shown = rng.randrange(10)
        question, work = str(total), ""
        for _ in range(2):
            step = f"{rng.choice('+-')}{rng.randint(1, 4)}"
            total = (total + int(step)) % 10
            if rng.random() >= slips:
                shown = (shown + int(step)) % 10
            question += step
            work += f"{step}={shown}"
        if (zlib.crc32(question.encode()) % 10 == 0) == held_out:
            return {"question": question, "work": f"{work}#{shown}", "answer": str(total)}


def write_data(folder):
    """Write train.jsonl and test.jsonl."""
    rng = random.Random(0)
    for split, count in {"train": 8000, "test": 256}.items():
        drawn = [problem(rng, held_out=split == "test") for _ in range(count)]
        distinct = dict.fromkeys(json.dumps(row) + "\n" for row in drawn)
        (folder / f"{split}.jsonl").write_text("".join(distinct))


def write_model(folder, updates=600):
    """Fine-tune a GPT-2 of 0.1 million parameters on worked answers with slips in them."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(ALPHABET)}, []))
    backend.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="</s>")
    torch.manual_seed(0)
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    shape = {"vocab_size": len(ALPHABET), "n_positions": 64, "n_embd": 64, "n_layer": 2, "n_head": 4}
    config = transformers.GPT2Config(**shape, **no_dropout, activation_function="gelu", bos_token_id=0, eos_token_id=0)
    model = transformers.AutoModelForCausalLM.from_config(config)

    rng = random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98))
    for update in range(updates):
        optimizer.param_groups[0]["lr"] = 3e-3 * min(1, (update + 1) / 20, 4 * (1 - update / updates))
        rows = [problem(rng, held_out=False, slips=0.25) for _ in range(32)]
        ids = tokenizer([f"{row['question']}{row['work']}</s>" for row in rows], return_tensors="pt")["input_ids"]
        logits = model(ids).logits[:, QUESTION_TOKENS - 1 : -1]
        torch.nn.functional.cross_entropy(logits.mT, ids[:, QUESTION_TOKENS:]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


if __name__ == "__main__":
    write_model(Path(sys.argv[1]))
