"""The `report` section of a config."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReportSettings:
    """What a run shows of its results.

    Args:
        enabled: Write `report.html`, and send its tables and pictures to wandb.
        upload_texts: Let wandb's tables of mistakes hold the texts themselves.
    """

    enabled: bool = True
    upload_texts: bool = False
