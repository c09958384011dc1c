"""A classifier that knows when to refuse."""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from lightning_ood.corpus.examples import Example
from lightning_ood.corpus.out_of_scope import label_names, named_labels
from lightning_ood.corpus.own import examples_of, partly_labelled
from lightning_ood.corpus.splits import Label
from lightning_ood.detectors import Detector
from lightning_ood.encoders.base import Encoder
from lightning_ood.encoders.devices import find_device
from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError, unknown
from lightning_ood.guard import storage
from lightning_ood.guard.assessment import Assessment, assessment_of
from lightning_ood.guard.building import GuardState
from lightning_ood.guard.calibration import Guarantee
from lightning_ood.guard.card import model_card
from lightning_ood.guard.discovery import Group, discover
from lightning_ood.guard.embedding import embed
from lightning_ood.guard.fitting import ModelSettings, fit_guard
from lightning_ood.guard.of_module import guard_of_module
from lightning_ood.guard.outcomes import outcomes_of
from lightning_ood.guard.precision import DEFAULT_CONFIDENCE, check_goal, choose_threshold, with_threshold
from lightning_ood.guard.recalibration import recalibrate
from lightning_ood.guard.scorer import Extras
from lightning_ood.guard.settings import DEFAULT_DETECTOR, GuardSettings
from lightning_ood.guard.updating import update
from lightning_ood.guard.verdicts import Drift, Verdict
from lightning_ood.runs import hub, saved
from lightning_ood.texts import WithoutCopies, as_column

if TYPE_CHECKING:
    from lightning_ood.data.text import TextData
    from lightning_ood.modules import Classifier

log = logging.getLogger(__name__)


