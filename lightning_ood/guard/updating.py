"""Teaching a guard further rows, corrections and classes. Only the new texts are encoded."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches

import torch
from torch import Tensor

from lightning_ood import kernel
from lightning_ood.corpus.examples import Example, classes_of
from lightning_ood.corpus.out_of_scope import tell_of_unnamed, warn_of_ambiguous
from lightning_ood.corpus.sampling import in_fixed_order
from lightning_ood.errors import UserError, unknown
from lightning_ood.guard.building import GuardState, build_guard
from lightning_ood.guard.calibration import Calibration, Guarantee
from lightning_ood.guard.class_names import names_as_texts, names_fit_classes
from lightning_ood.guard.data import NAMES, NO_GROUP, GuardData, LabelChanges, LabelledFeatures
from lightning_ood.guard.kernel_rows import encoded, in_guards_terms, positions_of
from lightning_ood.guard.plan import Plan
from lightning_ood.guard.stored_rows import (
    FEWEST_TO_CALIBRATE,
    Splits,
    answers,
    by_request,
    for_landmarks,
    joined,
    relabelled,
    with_decisive_weight,
)
from lightning_ood.kernel import OUT_OF_SCOPE
from lightning_ood.texts import copy_key, rows_not_seen

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Changes:
    """What an update did.

    Attributes:
        learnt: How many new texts there are of each kind.
        failing: The new rows that the guard still does not handle as their labels say.
        earlier_texts: What changes for the guard's earlier texts, each judged as if unseen.
    """

    learnt: Counter[str]
    added: list[str]
    removed: list[str]
    now_out_of_scope: list[str]
    failing: list[Example]
    earlier_texts: LabelChanges

    def lines(self) -> list[str]:
        learnt = ", ".join(f"{count:,} {kind}" for kind, count in self.learnt.items() if count)
        lines = [f"Learnt {self.learnt.total():,} text(s): {learnt}."] if learnt else []
        for title, names in [("New", self.added), ("Removed", self.removed), ("Now rejected", self.now_out_of_scope)]:
            if names:
                lines.append(f"{title} class(es): {', '.join(map(repr, names[:20]))}{', ...' if names[20:] else '.'}")
        lines.append(
            "Of {:,} earlier texts, each judged as if unseen, {:,} gain the right label and {:,} lose it.".format(
                *self.earlier_texts
            )
        )
        return lines


def update(
    state: GuardState, given: Sequence[Example], remove: Collection[str], named: Collection[str] | None
) -> tuple[GuardState, Changes]:
    """Return the guard that has learnt the `given` rows, lost the classes to `remove` and gained the `named` labels."""
    _check_can_learn(state)
    old, reader = state.scorer.plan, state.scorer.plan.reader
    assert reader and state.data.left_out
    given, out_of_scope = in_guards_terms(given, old, named)
    if not given and not remove and set(out_of_scope) <= set(old.out_of_scope):
        raise UserError("There is nothing to learn. Give texts with labels, or classes to remove.")
    rows = _last_of_each_request(given, old)
    keys = [reader.key(row.text) for row in rows]
    requests = torch.tensor(keys, dtype=torch.long)
    plan = _new_plan(state, rows, requests, remove, out_of_scope)
    before, after = (set(map(str, each.classes or [])) for each in (old, plan))
    added, removed = sorted(after - before), sorted(before - after)
    of_new_classes = [row for row in rows if row.class_name in after - before]
    warn_of_ambiguous(added)
    tell_of_unnamed(plan.out_of_scope, [*old.out_of_scope, *(named or ())])
    _warn_of_typos([*added, *sorted(set(named or ()) - positions_of(old).keys())], old)
    sizes = Counter(row.class_name for row in of_new_classes)
    if few := [name for name in added if sizes[name] < FEWEST_TO_CALIBRATE]:
        log.warning(
            "%d new class(es), such as %r, have under three rows. Add more, or many of their texts will be rejected.",
            len(few),
            few[0],
        )

    splits, new = relabelled(state, plan, requests), None
    if rows:
        new, names = _encoded_rows(state, plan, rows, added)
        splits = joined(splits, new, plan, added)
        splits["train"] += _fitting_names(names, splits["train"], plan)
    updated = _rebuilt(state, plan, splits, rows)
    failing = _failing(updated, new["all"]) if new else torch.tensor([], dtype=torch.long)
    if new and len(failing):
        splits["train"] = with_decisive_weight(splits["train"], failing)
        updated = _rebuilt(state, plan, splits, rows)
        failing = _failing(updated, new["all"])

    assert updated.data.left_out
    still_wrong = set(failing.tolist())
    changes = Changes(
        learnt=_kinds_of(rows, keys, state, updated),
        added=added,
        removed=[name for name in removed if name not in plan.out_of_scope],
        now_out_of_scope=[name for name in removed if name in plan.out_of_scope],
        failing=[row for row, key in zip(rows, keys, strict=True) if key in still_wrong],
        earlier_texts=updated.data.left_out.changes_since(state.data.left_out),
    )
    _warn(changes, tuned=state.calibration.alpha is not None)
    return updated, changes


def _check_can_learn(state: GuardState) -> None:
    if not state.data.splits:
        raise UserError(
            "This guard was first saved in format 1, which keeps no features, so it cannot learn. Fit it once more on "
            "its training rows and the new ones, with Guard.fit or `lightning fit --config custom`. That guard can."
        )
    if lost := state.data.rows_not_kept:
        raise UserError(
            f"An earlier release saved this guard without {lost:,} of its training rows, so an update would forget "
            "them. Fit it once more on all its rows and the new ones. That guard keeps them all."
        )
    if not state.scorer.plan.kernel_views:
        raise UserError(
            "Only the default guard for labelled data can learn, and this one has a detector of its own or under two "
            "classes. Fit it again with the new rows, with Guard.fit or `lightning fit --config custom`. To be able to "
            "update it, leave out `reject_style`, `detector` and `classifier`."
        )


def _warn_of_typos(new_labels: list[str], plan: Plan) -> None:
    known = {name.casefold(): name for name in positions_of(plan)}
    for label in new_labels[:100]:
        if alike := get_close_matches(label.casefold(), known, n=1, cutoff=0.9):
            log.warning("The label %r is new to the guard. Did you mean %r?", label, known[alike[0]])


def _last_of_each_request(rows: Sequence[Example], plan: Plan) -> list[Example]:
    assert plan.reader
    kept: dict[int, Example] = {}
    overruled = []
    for row in rows:
        earlier = kept.get(key := plan.reader.key(row.text))
        if earlier and earlier.class_name != row.class_name:
            overruled.append((earlier.where, row.where))
        kept[key] = row
    if overruled:
        log.warning(
            "%d text(s) have more than one label, such as at %s and %s. The last one counts.",
            *(len(overruled), *overruled[0]),
        )
    return in_fixed_order(kept.values())


def _new_plan(
    state: GuardState, rows: list[Example], requests: Tensor, remove: Collection[str], outside: Collection[str]
) -> Plan:
    """A class also goes when all its texts get other labels, which is how it can be renamed."""
    plan, train = state.scorer.plan, state.data.splits["train"]
    assert plan.classes and train.labels is not None and train.requests is not None
    if strangers := set(remove) - positions_of(plan).keys():
        raise unknown("class to remove:", min(strangers), positions_of(plan))
    if clash := next((row for row in rows if row.class_name in remove), None):
        raise UserError(f"{clash.where}: the class {clash.label!r} is to be removed. Leave out the row, or keep it.")
    if set(remove) & set(plan.out_of_scope) and not set(plan.out_of_scope) <= set(remove):
        raise UserError(f"The out-of-scope rows can only go together. Remove all of: {', '.join(plan.out_of_scope)}.")
    labels = sorted({*outside} - ({*remove} & {*plan.out_of_scope}))
    replaced = torch.isin(train.requests, requests)
    having_texts = {*train.labels[~replaced & (train.groups != NAMES)].tolist()}
    named = {row.class_name for row in rows}
    kept = [label for at, label in enumerate(plan.classes) if at in having_texts or str(label) in named]
    classes = classes_of([*(Example("the guard", "", label) for label in kept), *rows])
    classes = {name: label for name, label in classes.items() if name not in remove and name not in labels}
    if not classes:
        raise UserError("No class would be left. Keep at least one.")
    return replace(plan, classes=list(classes.values()), out_of_scope=labels)


def _encoded_rows(
    state: GuardState, plan: Plan, rows: list[Example], added: list[str]
) -> tuple[Splits, LabelledFeatures]:
    """Return the rows as `train` learns them and with `all` their readings, and the names of the added classes."""
    entries = [(row, number) for number, row in enumerate(rows)]
    names = [(Example("", text, added[at]), NAMES) for at, text in names_as_texts(added).items()]
    new = encoded(
        {"train": entries + names, "all": entries},
        plan,
        lambda texts: state.scorer.features(texts, plan.views(), "Encoding" if len(texts) > 500 else ""),
    )
    is_name = new["train"].groups == NAMES
    assert isinstance(is_name, Tensor)
    return new | {"train": new["train"].take(~is_name)}, new["train"].take(is_name)


def _fitting_names(names: LabelledFeatures, train: LabelledFeatures, plan: Plan) -> LabelledFeatures:
    assert names.labels is not None and train.labels is not None
    view, texts = plan.kernel_views[0], (train.labels != OUT_OF_SCOPE) & (train.groups != NAMES)
    fit = len(names) and names_fit_classes(
        names.features[view], names.labels, train.features[view][texts], train.labels[texts]
    )
    return names if fit else names.take(slice(0))


def _failing(state: GuardState, new: LabelledFeatures) -> Tensor:
    """Return the learnt requests that are not accepted with their label or, if they are out of scope, rejected."""
    (predictions, scores), labels = answers(state, new, by_row=True), new.columns["labels"]
    accepted = torch.from_numpy(state.calibration.p_values(scores.numpy()) > state.calibration.checked(None))
    wrong = torch.where(labels == OUT_OF_SCOPE, accepted, ~accepted | (predictions != labels))
    learnt = torch.isin(new.columns["requests"], state.data.splits["train"].columns["requests"])
    return new.columns["requests"][wrong & learnt].unique()


def _calibration_stays_apart(state: GuardState, plan: Plan, splits: Splits) -> bool:
    """An exact guarantee needs the same calibration texts, still like fresh ones and with no part in training."""
    if "calibration" not in splits or plan.classes != state.scorer.plan.classes:
        return False
    groups = splits["calibration"].columns["groups"]
    return len(groups) == len(state.data.splits["calibration"]) and bool((groups == NO_GROUP).all())


def _rebuilt(state: GuardState, plan: Plan, splits: Splits, rows: list[Example]) -> GuardState:
    if len(splits["train"]) > kernel.MAX_LANDMARKS:
        splits = for_landmarks(splits, was_large=len(state.data.splits["train"]) > kernel.MAX_LANDMARKS)
    if not all(map(len, splits.values())):
        raise UserError("Too few texts would be left to calibrate on. Give at least four rows for each class.")
    train, earlier = splits["train"].columns, state.data
    guarantee = earlier.guarantee if _calibration_stays_apart(state, plan, splits) else "approximate"
    texts = None
    if earlier.texts is not None:
        keys = set(train["keys"].tolist())
        texts = [text for text in [*earlier.texts, *(row.text for row in rows)] if copy_key(text) in keys]
        texts = [texts[row] for row in rows_not_seen(texts, set())]
    data = GuardData(splits, guarantee, _seen(earlier, splits, guarantee), texts, ancestors=state.lineage)
    scorer, calibrated, data = build_guard(plan, state.scorer.encoders, data, state.scorer.placement)
    scorer = replace(state.scorer, plan=plan, head=scorer.head, training_texts=scorer.training_texts)
    return GuardState(scorer, Calibration(calibrated.scores, guarantee, state.calibration.alpha), data)


def _seen(earlier: GuardData, splits: Splits, guarantee: Guarantee) -> Tensor:
    """The texts of a removed class are new to the guard again."""

    def keys(chosen: Iterable[LabelledFeatures]) -> Tensor:
        texts = (split.columns[name][split.groups != NAMES] for split in chosen for name in ("keys", "requests"))
        return torch.cat(list(texts))

    before, now = keys(earlier.splits.values()), keys(splits.values())
    kept = earlier.seen[~torch.isin(earlier.seen, before) | torch.isin(earlier.seen, now)]
    return torch.cat([kept, keys([splits["train"]]) if guarantee == "exact" else now]).unique()


def _kinds_of(rows: list[Example], requests: list[int], state: GuardState, updated: GuardState) -> Counter[str]:
    plan, trains = updated.scorer.plan, by_request(updated.data.splits["train"], "labels")
    label_of, positions = by_request(state.data.splits["train"], "labels"), positions_of(state.scorer.plan)
    kinds = Counter[str]()
    for row, request in zip(rows, requests, strict=True):
        earlier = label_of.get(request)
        if request not in trains:
            kinds["only for calibration"] += 1
        elif earlier is not None:
            kinds["known already" if earlier == positions.get(row.class_name or "") else "with a corrected label"] += 1
        elif row.class_name in plan.out_of_scope:
            kinds["out of scope"] += 1
        else:
            kinds["of known classes" if row.class_name in positions else "of new classes"] += 1
    return kinds


def _warn(changes: Changes, tuned: bool) -> None:
    if failing := changes.failing:
        log.warning(
            "%d row(s) are still not handled as their labels say, such as %s: %.80r. Texts that are almost the same "
            "have another label. Correct those too.",
            *(len(failing), failing[0].where, failing[0].text),
        )
    compared, mended, broken = changes.earlier_texts
    if broken - mended > max(2, 0.02 * compared):
        log.warning(
            "%d of %d earlier texts lose the right label. Check the new labels, and compare the guards with `assess`.",
            *(broken, compared),
        )
    if tuned:
        log.warning("The guard keeps its tuned alpha, but its precision may have changed. Tune it again on fresh rows.")
