"""The open-set tasks: small training files, with test texts of the known classes and of others.

Classes and rows are chosen by a hash of their text, so a task is the same everywhere and depends on no seed.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from lightning_ood.catalogue.dataset import DataSet
from lightning_ood.catalogue.entries import open_set as sets
from lightning_ood.catalogue.entries.intents import CLINC
from lightning_ood.catalogue.loading import Need, read_all
from lightning_ood.corpus.examples import Example
from lightning_ood.texts import copy_key

_OUT_OF_SCOPE = ("NO_NODES_DETECTED", "oos")
_MOST_TRAIN, _MOST_TEST, _MOST_OUT_OF_SCOPE = 2000, 1000, 500
# Two of CLINC's ten domains, as its domains.json lists them.
BANKING = (
    "account_blocked balance bill_balance bill_due freeze_account interest_rate min_payment order_checks pay_bill "
    "pin_change report_fraud routing spending_history transactions transfer"
)
_TRAVEL = (
    "book_flight book_hotel car_rental carry_on exchange_rate flight_status international_visa lost_luggage plug_type "
    "timezone translate travel_alert travel_notification travel_suggestion vaccines"
)


class OpenSetRows(NamedTuple):
    train: list[Example]
    test: list[Example]
    out_of_scope: list[Example]


@dataclass(frozen=True)
class OpenSetTask:
    """One task.

    Attributes:
        known: How many classes are known. The others' test texts are out of scope. With None the data set is used
            whole, and has out-of-scope rows of its own.
        shots: The most training rows of one class.
        domain: The only classes that take part, if not all do.
        held_out: Whether the task took no part in designing the default guard.
    """

    name: str
    data_set: DataSet
    known: int | None = None
    shots: int | None = None
    domain: Collection[str] = ()
    held_out: bool = False
    english: bool = True

    @property
    def needs(self) -> list[Need]:
        return [Need(self.data_set, ["train", "test"])]

    def load(self) -> OpenSetRows:
        found = read_all(self.needs, f"The task {self.name!r}")[0][self.data_set.name]
        train, test = ([row for row in own if not self.domain or row.label in self.domain] for own in found.values())
        train = [row for row in train if row.label not in _OUT_OF_SCOPE]
        if self.known:
            train = self._sample(train)
            trained = {row.key for row in train}
            test = sorted((row for row in test if row.key not in trained), key=lambda row: copy_key(row.text))
        classes = {row.label for row in train}
        inside, outside = ([row for row in test if (row.label in classes) == known] for known in (True, False))
        if self.known:
            inside, outside = inside[:_MOST_TEST], outside[:_MOST_OUT_OF_SCOPE]
        return OpenSetRows(train, inside, outside)

    def _sample(self, rows: list[Example]) -> list[Example]:
        classes = sorted({str(row.label) for row in rows}, key=copy_key)[: self.known]
        taken, kept = Counter[object](), []
        for row in sorted(rows, key=lambda row: copy_key(row.text)):
            if row.label in classes and taken[row.label] != self.shots:
                taken[row.label] += 1
                kept.append(row)
        return kept[:_MOST_TRAIN]


OPEN_SET = {
    task.name: task
    for task in (
        OpenSetTask("sofmattress", sets.SOFMATTRESS),
        OpenSetTask("banking77", sets.BANKING77, known=50, shots=30),
        OpenSetTask("banking77_5shot", sets.BANKING77, known=50, shots=5),
        OpenSetTask("trec_fine", sets.TREC_FINE, known=35),
        OpenSetTask("clinc_banking", CLINC, known=10, shots=40, domain=BANKING.split()),
        OpenSetTask("curekart", sets.CUREKART, held_out=True),
        OpenSetTask("askubuntu", sets.ASKUBUNTU, held_out=True),
        OpenSetTask("hwu64", sets.HWU64, known=48, shots=40, held_out=True),
        OpenSetTask("hwu64_10shot", sets.HWU64, known=48, shots=10, held_out=True),
        OpenSetTask("hwu64_3shot", sets.HWU64, known=48, shots=3, held_out=True),
        OpenSetTask("clinc_travel", CLINC, known=10, shots=40, domain=_TRAVEL.split(), held_out=True),
        OpenSetTask("massive_de", sets.MASSIVE_DE, known=40, shots=15, held_out=True, english=False),
        OpenSetTask("massive_zh", sets.MASSIVE_ZH, known=40, shots=15, held_out=True, english=False),
    )
}
