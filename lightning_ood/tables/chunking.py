"""A stream of rows in pieces of bounded size."""

from collections.abc import Iterable, Iterator

from lightning_ood.tables.table import Row

MAX_ROWS = 512
MAX_CHARACTERS = 4_000_000


def chunks(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """The rows in order, at least one a chunk. If reading raises, the rows read before that come first."""
    chunk, total = list[Row](), 0
    try:
        for row in rows:
            size = max(characters(row.values), len(row.text or ""))
            if chunk and total + size > MAX_CHARACTERS:
                yield chunk
                chunk, total = [], 0
            chunk.append(row)
            total += size
            # Waiting for the next row would hold a full chunk back for as long as a pipe is silent.
            if len(chunk) == MAX_ROWS or total >= MAX_CHARACTERS:
                yield chunk
                chunk, total = [], 0
    except Exception:
        if chunk:
            yield chunk
        raise
    if chunk:
        yield chunk


def characters(value: object) -> int:
    """About how long a value is when written out."""
    total, pending = 0, [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            pending += [*item, *item.values()]
        elif isinstance(item, list | tuple):
            pending += item
        total += len(item) if isinstance(item, str | bytes) else 8
    return total
