"""Calibrating a guard again, on fresh texts."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from lightning_ood.errors import UserError
from lightning_ood.guard.building import GuardState
from lightning_ood.guard.data import NO_GROUP, LabelledFeatures, keys_of
from lightning_ood.guard.requests import Reader
from lightning_ood.guard.scorer import Extras
from lightning_ood.scoring.views import Features
from lightning_ood.texts import as_column, fault_of, rows_not_seen

_LEFT_OUT = "copies, empty, or texts that the guard was made with"

log = logging.getLogger(__name__)


def recalibrate(state: GuardState, texts: Iterable[str | None]) -> tuple[GuardState, list[str]]:
    """Return the guard with a new calibration, and those of `texts` that could be used for it."""
    given = list(as_column(texts, "texts"))
    valid = [str(text) for text in given if not fault_of(text)]
    fresh = [valid[row] for row in rows_not_seen(valid, set()) if not state.knows(valid[row])]
    batches: list[tuple[Sequence[str], Features]] = []
    extras = Extras(collect=lambda *batch: batches.append(batch), all_readings=True)
    verdicts = zip(fresh, state.scorer.score(fresh, extras), strict=True)
    scores = {text: verdict.ood_score for text, verdict in verdicts if verdict.ood_score is not None}
    if not scores:
        raise UserError(f"There is nothing to calibrate on: all {len(given)} rows are {_LEFT_OUT}. Give fresh texts.")
    if len(scores) < len(given):
        log.warning("%d of %d rows are left out: they are %s.", len(given) - len(scores), len(given), _LEFT_OUT)
    if (drift := state.calibration.drift(scores.values(), alpha=0.01, min_effect=0.1)).alarm:
        log.warning(
            "These texts are less familiar than the earlier calibration texts (effect size %.2f). If some are out of "
            "scope, the new guard will accept texts like them. Make sure that all of them are texts to accept.",
            drift.effect_size,
        )
    splits = dict(state.data.splits)
    if splits:
        places = {reading: row for row, reading in enumerate(each for readings, _ in batches for each in readings)}
        read = {text: state.scorer.readings(text) for text in scores}
        kept = [(text, each) for text in scores for each in read[text].all if each in places]
        rows = [places[each] for _, each in kept]
        splits["calibration"] = LabelledFeatures(
            features={
                view: torch.cat([batch[view] for _, batch in batches])[rows] for view in state.scorer.plan.views()
            },
            keys=keys_of([text for text, _ in kept]),
            groups=torch.full([len(rows)], NO_GROUP),
            requests=torch.tensor([Reader.key_of(read[text]) for text, _ in kept]),
            scores=torch.cat([state.scorer.judge(batch)[0] for _, batch in batches if any(map(len, batch.values()))])[
                rows
            ].float(),
            is_sentence=torch.tensor([each not in read[text].whole for text, each in kept]),
        )
    data = replace(state.data, splits=splits, guarantee="exact", parent=state.fingerprint)
    return GuardState(state.scorer, state.calibration.with_scores(list(scores.values()), "exact"), data), list(scores)
