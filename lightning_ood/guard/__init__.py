"""Building, storing and using a guard. `guard.py` has the public class, and `building.py` the central function."""

from lightning_ood.guard.guard import Guard
from lightning_ood.guard.verdicts import Candidate, Drift, Neighbour, Verdict

__all__ = ["Candidate", "Drift", "Guard", "Neighbour", "Verdict"]
