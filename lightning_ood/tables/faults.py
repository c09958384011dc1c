"""Collects the rows that cannot be used, so that one message reports them all."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from lightning_ood.errors import UserError

_SHOWN = 5  # Causes in a message, and places for each cause.

T = TypeVar("T")


class RowError(UserError):
    """A fault in the row at `where`. Its `cause` ends with the remedy."""

    def __init__(self, where: str, cause: str) -> None:
        super().__init__(where, cause)
        self.where, self.cause = where, cause

    def __str__(self) -> str:
        return f"{self.where}: {self.cause}"


class RowFaults:
    """The places of faulty rows, by cause."""

    def __init__(self) -> None:
        self._places: dict[str, list[str]] = defaultdict(list)

    def check(self, checker: Callable[[Any, str], T], value: Any, where: str) -> T:
        """Return `checker(value, where)`. After a `RowError`, the unchecked value stands in until `report` raises."""
        try:
            return checker(value, where)
        except RowError as error:
            self.add(error.where, error.cause)
            return cast(T, value)

    def add(self, where: str, cause: str) -> None:
        self._places[cause].append(where)

    def report(self) -> None:
        """Raise one error for all the faults, if there are any."""
        causes = sorted(self._places.items(), key=lambda item: -len(item[1]))
        count = sum(len(places) for _, places in causes)
        if count == 1:
            [(cause, [where])] = causes
            raise RowError(where, cause)
        if count:
            lines = [f"{len(places):,} row(s): {cause}\n    {first_few(places)}" for cause, places in causes[:_SHOWN]]
            if others := sum(len(places) for _, places in causes[_SHOWN:]):
                lines.append(f"{others:,} more, with other causes.")
            raise UserError("\n  ".join([f"The data has {count:,} faults.", *lines]))


def first_few(places: Sequence[str]) -> str:
    return "; ".join(places[:_SHOWN]) + ("; ..." if places[_SHOWN:] else "")
