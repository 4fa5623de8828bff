"""`family_models.py JOBS RESULTS`: tiny models of the further families, their gradients, and adapters for them."""

import copy
import json
import sys
import warnings
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

warnings.filterwarnings("error", message=".*(missing|unexpected).*keys")
LOADING = {"dtype": torch.float32, "experts_implementation": "eager"}  # torch's grouped product refuses odd sizes


def write(folder, settings, original_format=True, extra=()):
    """A random model, saved by transformers. `extra` names weights that it would not write, but passes over."""
    torch.manual_seed(0)
    Path(folder).mkdir()
    Path(folder, "config.json").write_text(json.dumps(settings))
    auto = AutoModelForImageTextToText if "text_config" in settings else AutoModelForCausalLM
    model = auto.from_config(AutoConfig.from_pretrained(folder))
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor.uniform_(-5, 2)
        elif name.endswith("correction_bias"):
            tensor.normal_(0, 0.05)
        else:
            tensor.copy_(torch.randn_like(tensor) * 0.15 + (tensor if "norm" in name else 0))
    if "text_config" in settings:
        Path(folder, "preprocessor_config.json").write_text(json.dumps({"size": 32}))
    model.save_pretrained(folder, save_original_format=original_format)
    if extra:
        file = Path(folder, "model.safetensors")
        save_file(load_file(file) | {name: torch.randn(5, 3).bfloat16() for name in extra}, file, {"format": "pt"})


def load(folder, auto=None):
    if auto is None:
        is_multimodal = "text_config" in json.loads(Path(folder, "config.json").read_text())
        auto = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    model, info = auto.from_pretrained(folder, **LOADING, output_loading_info=True)
    return model, [str(problem) for problems in info.values() for problem in problems]


def differentiate(folder, ids, gradients_folder):
    """The logits. The gradient of the mean log-probability is saved as a model, so under the names of files."""
    model, problems = load(folder)
    with torch.enable_grad():
        logits = model(input_ids=torch.tensor([ids])).logits[0]
        logits[:-1].log_softmax(1).gather(1, torch.tensor(ids[1:])[:, None]).mean().backward()
    for parameter in model.parameters():
        parameter.copy_(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
    model.save_pretrained(gradients_folder)
    return {"logits": logits.tolist(), "problems": problems}


def reply(folder, ids, new_tokens):
    model, problems = load(folder)
    row = torch.tensor([ids])
    model.generation_config.eos_token_id = None
    options = {"do_sample": False, "max_new_tokens": new_tokens, "pad_token_id": 0}
    tokens = model.generate(input_ids=row, attention_mask=torch.ones_like(row), **options)[0, len(ids) :]
    return {"tokens": tokens.tolist(), "logits": model(input_ids=row).logits[0].tolist(), "problems": problems}


def classify(folder, ids, task):
    model, problems = load(folder, getattr(transformers, f"AutoModelFor{task}"))
    return {"logits": model(input_ids=torch.tensor([ids])).logits[0].tolist(), "problems": problems}


def classes(folders):
    """For each, the class that it declares and the one that loads it."""
    loaded = [load(folder, transformers.AutoModelForSequenceClassification) for folder in folders]
    return [[*model.config.architectures, type(model).__name__, problems] for model, problems in loaded]


def adapted_logits(folder, adapter, ids):
    """On the class that `folder` declares, which is what TRL and servers load."""
    model = peft.PeftModel.from_pretrained(load(folder)[0], adapter)
    return model.eval()(input_ids=torch.tensor([ids])).logits[0].tolist()


def make_adapter(folder, adapter, settings, ids):
    torch.manual_seed(0)
    model = peft.get_peft_model(load(folder)[0], peft.LoraConfig(task_type="CAUSAL_LM", **copy.deepcopy(settings)))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(adapter)
    return model.eval()(input_ids=torch.tensor([ids])).logits[0].tolist()


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    jobs = json.loads(Path(sys.argv[1]).read_text())
    results = {name: globals()[function](**arguments) for name, (function, arguments) in jobs.items()}
    Path(sys.argv[2]).write_text(json.dumps(results))
