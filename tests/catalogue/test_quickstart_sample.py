"""The quickstart sample has the documented sizes and labels, and no near-copies across its files."""

import csv
import re
from collections import Counter
from itertools import combinations, product
from pathlib import Path

import pytest

SAMPLE = Path(__file__).resolve().parents[2] / "lightning_ood" / "catalogue" / "quickstart"
KNOWN_INTENTS = {
    "account_access",
    "cancel_order",
    "change_address",
    "damaged_item",
    "discount_code",
    "payment_failed",
    "product_stock",
    "refund_status",
    "return_item",
    "track_order",
}
ROWS_PER_KNOWN_INTENT = {"train": 60, "validation": 10, "calibration": 10, "test": 20, "other_style": 10}
FILES = [*ROWS_PER_KNOWN_INTENT, "new_intents"]
JACCARD_LIMIT = 0.6


def read_rows(name: str) -> list[dict[str, str]]:
    with (SAMPLE / f"{name}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def word_sets(name: str) -> list[tuple[str, set[str]]]:
    return [(row["text"], set(re.findall(r"\w+", row["text"].lower()))) for row in read_rows(name)]


@pytest.mark.parametrize("name", FILES)
def test_file_is_plain_two_column_csv(name: str) -> None:
    assert b"\r" not in (SAMPLE / f"{name}.csv").read_bytes()
    for row in read_rows(name):
        assert list(row) == ["text", "label"]
        assert row["text"].strip()
        # A spreadsheet would read these as the start of a formula.
        assert not row["text"].startswith(("=", "+", "-", "@"))


@pytest.mark.parametrize(("name", "rows_per_intent"), ROWS_PER_KNOWN_INTENT.items())
def test_known_intents_are_balanced(name: str, rows_per_intent: int) -> None:
    assert Counter(row["label"] for row in read_rows(name)) == dict.fromkeys(KNOWN_INTENTS, rows_per_intent)


def test_new_intents_are_balanced_and_disjoint_from_the_known_ones() -> None:
    counts = Counter(row["label"] for row in read_rows("new_intents"))
    assert list(counts.values()) == [15] * 10
    assert KNOWN_INTENTS.isdisjoint(counts)


def test_no_text_repeats() -> None:
    counts = Counter(row["text"].lower() for name in FILES for row in read_rows(name))
    assert [text for text, count in counts.items() if count > 1] == []


@pytest.mark.parametrize(("first", "second"), list(combinations(FILES, 2)))
def test_no_near_copies_across_files(first: str, second: str) -> None:
    near_copies = [
        (text, other_text)
        for (text, words), (other_text, other_words) in product(word_sets(first), word_sets(second))
        if len(words & other_words) / len(words | other_words) >= JACCARD_LIMIT
    ]
    assert near_copies == []
