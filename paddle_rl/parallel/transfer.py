"""Send host tensors from rank to rank, where every rank already knows what goes where."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from paddle_rl.parallel.world import World

Arrays = dict[str, np.ndarray]


class Route(NamedTuple):
    sender: int
    receivers: Sequence[int]


def transfer(world: World, routes: Sequence[Route], arrays_of: Callable[[int], Arrays]) -> dict[int, Arrays]:
    """Collective. Carry item i along `routes[i]`, and return by number the items that other ranks sent to this one.

    `arrays_of(i)` is asked only of the item's sender. There is one message for each pair of ranks.
    """
    if world.ranks == 1:
        return {}
    outgoing: defaultdict[int, Arrays] = defaultdict(dict)
    senders = set()
    for item, route in enumerate(routes):
        if route.sender == world.rank:
            arrays = prefixed(item, arrays_of(item))
            for receiver in set(route.receivers) - {world.rank}:
                outgoing[receiver].update(arrays)
        elif world.rank in route.receivers:
            senders.add(route.sender)
    messages = ((receiver, to_bytes(arrays)) for receiver, arrays in outgoing.items())
    received = from_bytes(world.send_and_receive(messages, sorted(senders)))
    return {int(item): arrays for item, arrays in by_prefix(received).items()}


def to_bytes(arrays: Arrays) -> bytes:
    return safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})


def from_bytes(messages: Iterable[bytes]) -> Arrays:
    """The arrays of all of them."""
    return {name: array for message in messages for name, array in safetensors.numpy.load(message).items()}


def prefixed(prefix: object, arrays: Arrays) -> Arrays:
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def by_prefix(arrays: Arrays) -> defaultdict[str, Arrays]:
    """Undoes `prefixed`, for all prefixes at once."""
    found: defaultdict[str, Arrays] = defaultdict(dict)
    for key, array in arrays.items():
        prefix, _, name = key.partition("/")
        found[prefix][name] = array
    return found
