"""The guard that `lightning fit` builds at the end of a classifier's run."""

from dataclasses import dataclass, replace

from lightning_ood.corpus.examples import Example
from lightning_ood.corpus.splits import Corpus
from lightning_ood.encoders.huggingface import HuggingFaceEncoder
from lightning_ood.encoders.placement import Placement
from lightning_ood.encoders.sentence import SentenceEncoder
from lightning_ood.guard.building import GuardState
from lightning_ood.guard.choosing import better_guard
from lightning_ood.guard.kernel_guard import fit_kernel_guard, tuning_of
from lightning_ood.guard.settings import GuardSettings
from lightning_ood.texts import copy_key


def rows_of(corpus: Corpus, with_test: bool) -> list[Example]:
    """Return the user's rows that the default guard learns from.

    Those are the rows of the training and validation files, less any that a cap left out. Without `with_test`, the rows
    that were cut for the test split are left out too. The user's own test file is never among them.
    """
    given = corpus.origin.given_rows
    names = ["train", "validation", *(name for name in ("calibration", "test") if name not in given)]
    keys = {copy_key(text) for name in names if with_test or name != "test" for text in corpus.splits[name].texts}
    return [row for name in ("train", "validation") for row in given.get(name, []) if row.key in keys]


@dataclass(frozen=True)
class DefaultGuard:
    """Builds the guard with a kernel head.

    Attributes:
        encoder: The pre-trained encoder.
        may_undo_tuning: Whether fine-tuning was our choice and not the user's, so that it is dropped if it did harm.
    """

    settings: GuardSettings
    encoder: SentenceEncoder
    seed: int
    may_undo_tuning: bool

    def build(
        self, corpus: Corpus, tuned: HuggingFaceEncoder | None, placement: Placement
    ) -> tuple[GuardState, GuardState]:
        """Return the guard to report on, which has not seen the test split, and the guard to save."""
        placement = replace(placement, rank=0, world_size=1)  # Only rank 0 comes here.
        given, calibration = corpus.origin.given_rows, None
        if corpus.calibration and "calibration" in given:
            kept = set(corpus.calibration.texts)
            calibration = [row for row in given["calibration"] if row.text in kept]
        encoder = self.encoder.with_weights_of(tuned) if tuned else self.encoder

        def fit(encoder: SentenceEncoder, with_test: bool) -> GuardState:
            tuning = tuning_of(corpus) if tuned else None  # The same for both encoders, so that they can be compared.
            rows = rows_of(corpus, with_test)
            state = fit_kernel_guard(rows, calibration, encoder, self.settings, placement, self.seed, tuning)
            state.scorer.serve_on(placement.device)
            return state

        tested = fit(encoder, with_test=False)
        if tuned and self.may_undo_tuning and (better := better_guard(fit(self.encoder, False), tested)) is not tested:
            tested, encoder = better, self.encoder
        return tested, tested if "test" in given else fit(encoder, with_test=True)
