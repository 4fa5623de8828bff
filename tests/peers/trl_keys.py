"""Prints each key of TRL's GRPO, SFT and DPO scripts, with its default in each class that has it."""

import dataclasses
import json

import trl
from trl.scripts.grpo import GRPOScriptArguments

defaults = {}
for kind in (
    trl.GRPOConfig,
    trl.SFTConfig,
    trl.DPOConfig,
    trl.ModelConfig,
    trl.DatasetMixtureConfig,
    GRPOScriptArguments,
):
    for field in dataclasses.fields(kind):
        defaults.setdefault(field.name, []).append(None if field.default is dataclasses.MISSING else field.default)
print(json.dumps(defaults, default=str))
