"""A classifier that knows when to refuse."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, NoReturn

from lightning_ood.corpus.out_of_scope import label_names
from lightning_ood.corpus.own import examples_of
from lightning_ood.corpus.splits import Label
from lightning_ood.encoders.base import Encoder
from lightning_ood.encoders.devices import find_device
from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError, unknown
from lightning_ood.guard import storage
from lightning_ood.guard.building import GuardState
from lightning_ood.guard.calibration import Guarantee
from lightning_ood.guard.fitting import ModelSettings, fit_guard
from lightning_ood.guard.recalibration import recalibrate
from lightning_ood.guard.scorer import Extras
from lightning_ood.guard.settings import DEFAULT_DETECTOR, GuardSettings
from lightning_ood.guard.verdicts import Drift, Verdict
from lightning_ood.runs import saved
from lightning_ood.texts import WithoutCopies, as_column


class Guard:
    """Labels texts, and rejects those that are unlike its training texts at a false-alarm rate of your choice.

    The promise: of fresh texts from the same source as the calibration texts, at most a share alpha is rejected, on
    average over calibration sets. It says nothing about how many unfamiliar texts are caught.

    Make one with `fit` or `load`. A guard never changes, and threads can share it.
    """

    def __init__(self, state: GuardState) -> None:
        self._state = state
        self._scorer, self._calibration = state.scorer, state.calibration

    @classmethod
    def fit(
        cls,
        texts: Iterable[str],
        labels: Iterable[Label] | None = None,
        *,
        backbone: str | os.PathLike[str] | Encoder | None = None,
        freeze_encoder: bool | None = None,
        epochs: int | None = None,
        lr: float | None = None,
        max_length: int = 512,
        classifier: str | os.PathLike[str] | None = None,
        calibration: Iterable[str] | None = None,
        groups: Iterable[Any] | None = None,
        detector: str | Mapping[str, Any] = DEFAULT_DETECTOR,
        store_texts: bool = False,
        seed: int = 0,
        device: str | None = None,
        precision: Literal["float32", "bfloat16"] = "float32",
        reject_style: bool = False,
        exact: bool = False,
        revision: str | None = None,
        out_of_scope_label: Label | Iterable[Label] | None = None,
    ) -> "Guard":
        """Train and calibrate a guard on familiar texts alone.

        Args:
            texts: Examples of what the guard should accept. Three for each class are enough to start with.
            labels: A string or number for each text. A label that describes its class, such as `cancel_order`, counts
                as one more example. Without labels or a `classifier`, the guard only detects.
            backbone: `fast` (the default, for English), `accurate` or `multilingual`; any other Hugging Face text
                encoder, by name or folder; or an `Encoder` of your own, which is never fine-tuned. With a `classifier`,
                the default is that classifier.
            freeze_encoder: True leaves the encoder as it is, and False fine-tunes it. By default the data decides,
                unless `epochs` or `lr` is given.
            epochs: The length of fine-tuning: by default about 300 steps, in 4 to 30 epochs. The best epoch is kept.
            lr: The learning rate of fine-tuning. By default it follows from the encoder's width.
            max_length: Tokens read of each text, or the model's limit if that is less.
            classifier: A Hugging Face classifier that is fine-tuned already, with `backbone` as its base. It is not
                trained, and keeps its labels.
            calibration: Familiar texts that no model was trained on. Without them a `classifier`'s guard is unverified.
            groups: A value for each text. Texts with the same one, such as a customer's, stay in one split.
            detector: A name, or settings as in a config's `ood.detectors`.
            store_texts: Keep the training texts in the guard, so that `predict` can show the nearest ones.
            seed: Chooses the splits, and seeds training.
            device: Where to compute, such as `cpu` or `cuda:1`. By default it is an accelerator, if there is one.
            precision: The precision of the encoder's matrix products, in training and from then on in `predict`.
            reject_style: Also reject a familiar request in an unfamiliar style, such as a formal letter.
            exact: Hold rows out for calibration however few there are, so that the guarantee is `exact`.
            revision: The branch, tag or commit of the `backbone` on the Hugging Face Hub.
            out_of_scope_label: A label, or several, whose rows teach the guard what to reject. It is never predicted.
                Such rows need not exist yet: the guard remembers the label for `update` and `assess`.
        """
        if precision not in ("float32", "bfloat16"):
            raise unknown("precision", precision, ["float32", "bfloat16"])
        placement = Placement(find_device(device), precision)
        chosen = dict(detector) if isinstance(detector, Mapping) else str(detector)
        settings = GuardSettings(chosen, store_texts, reject_style=reject_style, exact=exact)
        if not isinstance(seed, Integral):
            raise UserError(f"seed is {seed!r}. Give a whole number.")
        if revision and (not isinstance(backbone, str) or Path(backbone).is_dir()):
            raise UserError("`revision` goes with the name of a `backbone` on the Hub. Give one, or leave it out.")
        model = ModelSettings(
            backbone=f"{backbone}@{revision}" if revision else backbone,
            classifier=classifier,
            freeze_encoder=freeze_encoder,
            epochs=epochs,
            lr=lr,
            max_length=max_length,
            seed=int(seed),
        )
        given = examples_of(texts, labels, groups, calibration)
        guard = cls(fit_guard(given, label_names(out_of_scope_label), settings, model, placement))
        guard._scorer.serve_on(placement.device)
        guard._calibration.warn(of_guarantee=exact or not guard._scorer.plan.kernel_views)
        return guard

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, device: str | None = None, allow_user_classes: bool = False
    ) -> "Guard":
        """Open a guard's folder, or the guard of a run. It needs no network, and runs no stored code.

        Args:
            device: Such as `cpu` or `cuda:1`: by default an accelerator, if there is one.
            allow_user_classes: Import the detector and encoder classes from outside this package that the guard names.
        """
        place = find_device(device)
        state = storage.read(saved.find(path, storage.KIND), allow_user_classes)
        state.scorer.serve_on(place)
        return cls(state)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained folder. A guard that is there already is replaced, or stays whole if this fails."""
        storage.save(self._state, Path(path).expanduser())

    def predict(
        self, texts: Iterable[str | None], alpha: float | None = None, *, neighbours: int = 0, top_k: int = 0
    ) -> list[Verdict]:
        """Return a verdict for each text, in order. One that cannot be scored is rejected, and stops no other.

        Args:
            alpha: The share of familiar texts that may be rejected. A larger one catches more unfamiliar texts. By
                default it is 0.05, or the nearest rate that a guard with under 19 calibration texts can promise.
            neighbours: How many of the nearest training texts to add, from a guard that was fitted with `store_texts`.
            top_k: How many of the likeliest labels to add, as `candidates`.
        """
        alpha = self._calibration.checked(alpha)
        for name, count in {"neighbours": neighbours, "top_k": top_k}.items():
            if not isinstance(count, Integral) or count < 0:
                raise UserError(f"{name} is {count!r}. Give a whole number, such as 3.")
        if top_k and not self.classes:
            raise UserError("This guard only detects, so it has no labels to offer. Leave out top_k.")
        if neighbours and not self._scorer.training_texts:
            raise UserError(
                "This guard keeps no training texts, so it cannot show neighbours. Fit it with --guard.store_texts "
                "true, or Guard.fit(..., store_texts=True)."
            )
        verdicts = self._scorer.score(as_column(texts, "texts"), Extras(int(neighbours), int(top_k)))
        return [self._decide(each, alpha) for each in verdicts]

    def drift(self, texts: Iterable[str | None], alpha: float = 0.05, *, min_effect: float = 0.05) -> Drift:
        """Test whether a batch, of any size, is less familiar as a whole than the calibration texts.

        Copies count once, as they do in calibration.

        Args:
            alpha: How often a batch that has not moved may raise the alarm.
            min_effect: The smallest effect size that raises it, so that a huge batch does not flag a negligible shift.
        """
        distinct = WithoutCopies(as_column(texts, "texts"))
        drift = self._calibration.drift((each.ood_score for each in self._scorer.score(distinct)), alpha, min_effect)
        return replace(drift, copies=distinct.copies)

    def recalibrate(self, texts: Iterable[str | None]) -> "Guard":
        """A new guard with the same models, calibrated on fresh familiar `texts` alone. Nothing is trained.

        Copies count once. Empty texts are left out, and so are those that this guard was trained or validated on.
        If the guarantee is not `exact`, the earlier calibration and test texts are left out too.
        """
        guard = type(self)(recalibrate(self._state, texts)[0])
        guard._calibration.warn()
        return guard

    def false_alarm_interval(self, alpha: float | None = None, *, level: float = 0.95) -> tuple[float, float]:
        """Return the likely range of this guard's long-run false-alarm rate, at the confidence `level`."""
        return self._calibration.interval(self._calibration.checked(alpha), level)

    @property
    def classes(self) -> list[Label] | None:
        """The labels that the guard predicts, or None if it only detects."""
        return self._scorer.plan.classes and list(self._scorer.plan.classes)

    @property
    def calibration_size(self) -> int:
        return len(self._calibration)

    @property
    def guarantee(self) -> Guarantee:
        """`exact`, or `approximate` or `unverified` where the calibration texts were not wholly set apart."""
        return self._calibration.guarantee

    def __repr__(self) -> str:
        return (
            f"<Guard: {len(self.classes or [])} classes, detector {self._scorer.plan.detector}, "
            f"{self.calibration_size} calibration texts, guarantee {self.guarantee}>"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Guard":
        return self  # It never changes.

    def __copy__(self) -> "Guard":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("A guard cannot be pickled. Write it with save(), and call Guard.load() in each process.")

    def _decide(self, verdict: Verdict, alpha: float) -> Verdict:
        if verdict.ood_score is None:
            return verdict
        p_value = float(self._calibration.p_values(verdict.ood_score))
        accepted = bool(p_value > alpha)
        return replace(verdict, p_value=p_value, accepted=accepted, reason=None if accepted else verdict.reason)
