"""A report's tables as Markdown, CSV and LaTeX, and its pictures as PDF and PNG."""

import csv
import io
import re
from unicodedata import normalize

from lightning_ood.report.document import Cell, Picture, Report, Share, Table, cell_text
from lightning_ood.report.drawing import rendered
from lightning_ood.report.text import shown
from lightning_ood.tables.apostrophes import inert

_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {sign: f"{{{sign}}}" for sign in "[]*-"}  # They would join a line break before them, or each other.
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
        "±": r"$\pm$",
        "α": r"$\alpha$",
        "λ": r"$\lambda$",
        "≥": r"$\geq$",
    }
)
_GLYPHS = "ÀÁÂÃÄÅÆÇÈÉÊËÌÍÎÏÑÒÓÔÕÖØÙÚÛÜÝßàáâãäåæçèéêëìíîïñòóôõöøùúûüýÿĆćČčĞğİıŁłŃńŒœŘřŚśŞşŠšŹźŻżŽž¡¿£€§°×–—‘’“”…"


def exported_files(report: Report) -> list[tuple[str, Table | Picture, str]]:
    """Return each file's name, with the part and the form that `content_of` takes."""
    return [
        (f"{part.name}.{form}", part, form)
        for part in report.parts
        for form in (("pdf", "png") if isinstance(part, Picture) else ("md", "tex", "csv"))
    ]


def content_of(part: Table | Picture, form: str) -> bytes:
    if isinstance(part, Picture):
        return rendered(part.figure, form)
    if form == "csv":
        return comma_separated(part).encode("utf-8-sig")  # Excel needs the mark.
    return (markdown(part) if form == "md" else latex(part)).encode()


def markdown(table: Table) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|$&~#]", r"\\\g<0>", text)

    columns = table.columns
    rows = [list(map(escaped, columns)), ["--:" if key in table.numeric else "---" for key in columns]]
    rows += [[escaped(cell_text(row.get(key))) for key in columns] for row in table.rows]
    lines = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return "\n\n".join([lines, *(escaped(shown(note, len(note))) for note in table.all_notes)]) + "\n"


def latex(table: Table) -> str:
    """Return a `tabular` that needs no package, with the notes as paragraphs below it.

    To fit a page, a column of names that is the same in every row becomes a note.
    """
    first, *others = table.rows
    same = [key for key in table.columns if others and not isinstance(first.get(key), Share)]
    same = [key for key in same if all(row.get(key) == first.get(key) for row in others)]
    columns = [key for key in table.columns if key not in same] or table.columns
    notes = table.all_notes
    if same:
        notes = ["; ".join(f"{key}: {cell_text(first[key])}" for key in same) + ".", *notes]

    def kind(key: str) -> str:
        wide = any(len(cell_text(row.get(key))) > 40 for row in table.rows)
        return "r" if key in table.numeric else r"p{0.3\linewidth}" if wide else "l"

    def line(cells: list[str]) -> str:
        return " & ".join(_typeset(shown(cell, 120)) for cell in cells) + r" \\"

    lines = [rf"\begin{{tabular}}{{{''.join(map(kind, columns))}}}", r"\hline", line(columns), r"\hline"]
    lines += [line([cell_text(row.get(key)) for key in columns]) for row in table.rows]
    lines += [r"\hline", r"\end{tabular}"]
    lines += [rf"\par{{\footnotesize {_typeset(shown(note, len(note)))}\par}}" for note in notes]
    return "\n".join(lines) + "\n"


def _typeset(text: str) -> str:
    r"""Escape text for LaTeX. A character that plain pdfLaTeX has no glyph for becomes its code point.

    >>> print(_typeset("café_1 😀"))
    café\_1 (U+1F600)
    """
    return "".join(
        sign.translate(_LATEX) if sign.isascii() or ord(sign) in _LATEX or sign in _GLYPHS else f"(U+{ord(sign):04X})"
        for sign in normalize("NFC", text)
    )


def fields(table: Table) -> tuple[list[str], list[list[str | float | None]]]:
    """Return a header and rows for programs to read: fractions, with intervals, deviations and departures."""

    def parts(key: str, cell: Cell) -> dict[str, str | float | None]:
        if not isinstance(cell, Share):
            return {key: cell}
        bounds = {f"{key} low": cell.interval[0], f"{key} high": cell.interval[1]} if cell.interval else {}
        return {key: cell.value, **bounds, **({} if cell.deviation is None else {f"{key} deviation": cell.deviation})}

    columns = table.columns
    header = list(dict.fromkeys(name for key in columns for row in table.rows for name in parts(key, row.get(key))))
    rows = [{name: value for key in columns for name, value in parts(key, row.get(key)).items()} for row in table.rows]
    for row, original in zip(rows, table.rows, strict=True):
        row["Departures"] = table.departures_of(original)
    if any(row["Departures"] for row in rows):
        header.append("Departures")
    return header, [[row.get(name) for name in header] for row in rows]


def comma_separated(table: Table) -> str:
    header, rows = fields(table)
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(header)
    writer.writerows([inert(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return text.getvalue()
