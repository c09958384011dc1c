"""A stream of texts or rows in pieces of bounded size, so that any amount can be scored in the same memory."""

from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

from lightning_ood.progress import progress

MAX_ROWS = 512
MAX_CHARACTERS = 4_000_000

T = TypeVar("T")


def chunks(items: Iterable[T]) -> Iterator[list[T]]:
    """Yield the items in order, at least one a chunk. If reading them raises, those read before come first."""
    chunk, total = list[T](), 0
    try:
        for item in items:
            size = characters(item)
            if chunk and total + size > MAX_CHARACTERS:
                yield chunk
                chunk, total = [], 0
            chunk.append(item)
            total += size
            # Waiting for the next item would hold a full chunk back for as long as a pipe is silent.
            if len(chunk) == MAX_ROWS or total >= MAX_CHARACTERS:
                yield chunk
                chunk, total = [], 0
    except Exception:
        if chunk:
            yield chunk
        raise
    if chunk:
        yield chunk


def chunks_with_progress(items: Iterable[T], unit: str) -> Iterator[list[T]]:
    """As `chunks`, with a progress bar if there may be many items."""
    total = len(items) if isinstance(items, Sized) else None
    if total is not None and total <= MAX_ROWS:
        yield from chunks(items)
        return
    with progress("Scoring", unit, total) as bar:
        for chunk in chunks(items):
            yield chunk
            bar.update(len(chunk))


def characters(value: object) -> int:
    """Return about how long a value is when it is written out."""
    total, pending = 0, [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            pending += [*item, *item.values()]
        elif isinstance(item, list | tuple):
            pending += item
        total += len(item) if isinstance(item, str | bytes) else 8
    return total
