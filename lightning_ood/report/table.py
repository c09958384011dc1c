"""A run's results as plain text."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from lightning_ood.report.guard_table import guard_lines
from lightning_ood.report.words import LEGEND, METRICS, NO_OOD, model_of

_TEST = {"accuracy": "accuracy {:.2%}", "macro_f1": "macro F1 {:.2%}", "loss": "loss {:.3f}"}


def results_table(results: Mapping[str, Any]) -> str:
    seed = "" if results["seed"] is None else f", seed {results['seed']}"
    epoch = f", epoch {results['epoch']}" if results.get("epoch") else ""
    test = [form.format(value) for name, form in _TEST.items() if (value := results["test"].get(name)) is not None]
    lines = [
        f"{results['benchmark']}: {model_of(results)}, {results['variant']}{seed}{epoch}",
        f"Test ({results['sizes']['test']} texts): {', '.join(test) or 'no classifier or no labels, so no accuracy'}",
    ]
    tables = {f"{name} ({results['sizes'][name]} texts)": rows for name, rows in results["ood"].items() if rows}
    if len(tables) > 2:
        sets = list(tables.values())
        tables[f"mean of the {len(sets)} sets"] = {
            name: {key: fmean(rows[name][key] for rows in sets) for key in METRICS} for name in sets[0]
        }
    for title, rows in tables.items():
        width = max(len(name) for name in [*tables, *rows])
        lines += ["", title.ljust(width) + "".join(heading.rjust(10) for heading in METRICS.values())]
        lines += [
            name.ljust(width) + "".join(f"{100 * row[key]:10.2f}" for key in METRICS) for name, row in rows.items()
        ]
    lines += ["", *(LEGEND if tables else [NO_OOD])]
    if results.get("guard"):
        lines += ["", *guard_lines(results["guard"]), ""]
    if results["departures"]:
        lines += ["Departures:", *(f"- {departure}" for departure in results["departures"])]
    return "\n".join(lines)
