"""Where the engine's requests come from. One rank of a replica plays the episodes, and tells the others what to run."""

import json
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from paddle_rl.agents.base import Key
from paddle_rl.engine import Request
from paddle_rl.records import Sampling


@dataclass
class Admissions:
    """What has happened since the engine's last step."""

    requests: list[Request] = field(default_factory=list)
    ended: list[Key] = field(default_factory=list)  # episodes whose cache may go
    is_final: bool = False  # no more requests will come

    def to_bytes(self) -> bytes:
        # A group's samples share their prompt.
        arrays = {id(ids): ids for one in self.requests for ids in (one.token_ids, one.response)}
        places = {identity: place for place, identity in enumerate(arrays)}
        requests = [
            vars(one)
            | {"token_ids": places[id(one.token_ids)], "response": places[id(one.response)]}
            | {"sampling": vars(one.sampling)}
            for one in self.requests
        ]
        head = json.dumps([[len(ids) for ids in arrays.values()], requests, self.ended, self.is_final], default=int)
        return b"".join([head.encode(), b"\n", *(np.asarray(ids, np.int64).tobytes() for ids in arrays.values())])

    @staticmethod
    def from_bytes(message: bytes) -> "Admissions":
        head, _, tokens = bytes(message).partition(b"\n")
        lengths, described, ended, is_final = json.loads(head)
        arrays = np.split(np.frombuffer(tokens, np.int64), np.cumsum(lengths, dtype=np.int64))
        requests = [
            Request(
                token_ids=arrays[one["token_ids"]],
                sampling=Sampling(**one["sampling"] | {"stop": tuple(one["sampling"]["stop"])}),
                key=tuple(one["key"]),
                is_last=one["is_last"],
                episode=tuple(one["episode"]),
                response=arrays[one["response"]],
                pause_at=one["pause_at"],
            )
            for one in described
        ]
        return Admissions(requests, list(map(tuple, ended)), is_final)


class Peers(Protocol):
    """The ranks that run one engine together."""

    @property
    def leads(self) -> bool: ...

    def tell(self, message: bytes) -> None: ...

    def hear(self) -> bytes: ...
