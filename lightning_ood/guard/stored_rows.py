"""Changes to the rows that a default guard keeps, made so that its calibration stays fair."""

from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_ood import kernel
from lightning_ood.corpus.sampling import shuffled
from lightning_ood.guard.building import GuardState, deciding_rows
from lightning_ood.guard.data import NAMES, NO_GROUP, LabelledFeatures
from lightning_ood.guard.kernel_rows import NEAR_COPY, positions_of, with_near_copies_grouped
from lightning_ood.guard.plan import Plan
from lightning_ood.kernel import OUT_OF_SCOPE

FEWEST_TO_CALIBRATE = 3  # Rows of a new class.

_REMOVED = -2  # The label of a row whose class is removed.
# The weight of a new row, where an average row has 1, and its weight if the guard still gets it wrong with that.
_NEW_WEIGHT, _DECISIVE_WEIGHT = 2.0, 100.0
_HELD_OUT = 500  # Texts that stop training, to calibrate, when a guard grows too large to leave rows out.

Splits = dict[str, LabelledFeatures]


def answers(state: GuardState, split: LabelledFeatures, by_row: bool = False) -> tuple[Tensor, Tensor]:
    """Return the predicted label and the score of each text or, `by_row`, of the text that each row is a reading of."""
    views = state.scorer.plan.kernel_views
    parts = [split.take(slice(start, start + 2048)) for start in range(0, len(split), 2048)]
    head = state.scorer.head
    assert isinstance(head, kernel.KernelHead)
    logits, scores = map(
        torch.cat, zip(*(head([part.features[view] for view in views]) for part in parts), strict=True)
    )
    best = deciding_rows(scores, split, head)
    if by_row:
        best = best[split.keys.unique_consecutive(return_inverse=True)[1]]
    return logits[best].argmax(1), scores[best]


def relabelled(state: GuardState, plan: Plan, corrected: Tensor) -> Splits:
    """Give the guard's rows the positions of the new plan, and drop those of removed classes.

    Args:
        corrected: The requests that are about to get a new label. They stay, whatever becomes of their class.
    """
    old, positions = state.scorer.plan, positions_of(plan)
    names = [*map(str, old.classes or []), next(iter(old.out_of_scope), "")]  # The last is at `OUT_OF_SCOPE`.
    moved, splits = torch.tensor([positions.get(name, _REMOVED) for name in names]), {}
    for name, split in state.data.splits.items():
        # Calibration texts may have no labels, and then the guard's answers stand in for them.
        labels = moved[answers(state, split, by_row=True)[0] if split.labels is None else split.labels]
        kept = (labels != _REMOVED if name == "train" else labels >= 0) | torch.isin(
            split.columns["requests"], corrected
        )
        split = replace(split, labels=None if split.labels is None else labels)
        splits[name] = split if kept.all() else split.take(kept)
    return splits


def joined(splits: Splits, new: Splits, plan: Plan, added: list[str]) -> Splits:
    """Add the new rows to training, in place of any with the same request.

    Corrections are chosen for being hard, so they do not calibrate. A text that calibrated before still does, and a new
    copy or near-copy of it is left out when it is scored. So the calibration does not depend on the guard's mistakes,
    until such rows are most of what the guard knows.

    Args:
        new: The rows as `train` learns them, and with `all` their readings.
        added: The names of the new classes.
    """
    if len(new["train"]) <= kernel.MAX_LANDMARKS:
        grouped = with_near_copies_grouped({"train": new["train"], "validation": new["all"]}, plan)
        new = {"train": grouped["train"], "all": grouped["validation"]}
    own, earlier = new["train"].columns, splits["train"].columns["requests"]
    group_of, label_of = _groups_with_copies(splits, new["train"], plan), by_request(new["train"], "labels")
    new = {name: replace(split, groups=_looked_up(group_of, split, "groups")) for name, split in new.items()}
    learnt = replace(new["train"], emphasis=torch.full([len(new["train"])], _NEW_WEIGHT))
    result = {"train": splits["train"].take(~torch.isin(earlier, own["requests"])) + learnt}
    outside = own["requests"][own["labels"] == OUT_OF_SCOPE]
    for name in [name for name in splits if name != "train"]:
        labels = None if (split := splits[name]).labels is None else _looked_up(label_of, split, "labels")
        split = replace(split, groups=_looked_up(group_of, split, "groups"), labels=labels)
        result[name] = split.take(~torch.isin(split.columns["requests"], outside))
    unseen = ~torch.isin(new["all"].columns["requests"], torch.cat([earlier, splits["validation"].columns["requests"]]))
    result["validation"] += _samples_of_new_classes(new["all"].take(unseen), result["validation"], plan, added)
    if "calibration" not in splits and len(earlier) <= kernel.MAX_LANDMARKS:
        result["validation"] += _rows_that_outnumber_the_rest(result, new["all"])
    return result


def _rows_that_outnumber_the_rest(splits: Splits, new: LabelledFeatures) -> LabelledFeatures:
    """Return the rows that updates have added and that do not calibrate, once they outnumber the other familiar texts.

    A guard that began with a few rows would otherwise stay calibrated on those. No class counts with more texts than
    an average class has, since its rows may be a tight group.

    Args:
        new: The rows of this update, with all their readings. Of earlier rows, only the whole texts are known.
    """
    train = splits["train"]
    familiar = replace(train, features={}).take((train.columns["labels"] != OUT_OF_SCOPE) & (train.groups != NAMES))
    label_of, emphasis_of = by_request(familiar, "labels"), by_request(familiar, "emphasis")
    calibrating = by_request(splits["validation"], "labels")
    waiting = [request for request in sorted(label_of) if emphasis_of[request] and request not in calibrating]
    sizes, most, chosen = Counter(calibrating.values()), len(label_of) / max(1, len(set(label_of.values()))), []
    for request in waiting:  # They are hashes, so their order is random.
        if sizes[label_of[request]] < most:
            sizes[label_of[request]] += 1
            chosen.append(request)
    requests = torch.tensor(chosen if len(chosen) > len(label_of) - len(waiting) else [], dtype=torch.long)
    earlier = requests[~torch.isin(requests, new.columns["requests"])]
    return _of_requests(train, earlier) + _of_requests(new, requests)


