"""The guard that `lightning fit` builds at the end of a classifier's run."""

import logging
from dataclasses import dataclass, replace

from lightning_ood.corpus.examples import Example
from lightning_ood.corpus.out_of_scope import OutOfScope
from lightning_ood.corpus.own import warn_of_small_classes
from lightning_ood.corpus.splits import Corpus
from lightning_ood.encoders.huggingface import HuggingFaceEncoder
from lightning_ood.encoders.placement import Placement
from lightning_ood.encoders.sentence import SentenceEncoder
from lightning_ood.guard.building import GuardState
from lightning_ood.guard.choosing import better_guard
from lightning_ood.guard.kernel_guard import fit_kernel_guard, tuning_of
from lightning_ood.guard.settings import GuardSettings
from lightning_ood.texts import copy_key

log = logging.getLogger(__name__)


def rows_of(corpus: Corpus, with_test: bool) -> list[Example]:
    """Return the user's rows that the default guard learns from.

    Those are the rows of the training and validation files, less any that a cap left out. Without `with_test`, the rows
    that were cut for the test split are left out too. The user's own test file is never among them.
    """
    given = corpus.origin.given_rows
    cut = [name for name in ("calibration", "test") if name not in given and name in corpus.splits]
    names = ["train", "validation", *(name for name in cut if with_test or name != "test")]
    keys = {copy_key(text) for name in names if not corpus.origin.stands_in(name) for text in corpus.splits[name].texts}
    return [row for name in ("train", "validation") for row in given.get(name, []) if row.key in keys]


def out_of_scope_of(corpus: Corpus, with_test: bool) -> OutOfScope:
    """Return the rows that teach the guard what to reject. Without `with_test`, those that test it are left out."""
    origin = corpus.origin
    held = set() if with_test else {row.key for row in origin.out_of_scope_held}
    return OutOfScope(origin.out_of_scope_labels, [row for row in origin.out_of_scope_rows if row.key not in held])


def all_rows(corpus: Corpus) -> list[Example]:
    """Return all that the saved default guard is fitted on."""
    return [*rows_of(corpus, with_test=True), *corpus.origin.out_of_scope_rows]


def has_cut_test(corpus: Corpus) -> bool:
    """Return whether the test split was cut from the user's training rows, so that the saved guard can learn it."""
    return "test" not in corpus.origin.given_rows and not corpus.origin.too_few


def describe_rows(corpus: Corpus, fine_tunes: bool) -> None:
    """Say what the default guard will do with the user's rows, and warn of classes that have too few."""
    origin = corpus.origin
    if has_cut_test(corpus):
        held = len(corpus.test) + len({row.key for row in origin.out_of_scope_held})
        tested = f"A first guard, fitted without {held:,} of the texts, is tested on those"
    elif origin.stands_in("test"):
        tested = "They are too few to set test texts apart"
    else:
        tested = f"It is tested on your {len(corpus.test):,} test texts"
    log.info("The guard is fitted on all %s rows. %s.", f"{len(all_rows(corpus)):,}", tested)
    named = " or ".join(map(repr, origin.out_of_scope_labels))
    if origin.out_of_scope_rows:
        log.info("%d of the rows have the label %s, and teach it what to reject.", len(origin.out_of_scope_rows), named)
    elif named:
        log.info("None of the rows has the out-of-scope label %s.", named)
    if fine_tunes:
        log.info("Fine-tuning trains on %d rows, and %d choose its epoch.", len(corpus.train), len(corpus.validation))
    warn_of_small_classes(rows_of(corpus, with_test=True), fewest=3)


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
            rows, outside = rows_of(corpus, with_test), out_of_scope_of(corpus, with_test)
            state = fit_kernel_guard(rows, calibration, encoder, self.settings, placement, self.seed, tuning, outside)
            state.scorer.serve_on(placement.device)
            return state

        tested = fit(encoder, with_test=False)
        if tuned and self.may_undo_tuning and (better := better_guard(fit(self.encoder, False), tested)) is not tested:
            tested, encoder = better, self.encoder
        return tested, fit(encoder, with_test=True) if has_cut_test(corpus) else tested
