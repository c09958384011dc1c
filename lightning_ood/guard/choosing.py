"""The choices that the default guard makes from the data: which encoder, and whether to fine-tune it."""

import logging
import math
from collections.abc import Sequence

from lightning_ood.corpus.examples import Example
from lightning_ood.encoders.sentence import SentenceEncoder
from lightning_ood.errors import UserError
from lightning_ood.guard.building import GuardState

# The share of the training text that a tokenizer may fail to read: that of the user's encoder, and of our default.
_MOST_UNKNOWN, _MOST_UNKNOWN_BY_DEFAULT = 0.5, 0.25
# With fewer rows than these, in all and on average for a class, fine-tuning gained nothing on the development tasks.
_FEWEST_ROWS, _FEWEST_A_CLASS = 300, 35
_FEWEST_GROUPS = 20

log = logging.getLogger(__name__)


def readable_encoder(backbone: str, max_length: int, rows: Sequence[Example], may_switch: bool) -> SentenceEncoder:
    """Load `backbone`. If it cannot read the texts, take the multilingual encoder if `may_switch`, or else refuse."""
    encoder = SentenceEncoder(backbone, max_length)
    unknown = encoder.unknown_share(sorted(row.text for row in rows))
    if unknown <= (_MOST_UNKNOWN_BY_DEFAULT if may_switch else _MOST_UNKNOWN):
        return encoder
    if not may_switch:
        raise UserError(
            f"The tokenizer of {backbone} cannot read {unknown:.0%} of the training text, so the guard would guess. "
            'Choose an encoder that knows its script, such as backbone="multilingual" or --model.backbone multilingual.'
        )
    log.warning("The default encoder cannot read %.0f%% of the training text. Using `multilingual`.", 100 * unknown)
    return readable_encoder("multilingual", max_length, rows, may_switch=False)


def fine_tuning_may_pay(rows: Sequence[Example]) -> bool:
    """Return whether there are enough different texts to fine-tune on, and say so."""
    texts, classes = len({row.key for row in rows}), len({row.class_name for row in rows})
    if texts >= _FEWEST_ROWS and len({row.group or row.key for row in rows}) < _FEWEST_GROUPS:
        log.info("There are too few groups to hold some out from fine-tuning, so the encoder stays as it is.")
        return False
    needed = max(_FEWEST_ROWS, _FEWEST_A_CLASS * classes)
    outcome = "so it is tried" if texts >= needed else "so the encoder stays as it is"
    log.info(
        "Fine-tuning pays from about %d texts for %d classes. There are %d texts, %s.", needed, classes, texts, outcome
    )
    return texts >= needed


def better_guard(frozen: GuardState, tuned: GuardState) -> GuardState:
    """Return `tuned`, unless it labels clearly fewer of the texts rightly that neither guard has seen.

    Fine-tuning mostly helps to reject texts, which cannot be measured without out-of-scope ones. So it has only to do
    no harm: it may break more texts than it mends, but not by more than chance explains (one standard deviation).
    """
    assert frozen.data.left_out and tuned.data.left_out
    shared, mended, broken = tuned.data.left_out.changes_since(frozen.data.left_out)
    harmed = broken - mended > math.sqrt(broken + mended)
    outcome = "keeps the encoder as it was" if harmed else "uses the fine-tuned encoder"
    log.info("Of %d held-out texts, fine-tuning mended %d and broke %d. The guard %s.", shared, mended, broken, outcome)
    return frozen if harmed else tuned
