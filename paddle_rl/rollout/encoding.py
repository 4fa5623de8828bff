"""Episodes as JSON and arrays, for other ranks and for checkpoints."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from paddle_rl.parallel.transfer import Arrays
from paddle_rl.records import Activity, Dialogue, EpisodeSummary, Prompt, Sample, Score, TokenPath

_OF_SAMPLE = ("token_ids", "logprobs", "train_mask", "versions", "routes")
_TEXTS = ("text", "raw_text")


def summary_fields(summary: EpisodeSummary) -> dict[str, Any]:
    activity = vars(summary.activity) if summary.activity else None
    return vars(summary) | {"prompt": None, "score": vars(summary.score), "activity": activity}


def summary_from(fields: Mapping[str, Any], prompt: Prompt) -> EpisodeSummary:
    activity = fields["activity"] and Activity(**fields["activity"])
    return EpisodeSummary(**{**fields, "prompt": prompt, "score": Score(**fields["score"]), "activity": activity})


def sample_arrays(sample: Sample, *, with_text: bool) -> Arrays:
    arrays = {name: getattr(sample, name) for name in _OF_SAMPLE if getattr(sample, name) is not None}
    for place, branch in enumerate(sample.branches or ()):
        arrays |= {f"branch {place}": branch.token_ids, f"mask {place}": branch.train_mask}
        if branch.routes is not None:
            arrays[f"routes {place}"] = branch.routes
    if with_text and sample.dialogue:
        arrays["dialogue"] = json_array(vars(sample.dialogue))
    if with_text:
        arrays |= {name: np.frombuffer(getattr(sample, name).encode(), np.uint8) for name in _TEXTS}
    return arrays


def sample_from(arrays: Arrays, summary: EpisodeSummary) -> Sample:
    places = range(sum(name.startswith("branch ") for name in arrays))
    branches = [
        TokenPath(arrays[f"branch {place}"], arrays[f"mask {place}"], arrays.get(f"routes {place}")) for place in places
    ]
    return Sample(
        prompt=summary.prompt,
        group=summary.group,
        index=summary.index,
        finish=summary.finish,
        token_ids=arrays["token_ids"],
        logprobs=arrays["logprobs"],
        train_mask=arrays["train_mask"],
        versions=arrays.get("versions"),
        routes=arrays.get("routes"),
        branches=branches if summary.activity else None,
        activity=summary.activity,
        dialogue=Dialogue(**json.loads(arrays["dialogue"].tobytes())) if "dialogue" in arrays else None,
        **{name: arrays[name].tobytes().decode() for name in _TEXTS if name in arrays},
    )


def json_array(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value, default=str).encode(), np.uint8)
