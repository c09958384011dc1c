"""From a user's labelled rows to the default guard: a kernel head that every row trains."""

import logging
from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass

import torch

from lightning_ood.corpus.examples import Example, classes_of
from lightning_ood.corpus.out_of_scope import OutOfScope
from lightning_ood.corpus.own import calibration_is_skewed
from lightning_ood.corpus.sampling import bundles_of, cut, in_fixed_order, shuffled
from lightning_ood.corpus.splits import Corpus
from lightning_ood.encoders.base import Encoder
from lightning_ood.encoders.cache import CachedEncoder
from lightning_ood.encoders.huggingface import HuggingFaceEncoder
from lightning_ood.encoders.ngrams import CharacterNgrams
from lightning_ood.encoders.passes import FeatureSource
from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError
from lightning_ood.guard.building import GuardState, build_guard
from lightning_ood.guard.calibration import Guarantee
from lightning_ood.guard.class_names import names_as_texts, names_fit_classes
from lightning_ood.guard.data import NAMES, NO_GROUP, GuardData, LabelledFeatures, keys_of
from lightning_ood.guard.kernel_rows import encoded, with_near_copies_grouped
from lightning_ood.guard.plan import Plan, kernel_plan
from lightning_ood.guard.requests import Reader
from lightning_ood.guard.settings import GuardSettings
from lightning_ood.kernel import MAX_LANDMARKS, OUT_OF_SCOPE
from lightning_ood.scoring.views import encode
from lightning_ood.texts import copy_key, rows_not_seen

_DEFAULT_LENGTH = 256  # For an encoder that does not state how many tokens it reads.
_MOST_LEFT_OUT = 3000  # More calibration texts than this would hardly move the threshold.
_NONE_OUT_OF_SCOPE = OutOfScope()

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tuning:
    """Says that the encoder was fine-tuned, and gives the `copy_key` of each row that it was not trained on.

    Attributes:
        validation: The rows that chose its epoch.
        unused: The rows that had no part in it at all.
    """

    validation: Set[int]
    unused: Set[int]


def tuning_of(corpus: Corpus) -> Tuning:
    """Describe fine-tuning on `corpus`."""
    train, validation = ({*map(copy_key, split.texts)} for split in (corpus.train, corpus.validation))
    others = {copy_key(text) for split in (corpus.calibration, corpus.test) if split for text in split.texts}
    return Tuning(validation - train, others - validation - train)


def fit_kernel_guard(
    examples: Sequence[Example],
    calibration: Sequence[Example] | None,
    encoder: Encoder,
    settings: GuardSettings,
    placement: Placement,
    seed: int,
    tuning: Tuning | None = None,
    out_of_scope: OutOfScope = _NONE_OUT_OF_SCOPE,
) -> GuardState:
    """Encode the rows and build the guard.

    Args:
        calibration: Texts that the user set apart. Without them, the guard is calibrated on its own rows.
        out_of_scope: Rows that teach the guard what to reject. They all train, and none calibrates.
    """
    rows = in_fixed_order(examples)
    classes = classes_of(rows)
    max_length = encoder.max_length if isinstance(encoder, HuggingFaceEncoder) else _DEFAULT_LENGTH
    outside = list({row.key: row for row in in_fixed_order(out_of_scope.rows)}.values())
    parts, reader = _divide(rows, outside, settings.exact, calibration is None, max_length, seed, tuning)
    trained = parts["train"]
    plan = kernel_plan(list(classes.values()), out_of_scope.labels, encoder, reader, settings.store_texts)

    requests = [reader.key(row.text) for row in trained]
    trained = trained if parts["validation"] else _without_dominant_groups(trained)
    groups = {row: number for number, bundle in enumerate(bundles_of(trained, requests)) for row in bundle}
    # Copies with one label count once. A copy with another label stays, and the head then gives both a share.
    distinct = list({(requests[row], trained[row].class_name): row for row in reversed(range(len(trained)))}.values())
    entries = {"train": [(trained[row], groups[row]) for row in sorted(distinct)]}
    # An out-of-scope row is never left out. Only familiar texts calibrate, and a fresh one would meet all such rows.
    entries["train"] += [(row, len(trained) + number) for number, row in enumerate(outside)]
    entries |= {name: [(row, NO_GROUP) for row in own] for name, own in parts.items() if own and name != "train"}
    if "validation" not in entries:
        unseen = tuning.validation | tuning.unused if tuning else None
        usable = rows_not_seen([each.text for each in trained], set())
        if unseen is not None:  # With none left, the user gave calibration texts, and these only scale the confidence.
            usable = [row for row in usable if trained[row].key in unseen] or usable
        entries["validation"] = [(trained[row], groups[row]) for row in sorted(shuffled(usable, seed)[:_MOST_LEFT_OUT])]
    cut_from = rows if parts["calibration"] else []
    if calibration is not None:
        parts["calibration"] = _fresh(calibration, rows + outside, reader)
        entries["calibration"] = [(row._replace(label=None), NO_GROUP) for row in parts["calibration"]]
    names = [(Example("", text, list(classes)[at]), NAMES) for at, text in names_as_texts(list(classes)).items()]

    encoders = {"pre": encoder, "spelling": CharacterNgrams()}
    sources: dict[str, FeatureSource] = dict(encoders)
    if isinstance(encoder, HuggingFaceEncoder) and not tuning:
        sources["pre"] = CachedEncoder(encoder)
    with_names = entries | {"train": entries["train"] + names}
    splits = encoded(with_names, plan, lambda texts: encode(texts, plan.views(), sources, placement, "Encoding"))
    splits["train"] = _without_unfitting_names(splits["train"], plan)
    if not parts["validation"]:
        splits = with_near_copies_grouped(splits, plan)

    guarantee: Guarantee = "approximate"
    if parts["calibration"] and not calibration_is_skewed(parts, cut_from):
        guarantee = "exact"
    used = trained + parts["validation"] if guarantee == "exact" else rows + parts["calibration"]
    requests += [reader.key(row.text) for row in outside]
    seen = torch.cat([keys_of([row.text for row in used + outside]), torch.tensor(requests)]).unique()
    texts = [row.text for row, _ in entries["train"]]
    kept = [texts[row] for row in rows_not_seen(texts, set())] if settings.store_texts else None
    unlabelled = keys_of([row.text for row in calibration or () if row.label is None])
    return build_guard(plan, encoders, GuardData(splits, guarantee, seen, kept, unchecked=unlabelled), placement)


