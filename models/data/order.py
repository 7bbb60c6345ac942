"""The order in which a job visits its samples.

A job's concatenated epochs form one sequence of positions, and a work unit is a few spans of it. Each epoch
shuffles the shards, then the samples within each window of `WINDOW_SHARDS` shards, so that a span reads few
shards.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

WINDOW_SHARDS = 4

Span = tuple[int, int]
"""A half-open range of positions: [start, stop)."""


@dataclass(frozen=True)
class ShuffleWindow:
    shards: tuple[int, ...]
    size: int
    seed: tuple[int, ...]

    def get_permutation(self) -> NDArray[np.int64]:
        """Return the order of the samples in the concatenation of `shards`."""
        # Unlike NumPy's newer generators, RandomState gives the same numbers in every version.
        return np.random.RandomState(self.seed).permutation(self.size)


@dataclass(frozen=True)
class SampleOrder:
    seed: int
    size: int
    shard_size: int

    def iter_windows(self, spans: Iterable[Span]) -> Iterator[tuple[ShuffleWindow, slice]]:
        """Yield each window that `spans` overlap, with the slice of its permutation that they cover."""
        for position, stop in spans:
            while position < stop:
                epoch, offset = divmod(position, self.size)
                windows, starts = _build_epoch_windows(self, epoch)
                index = bisect_right(starts, offset) - 1
                start = offset - starts[index]
                count = min(windows[index].size - start, stop - position)
                yield windows[index], slice(start, start + count)
                position += count


@lru_cache(maxsize=8)
def _build_epoch_windows(order: SampleOrder, epoch: int) -> tuple[list[ShuffleWindow], list[int]]:
    shard_count = -(-order.size // order.shard_size)
    shuffled = np.random.RandomState([order.seed, epoch]).permutation(shard_count).tolist()
    windows = []
    for start in range(0, shard_count, WINDOW_SHARDS):
        shards = tuple(shuffled[start : start + WINDOW_SHARDS])
        size = sum(min(order.shard_size, order.size - shard * order.shard_size) for shard in shards)
        windows.append(ShuffleWindow(shards, size, (order.seed, epoch, start + 1)))
    return windows, [0, *accumulate(window.size for window in windows)]


def count_samples(spans: Iterable[Span]) -> int:
    return sum(stop - start for start, stop in spans)


def split_spans(spans: Iterable[Span], count: int) -> tuple[list[Span], list[Span]]:
    """Split `spans` into the first `count` positions and the remainder."""
    head, tail = [], []
    for start, stop in spans:
        boundary = min(stop, start + count)
        count -= boundary - start
        if start < boundary:
            head.append((start, boundary))
        if boundary < stop:
            tail.append((boundary, stop))
    return head, tail


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    """Sort `spans` and merge adjacent ones."""
    merged: list[Span] = []
    for start, stop in sorted(spans):
        assert not merged or merged[-1][1] <= start, "spans overlap, so a sample would count twice"
        if merged and merged[-1][1] == start:
            start, _ = merged.pop()
        merged.append((start, stop))
    return merged


def find_gaps(spans: Iterable[Span], total: int) -> list[Span]:
    """Return the ranges in [0, total) that the sorted `spans` do not cover."""
    edges = [0, *(min(edge, total) for span in spans for edge in span), total]
    return [(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop]


def get_batch_sizes(count: int, batch_size: int) -> list[int]:
    """Split `count` samples into batches. A small remainder is merged into the last full batch."""
    full_batch_count, remainder = divmod(count, batch_size)
    if full_batch_count and remainder < max(2, batch_size / 2):
        return [batch_size] * (full_batch_count - 1) + [batch_size + remainder]
    return [batch_size] * full_batch_count + ([remainder] if remainder else [])
