"""The one place that reads users' own files of texts, and writes their rows back. See `docs/files.md`."""

from lightning_ood.tables.annotation import annotating
from lightning_ood.tables.reading import FORMATS, open_table, read_texts
from lightning_ood.tables.table import ReadOptions, Row, Table

__all__ = ["FORMATS", "ReadOptions", "Row", "Table", "annotating", "open_table", "read_texts"]
