"""Plain TCP messages between ranks: for waiting without a time-out, and for gloo's gaps.

Paddle's store cannot serve here: a request to it takes 40 ms, and it never frees a key.
"""

import contextlib
import hmac
import os
import secrets
import socket
import struct
import threading
from collections.abc import Sequence
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

_GREETING = struct.Struct("!32sI")  # token and rank
_FRAME = struct.Struct("!32sQ")  # topic and size

Content = TypeVar("Content", bytes, memoryview)


class Links:
    """Sends never wait for the receiver, and messages of one sender and topic arrive in order."""

    def __init__(self, store: Any, rank: int) -> None:
        self._store, self._rank = store, rank
        self._outgoing: dict[int, tuple[socket.socket, threading.Lock]] = {}
        self._inboxes: dict[tuple[int, bytes], SimpleQueue[bytes]] = {}
        self._token = secrets.token_hex(16).encode()
        host = own_address()
        self._server = socket.create_server((host, 0), backlog=4096)
        _, port = self._server.getsockname()
        store.set(f"link/{rank}", f"{host}:{port}:{self._token.decode()}")
        threading.Thread(target=self._accept, name="links", daemon=True).start()

    def send(self, rank: int, topic: str, content: bytes | memoryview = b"") -> None:
        connection, lock = self._outgoing.get(rank) or self._connect(rank)
        # A peer that has died is reported by the watchdog, which knows the cause better.
        with lock, contextlib.suppress(OSError):
            connection.sendall(_FRAME.pack(topic.encode(), len(content)))
            connection.sendall(content)

    def receive(self, rank: int, topic: str) -> bytes:
        return self._inbox(rank, topic.encode()).get()

    def poll(self, rank: int, topic: str, seconds: float) -> bytes | None:
        """`receive`, or None if nothing comes in time."""
        try:
            return self._inbox(rank, topic.encode()).get(timeout=seconds)
        except Empty:
            return None

    def meet(self, ranks: Sequence[int], topic: str) -> None:
        """A barrier among `ranks` that waits for as long as it takes."""
        leader, *others = ranks
        if self._rank != leader:
            self.send(leader, topic)
            self.receive(leader, topic)
            return
        for rank in others:
            self.receive(rank, topic)
        for rank in others:
            self.send(rank, topic)

    def share(self, ranks: Sequence[int], topic: str, content: bytes) -> list[bytes]:
        """What each of `ranks` passes, in their order."""
        return self.exchange(ranks, topic, [content] * len(ranks))

    def exchange(self, ranks: Sequence[int], topic: str, contents: Sequence[Content]) -> list[Content | bytes]:
        """Send each of `ranks` its own content, and return what each has for this rank."""
        outgoing = dict(zip(ranks, contents, strict=True))
        for rank, content in outgoing.items():
            if rank != self._rank:
                self.send(rank, topic, content)
        return [outgoing[rank] if rank == self._rank else self.receive(rank, topic) for rank in ranks]

    def _inbox(self, rank: int, topic: bytes) -> SimpleQueue[bytes]:
        return self._inboxes.setdefault((rank, topic), SimpleQueue())

    def _connect(self, rank: int) -> tuple[socket.socket, threading.Lock]:
        host, port, token = self._store.get(f"link/{rank}").decode().split(":")
        connection = socket.create_connection((host, int(port)))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(_GREETING.pack(token.encode(), self._rank))
        return self._outgoing.setdefault(rank, (connection, threading.Lock()))

    def _accept(self) -> None:
        while True:
            connection, _ = self._server.accept()
            threading.Thread(target=self._read, args=(connection,), name="link", daemon=True).start()

    def _read(self, connection: socket.socket) -> None:
        with connection, connection.makefile("rb") as stream, contextlib.suppress(OSError, struct.error):
            token, rank = _GREETING.unpack(stream.read(_GREETING.size))
            if not hmac.compare_digest(token, self._token):
                return
            while True:
                padded, size = _FRAME.unpack(stream.read(_FRAME.size))
                topic, content = padded.rstrip(b"\0"), stream.read(size)
                if len(content) < size:
                    break
                self._inbox(rank, topic).put(content)


def own_address() -> str:
    host, _, _ = os.environ["PADDLE_CURRENT_ENDPOINT"].partition(":")
    return host