def _divide(
    rows: list[Example],
    outside: list[Example],
    exact: bool,
    calibrates: bool,
    max_length: int,
    seed: int,
    tuning: Tuning | None,
) -> tuple[dict[str, list[Example]], Reader]:
    """Return the rows of `train`, `validation` and `calibration`, and the reader that is learnt from the first.

    Rows are held out only for an `exact` guarantee, or if there are too many for each to be left out in turn.

    Args:
        outside: The out-of-scope rows, which count towards too many.
        calibrates: Whether calibration is to use these rows, because the user gave no texts for it.
    """

    def reader_of(trained: list[Example]) -> Reader:
        distinct = list({row.key: row for row in trained}.values())
        return Reader.learnt_from([row.text for row in distinct], [row.class_name for row in distinct], max_length)

    distinct = {(row.key, row.class_name): row for row in rows}.values()
    size = len(distinct) + len(outside) + len({row.class_name for row in rows})
    if size <= MAX_LANDMARKS:  # A long text gives several rows.
        reader = reader_of(rows)
        size += sum(len(reader.read(row.text).whole) - 1 for row in [*distinct, *outside])
    wanted = ["validation"] if size > MAX_LANDMARKS else []
    if calibrates and (exact or wanted):
        wanted.append("calibration")
    parts: dict[str, list[Example]] = {"train": rows, "validation": [], "calibration": []}
    if not wanted:
        return parts, reader
    if tuning:
        for name, keys in [("validation", tuning.validation), ("calibration", tuning.unused)]:
            if name in wanted:
                parts[name] = list({row.key: row for row in rows if row.key in keys}.values())
                parts["train"] = [row for row in parts["train"] if row.key not in keys]
    else:
        parts |= cut(rows, wanted, seed, "the training data")
    return parts, reader_of(parts["train"])


def _without_dominant_groups(rows: list[Example]) -> list[Example]:
    """Dissolve each group that holds most of a class. With it left out, its rows would look like out-of-scope texts."""
    sizes = Counter(row.class_name for row in rows)
    shares = Counter((row.group, row.class_name) for row in rows if row.group)
    dominant = {(group, name) for (group, name), count in shares.items() if count > max(sizes[name] / 2, 2)}
    if dominant:
        log.warning(
            "In %d class(es) one group, such as %r, holds most of the rows. Calibration cannot leave it out as a "
            "whole, so the guard may reject more than alpha of the texts from new groups.",
            *(len(dominant), min(dominant)[0]),
        )
    return [row._replace(group=None) if (row.group, row.class_name) in dominant else row for row in rows]


def _fresh(calibration: Sequence[Example], rows: Sequence[Example], reader: Reader) -> list[Example]:
    trained = {reader.key(row.text) for row in rows}
    distinct = [calibration[row] for row in rows_not_seen((row.text for row in calibration), set())]
    texts = [row for row in distinct if reader.key(row.text) not in trained]
    if not texts:
        raise UserError("Every calibration text is also a training text. Give other texts, or none at all.")
    if left_out := len(calibration) - len(texts):
        log.warning("%d calibration text(s) are left out: they are copies, or are also training texts.", left_out)
    return texts


def _without_unfitting_names(train: LabelledFeatures, plan: Plan) -> LabelledFeatures:
    """Drop the class names, which are the last rows of `train`, unless they describe their classes."""
    assert train.groups is not None and train.labels is not None
    names, main = train.groups == NAMES, train.features[plan.kernel_views[0]]
    texts = int((~names & (train.labels != OUT_OF_SCOPE)).sum())  # They are the first rows.
    if not names.any() or names_fit_classes(main[names], train.labels[names], main[:texts], train.labels[:texts]):
        return train
    return train.take(slice(int((~names).sum())))