def _of_requests(split: LabelledFeatures, requests: Tensor) -> LabelledFeatures:
    return split.take(torch.isin(split.columns["requests"], requests))


def by_request(split: LabelledFeatures, column: str) -> dict[int, int]:
    return dict(zip(split.columns["requests"].tolist(), split.columns[column].tolist(), strict=True))


def _looked_up(values: dict[int, int], split: LabelledFeatures, column: str) -> Tensor:
    pairs = zip(split.columns["requests"].tolist(), split.columns[column].tolist(), strict=True)
    return torch.tensor([values.get(request, value) for request, value in pairs], dtype=torch.long)


def _groups_with_copies(splits: Splits, new: LabelledFeatures, plan: Plan) -> dict[int, int]:
    """Return the group of each new request, and of each held-out request that is spelt almost like a new one."""
    first_free = 1 + int(torch.cat([split.columns["groups"] for split in splits.values()]).max())
    group_of = {request: first_free + group for request, group in by_request(new, "groups").items()}
    trained = splits["train"].columns
    same = torch.isin(trained["requests"], new.columns["requests"]) & (trained["groups"] >= 0)
    group_of |= by_request(splits["train"].take(same), "groups")
    view, held = plan.kernel_views[-1], [split for name, split in splits.items() if name != "train"]
    held = [split.take(~split.columns["is_sentence"]) for split in held]
    requests, groups = (torch.cat([split.columns[name] for split in held]).tolist() for name in ("requests", "groups"))
    if not requests:
        return group_of
    spelling, held_out = normalize(torch.cat([split.features[view] for split in held])), dict[int, int]()
    for part in torch.arange(len(new)).split(1024):
        cosines, rows = (normalize(new.features[view][part]) @ spelling.T).max(1)
        alike = cosines >= NEAR_COPY
        for request, row in zip(new.columns["requests"][part][alike].tolist(), rows[alike].tolist(), strict=True):
            if groups[row] != NO_GROUP:
                group_of[request] = groups[row]
            else:
                group_of[request] = held_out.setdefault(requests[row], group_of[request])
    return held_out | group_of


def _samples_of_new_classes(
    new: LabelledFeatures, validation: LabelledFeatures, plan: Plan, added: list[str]
) -> LabelledFeatures:
    """A new class calibrates too, but with no more texts than an average class, since they may be a tight group."""
    labels, positions, known = new.columns["labels"], positions_of(plan), validation.columns
    most = max(FEWEST_TO_CALIBRATE, len(known["keys"].unique()) // max(1, len(known["labels"].unique())))
    texts = [new.keys[labels == positions[name]].unique() for name in added]
    chosen = torch.cat([new.keys[:0], *(keys[:most] for keys in texts if len(keys) >= FEWEST_TO_CALIBRATE)])
    return new.take(torch.isin(new.keys, chosen))


def with_decisive_weight(train: LabelledFeatures, requests: Tensor) -> LabelledFeatures:
    """Give those requests so much weight that no similar row outvotes them."""
    failing = torch.isin(train.columns["requests"], requests)
    return replace(train, emphasis=train.columns["emphasis"].masked_fill(failing, _DECISIVE_WEIGHT))


def for_landmarks(splits: Splits, was_large: bool) -> Splits:
    """Rows cannot be left out of a fit through landmarks, so each text has to either train or calibrate.

    A guard that has just grown that large goes on calibrating on a sample of its texts, which stop training. A text
    that `update` taught it has to train. If it also calibrates, it keeps the score that it had before. A new text has
    no such score, so it can be sampled like any other.
    """
    train, validation = splits["train"].columns, splits["validation"].columns["groups"]
    groups, labels, sampled = train["groups"], train["labels"] - OUT_OF_SCOPE, list[int]()
    room, spare = _HELD_OUT - int((~torch.isin(validation, groups)).sum()), labels.bincount() // 4
    for group in [] if was_large else shuffled(validation[torch.isin(validation, groups)].unique().tolist()):
        rows = groups == group
        if room > 0 and ((lost := labels[rows].bincount(minlength=len(spare))) <= spare).all():
            sampled.append(group)
            room, spare = room - int(rows.sum()), spare - lost
    never_scored = torch.isin(groups, validation[splits["validation"].columns["scores"].isnan()])
    is_decisive = train["emphasis"] > _NEW_WEIGHT
    taught = groups[is_decisive | ((train["emphasis"] > 0) & ~never_scored)]
    trains = ~torch.isin(groups, torch.tensor(sampled, dtype=torch.long)) | torch.isin(groups, taught)
    result = {"train": splits["train"] if trains.all() else splits["train"].take(trains)}
    for name in [name for name in splits if name != "train"]:
        own = splits[name].columns
        stays = torch.isin(own["groups"], torch.tensor(sampled, dtype=torch.long)) | was_large | (name == "calibration")
        result[name] = splits[name].take(~torch.isin(own["groups"], groups[trains]) | stays & own["scores"].isfinite())
    return result
