"""How far an OOD metric would move with other test and OOD texts from the same sources."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

RESAMPLES = 1000
_CELLS = 4_000_000  # Resamples × texts held at once.


def intervals(inside: Mapping[str, Tensor], outside: Mapping[str, Tensor]) -> dict[str, dict[str, tuple[float, float]]]:
    """95% percentile intervals of `auroc`, `far95` and `frr95`, from each detector's ID and OOD scores."""
    levels = torch.tensor([0.025, 0.975], dtype=torch.float64)
    bounds = {name: values.quantile(levels, dim=0).T.tolist() for name, values in resampled(inside, outside).items()}
    return {
        name: dict(zip(("auroc", "far95", "frr95"), map(tuple, rows), strict=True)) for name, rows in bounds.items()
    }


def resampled(inside: Mapping[str, Tensor], outside: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return for each detector a row of those three metrics for each resample.

    Each side is resampled on its own, the same for all detectors. A resample is a count for each text, so that the
    scores are sorted only once.
    """
    sizes = [len(next(iter(side.values()))) for side in (inside, outside)]
    generator = torch.Generator().manual_seed(0)
    rankings = {name: _Ranking(inside[name], outside[name]) for name in inside}
    found: dict[str, list[Tensor]] = {name: [] for name in inside}
    for part in torch.arange(RESAMPLES).split(max(1, _CELLS // sum(sizes))):
        draws = [torch.randint(size, (len(part), size), generator=generator) for size in sizes]
        counts = [torch.zeros_like(rows).scatter_add_(1, rows, torch.ones_like(rows)).int() for rows in draws]
        for name, ranking in rankings.items():
            found[name].append(ranking.metrics(*counts))
    return {name: torch.cat(parts) for name, parts in found.items()}


class _Ranking:
    def __init__(self, inside: Tensor, outside: Tensor) -> None:
        (inside, self.id_order), (outside, self.ood_order) = inside.sort(), outside.sort()
        self.id_below = torch.searchsorted(inside, outside)
        self.id_up_to = torch.searchsorted(inside, outside, right=True)
        self.ood_up_to = torch.searchsorted(outside, inside, right=True)

    def metrics(self, id_counts: Tensor, ood_counts: Tensor) -> Tensor:
        """A row of AUROC, FAR95 and FRR95 for each row of counts."""
        n, m = id_counts.shape[1], ood_counts.shape[1]
        ood_counts = ood_counts[:, self.ood_order]
        # Column k has how many texts of a resample are among the k lowest of the original.
        ids, oods = (
            pad(each.cumsum(1, dtype=torch.int32), (1, 0)) for each in (id_counts[:, self.id_order], ood_counts)
        )

        def place(totals: Tensor, rank: int) -> Tensor:
            return torch.searchsorted(totals, totals.new_full((len(totals), 1), rank)) - 1

        doubled_wins = ((ids[:, self.id_below] + ids[:, self.id_up_to]) * ood_counts).sum(1, keepdim=True)
        accepted = oods.gather(1, self.ood_up_to[place(ids, -(-95 * n // 100))])
        rejected = n - ids.gather(1, self.id_below[place(oods, m + 1 + -95 * m // 100)])
        totals = torch.tensor([2 * n * m, m, n], dtype=torch.float64)
        return torch.cat([doubled_wins, accepted, rejected], dim=1) / totals
