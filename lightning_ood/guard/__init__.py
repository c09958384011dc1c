"""Building, storing and using a guard. `guard.py` has the public class, and `building.py` the central function."""

from lightning_ood.guard.assessment import Assessment
from lightning_ood.guard.checks import Finding
from lightning_ood.guard.discovery import Group
from lightning_ood.guard.guard import Guard
from lightning_ood.guard.verdicts import Candidate, Drift, Neighbour, Verdict

__all__ = ["Assessment", "Candidate", "Drift", "Finding", "Group", "Guard", "Neighbour", "Verdict"]
