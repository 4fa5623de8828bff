"""`transformers_models.py JOBS RESULTS`: write, run and load models with transformers, all in one process."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SIZES = {
    "vocab_size": 260,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
    "initializer_range": 0.2,
}


def write(folder, settings, ids, dtype="float32", shard_size="1GB"):
    """A random model, saved by transformers, and its logits as transformers loads it again."""
    torch.manual_seed(0)
    Path(folder).mkdir()
    Path(folder, "config.json").write_text(json.dumps(SIZES | settings))
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.normal_(float("norm" in name), 0.2)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    return read(folder, ids)


def read(folder, ids, task="CausalLM", text=None):
    auto = getattr(transformers, f"AutoModelFor{task}")
    model, info = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    return {
        "logits": model(torch.tensor([ids])).logits[0].tolist(),
        "problems": [str(problem) for problems in info.values() for problem in problems],
        "tied": task == "CausalLM" and model.lm_head.weight is model.get_input_embeddings().weight,
        "ids": text and AutoTokenizer.from_pretrained(folder).encode(text, add_special_tokens=False),
    }


def describe(folder, texts):
    """What the small files say, and the dtype that the model loads in."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    chat = tokenizer.apply_chat_template([{"role": "user", "content": texts[0]}], tokenize=False)
    return {
        "ids": [tokenizer.encode(text) for text in texts],
        "chat": chat,
        "stops": np.ravel(model.generation_config.eos_token_id).tolist(),
        "dtype": str(model.dtype),
    }


def save_tokenizer(folder, source, special_tokens):
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.add_special_tokens({"additional_special_tokens": special_tokens})
    tokenizer.save_pretrained(folder)


def version():
    return int(transformers.__version__.split(".")[0])


def continue_greedily(folder, prompts, new_tokens, logits_file):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    options = {"do_sample": False, "max_new_tokens": new_tokens}
    rows = [torch.tensor([ids]) for ids in prompts]
    whole = [model.generate(row, attention_mask=torch.ones_like(row), **options) for row in rows]
    np.save(logits_file, model(whole[0]).logits[0].numpy())
    return [row[0, len(ids) :].tolist() for row, ids in zip(whole, prompts, strict=True)]


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    jobs = json.loads(Path(sys.argv[1]).read_text())
    results = {name: globals()[function](**arguments) for name, (function, arguments) in jobs.items()}
    Path(sys.argv[2]).write_text(json.dumps(results))
