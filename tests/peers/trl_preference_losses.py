"""`trl_preference_losses FOLDER`: TRL's loss and gradients on the pairs of each case in FOLDER/cases.json."""

import json
import sys
from pathlib import Path

from datasets import Dataset
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, TrainerCallback
from trl import DPOConfig, DPOTrainer
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

KINDS = {"dpo": (DPOConfig, DPOTrainer), "cpo": (CPOConfig, CPOTrainer), "orpo": (ORPOConfig, ORPOTrainer)}


class SaveGradients(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        save_file({key: one.grad for key, one in model.named_parameters()}, folder / f"{name}.safetensors")


folder, losses = Path(sys.argv[1]), {}
given = json.loads((folder / "cases.json").read_text())
for name, (kind, options) in given["cases"].items():
    config, trainer = KINDS[kind]
    settings = config(
        str(folder / "trl"),
        per_device_train_batch_size=len(given["rows"]),
        max_steps=1,
        max_grad_norm=1e9,
        logging_steps=1,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        **options,
    )
    run = trainer(
        AutoModelForCausalLM.from_pretrained(given["policy"]),
        args=settings,
        train_dataset=Dataset.from_list(given["rows"]),
        processing_class=PreTrainedTokenizerFast.from_pretrained(given["policy"]),
        callbacks=[SaveGradients()],
        **({"ref_model": AutoModelForCausalLM.from_pretrained(given["reference"])} if kind == "dpo" else {}),
    )
    run.train()
    losses[name] = run.state.log_history[0]["loss"]
(folder / "losses.json").write_text(json.dumps(losses))
