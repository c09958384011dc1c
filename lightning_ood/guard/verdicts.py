"""What a guard answers. Every value is plain, so `dataclasses.asdict` gives what JSON can hold."""

from dataclasses import dataclass

from lightning_ood.corpus.splits import Label


@dataclass(frozen=True)
class Neighbour:
    """A training text, with the cosine similarity of its features to those of the scored text."""

    text: str
    label: Label | None
    similarity: float


@dataclass(frozen=True)
class Candidate:
    """A label that a text may have, with its probability."""

    label: Label
    probability: float


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """A guard's answer for one text. A value that does not exist is None.

    Attributes:
        prediction: The predicted label, given even if the text is rejected.
        confidence: The classifier's probability of that label. It says little about unfamiliar text.
        ood_score: Higher for more unfamiliar text, on a scale of this guard's own.
        p_value: About the share of familiar texts that score at least as high.
        accepted: Whether `p_value` is above alpha. False for a text that cannot be scored.
        reason: For a rejection, `unfamiliar:` and the part of the detector that added the most; or why the text
            could not be scored: `empty`, `not_text`, `too_long`, `model_failure`, and in a file `unreadable`.
        truncated: Whether only a part of the text was read.
        neighbours: The most similar training texts, if they were asked for.
        candidates: The likeliest labels, best first, if they were asked for with `top_k`.
    """

    prediction: Label | None = None
    confidence: float | None = None
    ood_score: float | None = None
    p_value: float | None = None
    accepted: bool = False
    reason: str | None = None
    truncated: bool = False
    neighbours: list[Neighbour] | None = None
    candidates: list[Candidate] | None = None


@dataclass(frozen=True, kw_only=True)
class Drift:
    """Whether a batch is less familiar than the calibration texts.

    Attributes:
        alarm: Whether `p_value` is at most `alpha` and `effect_size` at least `min_effect`.
        effect_size: At each threshold, take the share of the batch above it, minus that of the calibration texts. This
            is the largest difference. It estimates a lower bound for the share of the batch that has moved.
        p_value: The chance of so large an effect if the batch and the calibration texts come from one source.
        scored: The number of texts in the test.
        unscored: The number of texts left out because they could not be scored.
        copies: The number left out because they repeat another.
    """

    alarm: bool
    effect_size: float
    p_value: float
    alpha: float
    min_effect: float
    scored: int
    unscored: int
    calibration_size: int
    copies: int = 0