class Guard:
    """Labels texts, and rejects those that are unlike its training texts at a false-alarm rate of your choice.

    The promise: of fresh texts from the same source as the calibration texts, at most a share alpha is rejected, on
    average over calibration sets. It says nothing about how many unfamiliar texts are caught.

    Make one with `fit` or `load`. A guard never changes. Threads can share it, and `pickle` sends it to other
    processes.
    """

    def __init__(self, state: GuardState, device: str | None = None) -> None:
        self._state, self._device = state, device  # The device as the user named it, for a copy in another process.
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
        """Train and calibrate a guard. It needs only familiar texts.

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
                Such rows need not exist yet: the guard remembers the label for `update` and `assess`. Reserved labels
                such as `oos` and `nlu_fallback` count too, unless you give an empty list.
        """
        if precision not in ("float32", "bfloat16"):
            raise unknown("precision", precision, ["float32", "bfloat16"])
        placement = Placement(find_device(device), precision)
        settings = GuardSettings(_detector_entry(detector), store_texts, reject_style=reject_style, exact=exact)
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
        guard = cls(fit_guard(given, named_labels(out_of_scope_label), settings, model, placement), device)
        guard._scorer.serve_on(placement.device)
        guard._calibration.warn(of_guarantee=exact or calibration is not None or not guard._scorer.plan.kernel_views)
        return guard

    @classmethod
    def from_module(
        cls,
        module: "Classifier",
        data: "TextData",
        *,
        detector: str | Mapping[str, Any] = DEFAULT_DETECTOR,
        store_texts: bool = False,
        device: str | None = None,
    ) -> "Guard":
        """Make a guard of a trained `Classifier`, with a copy of its current weights. Its labels are the module's.

        Args:
            data: The DataModule that it was trained on. Its calibration split calibrates, or else its validation split.
            detector: As in `fit`. Here `auto` is `compass`, so the guard also rejects an unfamiliar style.
        """
        placement = Placement(find_device(device))
        settings = GuardSettings(_detector_entry(detector), store_texts)
        guard = cls(guard_of_module(module, data, settings, placement), device)
        guard._scorer.serve_on(placement.device)
        guard._calibration.warn()
        return guard

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        device: str | None = None,
        allow_user_classes: bool = False,
        revision: str | None = None,
    ) -> "Guard":
        """Open a saved guard. It runs no stored code, and a folder needs no network.

        Args:
            path: A guard's folder, a run's folder, or `hf://ORG/NAME[@REVISION]` on the Hugging Face Hub.
            device: Such as `cpu` or `cuda:1`: by default an accelerator, if there is one.
            allow_user_classes: Import the detector and encoder classes from outside this package that the guard names.
            revision: The branch, tag or commit on the Hub.
        """
        place = find_device(device)
        state = storage.read(saved.find(hub.location(path, revision), storage.KIND), allow_user_classes)
        state.scorer.serve_on(place)
        return cls(state, device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained folder. A guard that is there already is replaced, or stays whole if this fails."""
        storage.save(self._state, Path(path).expanduser())

    def push_to_hub(
        self,
        name: str,
        *,
        private: bool = True,
        assessment: Assessment | None = None,
        branch: str | None = None,
        token: str | None = None,
        with_texts: bool = False,
    ) -> str:
        """Upload the guard and a model card to the Hugging Face Hub. Return `hf://ORG/NAME@COMMIT`, for `load`.

        Args:
            name: `ORG/NAME`. The repository is made if need be. An earlier guard and card stay in its history.
            private: A guard holds its training texts' features, so a public repository is refused unless this is False.
            assessment: What `assess` returned. Its figures go on the card, and none of its texts.
            branch: By default `main`.
            token: By default that of `hf auth login` or `HF_TOKEN`.
            with_texts: Also upload the training texts of a guard that stores them, so that it can show `neighbours`.
        """
        name = name.removeprefix(hub.PREFIX)
        if not hub.REPOSITORY.fullmatch(name):
            raise UserError(f"name is {name!r}. Write ORG/NAME, with your user or organisation on the Hub as ORG.")
        state = self._state if with_texts else self._state.without_texts()
        with TemporaryDirectory() as folder:
            storage.save(state, Path(folder))
            Path(folder, "README.md").write_text(model_card(state, name, assessment), encoding="utf-8")
            return hub.upload(Path(folder), name, private, branch, token)

    def predict(
        self, texts: Iterable[str | None], alpha: float | None = None, *, neighbours: int = 0, top_k: int = 0
    ) -> list[Verdict]:
        """Return a verdict for each text, in order. One that cannot be scored is rejected, and stops no other.

        Args:
            alpha: The share of familiar texts that may be rejected. A larger one catches more unfamiliar texts. By
                default it is the guard's own `alpha`.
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

    def embed(self, texts: Iterable[str]) -> NDArray[np.float32]:
        """Return the encoder's features as a row of length one for each text, read as `predict` reads it."""
        return embed(self._scorer, as_column(texts, "texts"))

    def assess(
        self,
        texts: Iterable[str],
        labels: Iterable[Label],
        alpha: float | None = None,
        *,
        out_of_scope_label: Label | Iterable[Label] | None = None,
    ) -> Assessment:
        """Measure the guard on labelled texts. Those that it was trained on are counted apart, and checked for faults.

        Args:
            labels: One that is no class of the guard counts as out of scope, with a warning unless it is named.
            out_of_scope_label: A label, or several, beside those that the guard was fitted with.
        """
        alpha, rows = self._calibration.checked(alpha), _labelled(texts, labels)
        return assessment_of(self._state, rows, outcomes_of(self._state, rows, label_names(out_of_scope_label)), alpha)

    def tune(
        self,
        texts: Iterable[str],
        labels: Iterable[Label],
        precision: float = 0.95,
        *,
        confidence: float | None = DEFAULT_CONFIDENCE,
        out_of_scope_label: Label | Iterable[Label] | None = None,
    ) -> "Guard":
        """A new guard whose own `alpha` accepts as many texts as it can while its answers reach `precision`.

        Args:
            texts: A random sample of the traffic, with its out-of-scope texts. Training texts are left out.
            precision: The share of accepted texts that must get the right label.
            confidence: The chance that the new guard reaches it on further traffic. If the sample is too small for
                that, the error says how many texts are needed. None takes the plain estimate, which promises nothing.
        """
        check_goal(precision, confidence)
        outcomes = outcomes_of(self._state, _labelled(texts, labels), label_names(out_of_scope_label))
        threshold = choose_threshold(outcomes, self._calibration, precision, confidence)
        log.info("%s", threshold)
        return type(self)(with_threshold(self._state, threshold), self._device)

    def update(
        self,
        texts: Iterable[str] | None = None,
        labels: Iterable[Label] | None = None,
        *,
        remove_classes: Label | Iterable[Label] | None = None,
        out_of_scope_label: Label | Iterable[Label] | None = None,
    ) -> "Guard":
        """A new guard that has also learnt these rows. Only they are encoded, and nothing is fine-tuned.

        Args:
            labels: One that the guard does not know starts a new class. A text that it was trained on loses its
                earlier label.
            remove_classes: Classes to forget, with all their rows.
            out_of_scope_label: A label, or several, beside those that the guard was fitted with. If it is a class so
                far, that class's rows become out-of-scope examples. An empty list makes every new label a class.
        """
        given = [
            list(as_column([] if each is None else each, name)) for name, each in [("texts", texts), ("labels", labels)]
        ]
        rows, remove = _labelled(*given) if any(given) else [], label_names(remove_classes, "remove_classes")
        state, changes = update(self._state, rows, remove, named_labels(out_of_scope_label))
        log.info("%s", " ".join(changes.lines()))
        return type(self)(state, self._device)

    def discover(self, texts: Iterable[str | None], alpha: float | None = None) -> list[Group]:
        """Group those texts of a log that the guard rejects or doubts, and return the groups, largest first.

        A text that is like no other is in no group. Nor is an empty one, or one that the guard was trained on.
        """
        return discover(self._state, as_column(texts, "texts"), self._calibration.checked(alpha)).groups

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

    def recalibrate(
        self, texts: Iterable[str | None], labels: Iterable[Label | None] | None = None, *, all_in_scope: bool = False
    ) -> "Guard":
        """A new guard with the same models, calibrated on fresh familiar `texts` alone. Nothing is trained.

        Copies count once. Empty texts are left out, and so are those that this guard was trained or validated on.
        If the guarantee is not `exact`, the earlier calibration and test texts are left out too.

        Args:
            labels: A label or None for each text. A text whose label is no class of the guard is left out.
            all_in_scope: Says that you have checked the unlabelled texts. Otherwise they are refused if the guard
                rejects far more of them than of familiar texts, since some may then be out of scope.
        """
        state, _ = recalibrate(self._state, partly_labelled(texts, labels), all_in_scope=all_in_scope)
        guard = type(self)(state, self._device)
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
    def detector(self) -> str:
        """The name of its detector: `kernel` in the default guard, and otherwise one such as `compass` or `gnome`."""
        return self._scorer.plan.title

    @property
    def alpha(self) -> float:
        """The default of `predict`: what `tune` chose, or else 0.05. With under 19 calibration texts it is higher."""
        return self._calibration.checked(None)

    @property
    def fingerprint(self) -> str:
        """Tells this guard from others. Saving and loading keep it."""
        return self._state.fingerprint

    @property
    def parent(self) -> str | None:
        """The fingerprint of the guard that `update`, `tune` or `recalibrate` made this one from."""
        return self._state.data.parent

    @property
    def calibration_size(self) -> int:
        return len(self._calibration)

    @property
    def guarantee(self) -> Guarantee:
        """`exact`, or `approximate` or `unverified` where the calibration texts were not wholly set apart."""
        return self._calibration.guarantee

    def __repr__(self) -> str:
        return (
            f"<Guard: {len(self.classes or [])} classes, detector {self.detector}, "
            f"{self.calibration_size} calibration texts, guarantee {self.guarantee}>"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Guard":
        return self  # It never changes.

    def __copy__(self) -> "Guard":
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the files of a saved guard, so a later release can read it too."""
        return {"files": storage.packed(self._state), "device": self._device}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        state = storage.unpacked(pickled["files"])
        state.scorer.serve_on(find_device(pickled["device"]))
        Guard.__init__(self, state, pickled["device"])

    def _decide(self, verdict: Verdict, alpha: float) -> Verdict:
        if verdict.ood_score is None:
            return verdict
        p_value = float(self._calibration.p_values(verdict.ood_score))
        accepted = bool(p_value > alpha)
        return replace(verdict, p_value=p_value, accepted=accepted, reason=None if accepted else verdict.reason)


Guard.__module__ = "lightning_ood.guard"  # Pickles name the class by it, so it must be a public path.


def _detector_entry(detector: Any) -> str | dict[str, Any]:
    if isinstance(detector, Detector):
        raise UserError(
            "A guard stores its detector's settings, so it takes no instance. Give a name, or settings such as "
            '{"class_path": "KNN", "init_args": {"k": 3}, "view": "ft.last_cls"}.'
        )
    return dict(detector) if isinstance(detector, Mapping) else str(detector)


def _labelled(texts: Iterable[str], labels: Iterable[Label]) -> list[Example]:
    return examples_of(texts, as_column(labels, "labels"), None, None)["train"]
