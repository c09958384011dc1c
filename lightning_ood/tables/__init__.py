"""Reads a user's files of texts, and writes their rows back with added fields. See `docs/files.md`.

To add a format, start at `FORMATS` in `formats.py`.
"""

from lightning_ood.tables.formats import FORMATS, open_table, read_texts
from lightning_ood.tables.output import annotating
from lightning_ood.tables.table import ReadOptions, Row, Table

__all__ = ["FORMATS", "ReadOptions", "Row", "Table", "annotating", "open_table", "read_texts"]
