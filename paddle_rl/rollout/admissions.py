"""Where the engine's requests come from. One rank of a replica plays the episodes, and tells the others what to run."""

import json
from dataclasses import dataclass, field
from typing import Protocol

from paddle_rl.agents.base import Key
from paddle_rl.engine import Request
from paddle_rl.parallel.transfer import from_bytes, to_bytes
from paddle_rl.records import Sampling


@dataclass
class Admissions:
    """What has happened since the engine's last step."""

    requests: list[Request] = field(default_factory=list)
    ended: list[Key] = field(default_factory=list)  # episodes whose cache may go
    is_final: bool = False  # no more requests will come

    def to_bytes(self) -> bytes:
        # A group's samples share their prompt.
        arrays = {
            id(ids): ids
            for one in self.requests
            for ids in (one.token_ids, one.response, one.routes)
            if ids is not None
        }
        places = {identity: place for place, identity in enumerate(arrays)}
        requests = [
            vars(one)
            | {"token_ids": places[id(one.token_ids)], "response": places[id(one.response)]}
            | {"sampling": vars(one.sampling), "routes": places.get(id(one.routes))}
            for one in self.requests
        ]
        head = json.dumps([requests, self.ended, self.is_final], default=int)
        return head.encode() + b"\n" + to_bytes({str(place): array for place, array in enumerate(arrays.values())})

    @staticmethod
    def from_bytes(message: bytes) -> "Admissions":
        head, _, body = bytes(message).partition(b"\n")
        described, ended, is_final = json.loads(head)
        arrays = {int(place): array for place, array in from_bytes([body]).items()}
        requests = [
            Request(
                token_ids=arrays[one["token_ids"]],
                sampling=Sampling(**one["sampling"] | {"stop": tuple(one["sampling"]["stop"])}),
                key=tuple(one["key"]),
                is_last=one["is_last"],
                episode=tuple(one["episode"]),
                response=arrays[one["response"]],
                pause_at=one["pause_at"],
                routes=arrays.get(one["routes"]),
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
