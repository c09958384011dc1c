"""The one exception for mistakes that a user can put right."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """A mistake in input or settings. The message names the cause and the remedy; commands exit with code 2."""


def unknown(kind: str, name: object, known: Iterable[str]) -> UserError:
    """The error for a name that is not among `known`, with the nearest one as a suggestion.

    >>> print(unknown("pooling", "last_cl", ["last_cls", "avg_avg"]))
    Unknown pooling 'last_cl'. Did you mean 'last_cls'? Choose from: last_cls, avg_avg.
    """
    choices = list(known)
    nearest = get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UserError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")
