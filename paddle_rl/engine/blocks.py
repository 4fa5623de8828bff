"""Who holds which block of the KV cache."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from paddle_rl.records import Ints


class BlockPool:
    """Counts references to blocks, and finds full blocks again by the tokens that lead up to their end.

    A block that nobody holds keeps its contents until its room is needed.
    """

    def __init__(self, blocks: int, block_size: int) -> None:
        self.block_size = block_size
        self._references: list[int] = []
        self._blank: list[int] = []  # taken from the end
        self._idle: dict[int, None] = {}  # held by nobody but still findable, the longest unused first
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}
        self.grow(blocks)

    @property
    def blocks(self) -> int:
        return len(self._references)

    def grow(self, blocks: int) -> None:
        self._blank = [*reversed(range(self.blocks, blocks)), *self._blank]
        self._references += [0] * (blocks - self.blocks)

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def allocate(self) -> int:
        if self._blank:
            block = self._blank.pop()
        else:
            block = next(iter(self._idle))
            del self._idle[block], self._by_digest[self._digests.pop(block)]
        self._references[block] = 1
        return block

    def share(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._references[block] += 1
            self._idle.pop(block, None)

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # a prefix outlives its continuations
            self._references[block] -= 1
            if self._references[block] == 0:
                if block in self._digests:
                    self._idle[block] = None
                else:
                    self._blank.append(block)

    def acquire(self, tokens: Ints, spare: int, most_reused: int | None = None) -> tuple[list[int], int] | None:
        """Blocks for `tokens` and how many of the tokens they already hold, or None unless `spare` would be left.

        The caller computes the other tokens, in the order of its calls. The last token is always among them.
        """
        digests = list(self._chain(tokens))
        blocks = self._found(digests[: (len(tokens) - 1) // self.block_size])[:most_reused]
        found, missing = len(blocks), -(-len(tokens) // self.block_size) - len(blocks)
        if missing + sum(block in self._idle for block in blocks) + spare > self.available:
            return None
        self.share(blocks)
        blocks += [self.allocate() for _ in range(missing)]
        self._register(digests, blocks)
        return blocks, found * self.block_size

    def digests(self, tokens: Ints) -> list[bytes]:
        """One for each block that `tokens` fill."""
        return list(self._chain(tokens))

    def count_found(self, digests: Iterable[bytes]) -> int:
        return len(self._found(digests))

    def remember(self, tokens: Ints, blocks: Sequence[int]) -> None:
        """Let later sequences find those of `blocks` that `tokens` fill."""
        self._register(self._chain(tokens), blocks)

    def hold(self, tokens: Ints) -> list[int]:
        """Take a reference to the blocks that a sequence which begins with `tokens` would find."""
        blocks = self._found(self._chain(tokens))
        self.share(blocks)
        return blocks

    def _found(self, digests: Iterable[bytes]) -> list[int]:
        return [self._by_digest[digest] for digest in takewhile(self._by_digest.__contains__, digests)]

    def _register(self, digests: Iterable[bytes], blocks: Sequence[int]) -> None:
        for digest, block in zip(digests, blocks, strict=False):
            if digest not in self._by_digest:
                self._by_digest[digest], self._digests[block] = block, digest

    def _chain(self, tokens: Ints) -> Iterator[bytes]:
        prefix = hashlib.blake2b(digest_size=16)
        for end in range(self.block_size, len(tokens) + 1, self.block_size):
            prefix.update(tokens[end - self.block_size : end].tobytes())
            yield prefix.digest()
