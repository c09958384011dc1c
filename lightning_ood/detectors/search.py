"""Exact nearest neighbours, a block at a time, so that the memory they take hardly grows with the bank."""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from lightning_ood.tensors import product_precision

_BLOCK_ROWS, _MEASURED_CELLS = 2048, 2**18
_SPARE = 6  # Further candidates, among which rounding may have hidden a neighbour.
_FEW = 16  # For so many queries, moving the bank would take longer than searching it.

_layouts = WeakTensorKeyDictionary()  # A bank's centre, its rows' squared distances from that, and its radius.


def nearest(queries: Tensor, bank: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Euclidean distances (float64, ascending) and row numbers of each query's `k` nearest rows of `bank`.

    Candidates are ranked in float32. Fine-tuning can collapse a class until that no longer tells its rows apart, so a
    query whose candidates are in doubt is ranked again in float64. They are then measured directly, since the expanded
    square loses the digits of small distances. A bank must not be written to after its first search.
    """
    if torch.compiler.is_exporting():
        return _in_a_graph(queries, bank, k)
    count = min(k + _SPARE, len(bank))
    # The bound on rounding does not hold where torch may multiply float32 with fewer digits.
    quick = product_precision(bank.device) == "highest"
    distances = queries.new_empty(len(queries), k, dtype=torch.float64)
    rows = torch.empty_like(distances, dtype=torch.long)
    for start in range(0, len(queries), _BLOCK_ROWS):
        block = queries[start : start + _BLOCK_ROWS]
        if quick and len(queries) <= _FEW:
            keys, found, error = _ranked_unmoved(block, bank, count)
        else:
            keys, found, error = _ranked(block, bank, count, torch.float32 if quick else torch.float64)
        if quick and count < len(bank) and (unsure := ~(keys[:, -1] - keys[:, k - 1] > 2 * error)).any():
            found[unsure] = _ranked(block[unsure], bank, count, torch.float64)[1]
            quick = bool(unsure.float().mean() < 0.5)  # Otherwise the first try costs more than it saves.
        size = max(1, _MEASURED_CELLS // (count * bank.shape[1]))
        for offset in range(0, len(block), size):
            near, which = _measured(block[offset : offset + size], bank, found[offset : offset + size])
            place = slice(start + offset, start + offset + len(near))
            distances[place], rows[place] = near[:, :k], which[:, :k]
    return distances, rows


def _ranked(queries: Tensor, bank: Tensor, count: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Each query's least keys, ascending; their rows; and the most that rounding can have changed one of its keys.

    A key is a squared distance less the query's own square. All rows are moved towards the origin to save digits.
    """
    size, width = min(len(bank), _BLOCK_ROWS), bank.shape[1]
    centre = _centre(bank).to(torch.promote_types(bank.dtype, dtype))
    queries = (queries - centre).to(dtype)
    # Reused, since fresh memory for each block would add a third to the time.
    moved, cells = queries.new_empty(size, width), queries.new_empty(len(queries) * size)
    best, rows, radius = queries[:, :0], queries[:, :0].long(), queries.new_zeros(())
    for start in range(0, len(bank), size):
        part = torch.sub(bank[start : start + size], centre, out=moved[: len(bank) - start])
        norms, keys = part.norm(dim=1), cells[: len(queries) * len(part)].view(len(queries), len(part))
        torch.addmm(norms.square(), queries, part.T, alpha=-2, out=keys)
        more, more_rows = keys.topk(min(count, len(part)), largest=False, sorted=False)
        best, rows = torch.cat([best, more], 1), torch.cat([rows, more_rows + start], 1)
        best, kept = best.topk(min(count, best.shape[1]), largest=False)
        rows, radius = rows.gather(1, kept), radius.maximum(norms.max())
    return best, rows, _rounding(queries, radius)


def _ranked_unmoved(queries: Tensor, bank: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The same with one reading of the bank. Its rows are multiplied unmoved, which shifts a query's keys alike."""
    if (layout := _layouts.get(bank)) is None:
        centre = _centre(bank)
        lengths = torch.cat([(part - centre).norm(dim=1) for part in bank.split(_BLOCK_ROWS)])
        layout = _layouts[bank] = centre, lengths.square(), lengths.max()
    centre, squares, radius = layout
    queries, keys = (queries - centre).to(bank.dtype), bank.new_empty(len(queries), len(bank))
    torch.addmm(squares, queries, bank.T, alpha=-2, out=keys)  # With `out`, autocast leaves the precision alone.
    best, rows = keys.topk(count, largest=False)
    return best, rows, _rounding(queries, radius, centre.norm())


def _centre(bank: Tensor) -> Tensor:
    """Any point among the rows will do, so a few of them give it."""
    return bank[:64].mean(0)


def _rounding(queries: Tensor, radius: Tensor, offset: Tensor | float = 0) -> Tensor:
    """The worst case of a dot product, with a few more roundings.

    The bank's rows, as they are multiplied, lie within `radius` of a point that is `offset` from the origin.
    """
    limits, width = torch.finfo(queries.dtype), queries.shape[1]
    largest = radius * radius + 2 * (radius + offset) * queries.norm(dim=1)
    return (width + 8) * (limits.eps / 2 * largest + limits.tiny)


def _in_a_graph(queries: Tensor, bank: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The same without blocks. One doubt has the whole batch ranked again, so it takes many more candidates."""
    count, centre = min(k + 10 * _SPARE, len(bank)), _centre(bank)

    def again(queries: Tensor, bank: Tensor, rows: Tensor) -> Tensor:
        # In a branch, torch 2.7 exports neither `bank.double()` nor a number from outside, such as `count`.
        exact, queries = bank - queries[:1], queries - queries[:1]
        return (exact.square().sum(1) - 2 * (queries @ exact.T)).topk(rows.shape[1], largest=False).indices

    near, moved = (queries - centre).to(bank.dtype), bank - centre
    squares = moved.square().sum(1)
    keys, rows = (squares - 2 * (near @ moved.T)).topk(count, largest=False)
    sure = (keys[:, -1] - keys[:, k - 1] > 2 * _rounding(near, squares.max().sqrt())).all()
    rows = torch.cond(sure, lambda queries, bank, rows: rows.clone(), again, (queries, bank, rows))
    distances, rows = _measured(queries, bank, rows)
    return distances[:, :k], rows[:, :k]


def _measured(queries: Tensor, bank: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    distances, order = bank[rows].double().sub_(queries[:, None]).norm(dim=2).sort(dim=1)
    return distances, rows.gather(1, order)
