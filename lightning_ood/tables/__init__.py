"""The one place that reads users' own files of texts. `docs/files.md` says what it accepts."""

from lightning_ood.tables.reading import open_table, read_texts
from lightning_ood.tables.table import ReadOptions, Row, Table

__all__ = ["ReadOptions", "Row", "Table", "open_table", "read_texts"]
