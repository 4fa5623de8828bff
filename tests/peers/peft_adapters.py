"""Load adapters with PEFT, and make random ones. Usage: FOLDER, from in.json to out.npz and their folders."""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

warnings.filterwarnings("error", message=".*(missing|unexpected).*keys")
folder = Path(sys.argv[1])
job = json.loads((folder / "in.json").read_text())
torch.manual_seed(0)
torch.set_grad_enabled(False)
models = {}
for name, path in job["load"].items():
    if name == "critic":
        models[name] = peft.AutoPeftModelForTokenClassification.from_pretrained(path, num_labels=1)
    else:
        models[name] = peft.AutoPeftModelForCausalLM.from_pretrained(path)
for name, wanted in job["make"].items():
    base = transformers.AutoModelForCausalLM.from_pretrained(wanted["base"])
    if name.startswith("added"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(wanted["base"])
        tokenizer.add_tokens(["<think>", "</think>"])
        tokenizer.save_pretrained(folder / name)
        base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    models[name] = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **wanted["settings"]))
    for parameter in models[name].parameters():
        if parameter.requires_grad:
            parameter += 0.05 * torch.randn_like(parameter)
    models[name].save_pretrained(folder / name)
ids = torch.tensor([job["ids"]])
np.savez(folder / "out.npz", **{name: model.eval()(input_ids=ids).logits[0].numpy() for name, model in models.items()})
