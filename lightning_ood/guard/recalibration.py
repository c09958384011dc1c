"""Calibrating a guard again, on fresh texts."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from lightning_ood.corpus.examples import Example
from lightning_ood.corpus.out_of_scope import rows_to_calibrate_on
from lightning_ood.errors import UserError
from lightning_ood.guard.building import GuardState
from lightning_ood.guard.data import NO_GROUP, LabelledFeatures, keys_of
from lightning_ood.guard.kernel_rows import in_guards_terms
from lightning_ood.guard.requests import Reader
from lightning_ood.guard.scorer import Extras
from lightning_ood.scoring.views import Features
from lightning_ood.texts import fault_of, rows_not_seen

_LEFT_OUT = "copies, empty, or texts that the guard was made with"
_VOUCH = (
    "Label the texts, so that those out of scope can be left out. If you have checked that all are in scope, say so "
    "with --all_in_scope, or recalibrate(..., all_in_scope=True)."
)

log = logging.getLogger(__name__)


def recalibrate(
    state: GuardState, rows: Sequence[Example], out_of_scope: Collection[str] = (), all_in_scope: bool = False
) -> tuple[GuardState, list[str]]:
    """Return the guard with a new calibration, and the texts that could be used for it.

    Args:
        rows: Those with a label that is no class of the guard are left out.
        all_in_scope: Whether the user vouches for the rows that have no label.
    """
    plan = state.scorer.plan
    rows, outside = in_guards_terms(rows, plan, out_of_scope or None)
    classes = set(map(str, plan.classes or [])) - set(outside)
    given = rows_to_calibrate_on(rows, classes, outside)
    valid = [str(row.text) for row in given if not fault_of(row.text)]
    fresh = [valid[row] for row in rows_not_seen(valid, set()) if not state.knows(valid[row])]
    batches: list[tuple[Sequence[str], Features]] = []
    extras = Extras(collect=lambda *batch: batches.append(batch), all_readings=True)
    verdicts = zip(fresh, state.scorer.score(fresh, extras), strict=True)
    scores = {text: verdict.ood_score for text, verdict in verdicts if verdict.ood_score is not None}
    if not scores:
        raise UserError(f"There is nothing to calibrate on: all {len(given)} rows are {_LEFT_OUT}. Give fresh texts.")
    if len(scores) < len(given):
        log.warning("%d of %d rows are left out: they are %s.", len(given) - len(scores), len(given), _LEFT_OUT)
    vouched_for = {row.text for row in given if all_in_scope or row.class_name in classes}
    guarantee = state.calibration.guarantee_from([scores[text] for text in scores if text not in vouched_for], _VOUCH)
    splits = dict(state.data.splits)
    if splits:
        places = {reading: row for row, reading in enumerate(each for readings, _ in batches for each in readings)}
        read = {text: state.scorer.readings(text) for text in scores}
        requests = {text: Reader.key_of(readings) for text, readings in read.items()}
        kept = [(text, each) for text in scores for each in read[text].all if each in places]
        at = [places[each] for _, each in kept]
        scored_batches = [batch for _, batch in batches if any(map(len, batch.values()))]
        reading_scores = torch.cat([state.scorer.judge(batch)[0] for batch in scored_batches])
        splits["calibration"] = LabelledFeatures(
            features={view: torch.cat([batch[view] for _, batch in batches])[at] for view in state.scorer.plan.views()},
            keys=keys_of([text for text, _ in kept]),
            groups=torch.full([len(at)], NO_GROUP),
            requests=torch.tensor([requests[text] for text, _ in kept]),
            scores=reading_scores[at].float(),
            is_sentence=torch.tensor([each not in read[text].whole for text, each in kept]),
        )
    data = replace(state.data, splits=splits, guarantee=guarantee, ancestors=state.lineage)
    calibration = state.calibration.with_scores(list(scores.values()), guarantee)
    return GuardState(state.scorer, calibration, data), list(scores)
