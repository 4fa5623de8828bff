"""What the model has written so far in an episode that lasts several rounds."""

import json
from dataclasses import dataclass, field

import numpy as np

from paddle_rl.agents.base import Key
from paddle_rl.parallel.transfer import Arrays
from paddle_rl.records import Completion
from paddle_rl.rollout.encoding import json_array

_NO_TOKENS = np.zeros(0, np.int64)
NOT_BEGUN = Completion(_NO_TOKENS, np.zeros(0, np.float32), "length", "", "", _NO_TOKENS, is_paused=True)
_PER_TOKEN = ("token_ids", "logprobs", "versions")


@dataclass
class Turns:
    """A request's key holds a digest of its context. An episode that asks for the same keys again saw the same."""

    completions: dict[Key, Completion] = field(default_factory=dict)
    has_ended: bool = False

    def to_arrays(self) -> Arrays:
        completions = [NOT_BEGUN, *self.completions.values()]
        arrays = {name: np.concatenate([getattr(one, name) for one in completions]) for name in _PER_TOKEN}
        for place, completion in enumerate(self.completions.values()):
            if completion.routes is not None:
                arrays[f"routes {place}"] = completion.routes
        turns = [
            [list(map(int, key)), len(one.token_ids), one.finish, one.text, one.raw_text, one.is_paused]
            for key, one in self.completions.items()
        ]
        return arrays | {"turns": json_array({"turns": turns, "has_ended": self.has_ended})}

    @staticmethod
    def from_arrays(arrays: Arrays) -> "Turns":
        described, completions, start = json.loads(arrays["turns"].tobytes()), {}, 0
        for place, (key, length, finish, text, raw_text, is_paused) in enumerate(described["turns"]):
            token_ids, logprobs, versions = (arrays[name][start : start + length] for name in _PER_TOKEN)
            routes = arrays.get(f"routes {place}")
            completions[tuple(key)] = Completion(
                token_ids, logprobs, finish, text, raw_text, versions, is_paused, routes
            )
            start += length
        return Turns(completions, described["has_ended"])
