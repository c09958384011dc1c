"""The commands by which a guard learns from its traffic: `assess`, `discover` and `update`."""

import json
import os
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_ood.cli.guards import (
    add_label_options,
    add_new_guard_options,
    crash_is_no_alarm,
    guard_parser,
    load_guard,
    load_parent,
)
from lightning_ood.cli.options import Once, add_overwrite_option, exiting_on_sigterm, read_options
from lightning_ood.corpus.examples import Example
from lightning_ood.corpus.out_of_scope import label_names, named_labels
from lightning_ood.errors import UserError
from lightning_ood.files import write_text
from lightning_ood.outputs import claiming, left_alone
from lightning_ood.runs import saved
from lightning_ood.runs.hub import location
from lightning_ood.tables import open_table

if TYPE_CHECKING:
    from lightning_ood.guard.assessment import Comparison


def _labelled_rows(options: Namespace) -> list[Example]:
    with open_table(options.file, read_options(options)) as table:
        from lightning_ood.guard.sheet import labelled_rows

        return labelled_rows(table, options.label_column)


def _check_page(page: Path, options: Namespace, *others: Path) -> None:
    """Refuse, before any long work, a place where the page or the `others` beside it cannot or must not go."""
    if page.suffix.lower() != ".html":
        raise UserError(f"--report {page} is for a web page. End its name in .html.")
    for path in (page, *others):
        saved.check_outside(str(path), saved.find(options.run, "guard"), "--report")
        if path.is_dir() or path.resolve() == Path(options.file).expanduser().resolve():
            raise UserError(f"Cannot write {path}: it is a folder, or the input. Name another place with --report.")
    folder = next(each for each in page.resolve().parents if each.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UserError(f"Cannot write {page}: {folder} is read-only or no folder. Name another place with --report.")


def share_or_none(value: str) -> float | None:
    return None if value.lower() in ("none", "null") else float(value)


def _assess_options(args: list[str]) -> Namespace:
    about = "Measure a guard on the labelled texts of FILE. It can also tune the threshold, or compare two guards."
    parser = guard_parser("assess", about)
    add_label_options(parser)
    parser.add_argument("--alpha", type=float, help="share of familiar texts to reject (default: the guard's own)")
    about = "the page, with the figures as .json beside it (default: assessment.html)"
    parser.add_argument("--report", type=Path, default=Path("assessment.html"), metavar="PAGE", help=about)
    add_overwrite_option(parser)
    tuning = parser.add_argument_group("tuning")
    about = "find the widest coverage at which this share of the accepted answers is right, such as 0.95"
    tuning.add_argument("--precision", type=float, metavar="P", help=about)
    about = "how sure that has to be (default: 0.9), or `none` for the plain estimate"
    tuning.add_argument("--confidence", type=share_or_none, default=0.9, help=about)
    tuning.add_argument("--output", type=Path, metavar="OUT", help="a folder for a new guard with that threshold")
    gate = parser.add_argument_group("comparing")
    about = "the guard that RUN is to replace: exits with 1 if RUN breaks more texts than it mends"
    gate.add_argument("--against", action=Once, type=location, metavar="OTHER", help=about)
    about = "also exit with 1 if RUN breaks more than this share of the texts, such as 0.02"
    gate.add_argument("--max_broken", type=float, metavar="SHARE", help=about)
    options = parser.parse_args(args)
    if (options.output or options.confidence != 0.9) and options.precision is None:
        raise UserError(
            "--output and --confidence are for tuning, which needs --precision. For the page, use --report."
        )
    if options.max_broken is not None and not (options.against and 0 <= options.max_broken <= 1):
        raise UserError("--max_broken takes a share from 0 to 1, and goes with --against.")
    options.report = options.report.expanduser()
    _check_page(options.report, options, options.report.with_suffix(".json"))
    if options.against:
        saved.find(options.against, "guard")
    return options


@crash_is_no_alarm
def assess(args: list[str]) -> int:
    options = _assess_options(args)
    with claiming([options.report, options.report.with_suffix(".json")], "assess", options.overwrite):
        return _assess(options)


def _assess(options: Namespace) -> int:
    rows, out_of_scope = _labelled_rows(options), label_names(options.out_of_scope_label)

    from lightning_ood.guard import Guard
    from lightning_ood.guard.assessment import assessment_of, compare
    from lightning_ood.guard.outcomes import outcomes_of
    from lightning_ood.guard.precision import check_goal, choose_threshold, with_threshold
    from lightning_ood.report.assessment import assessment_report, comparison_summary, summary
    from lightning_ood.report.page import write_page

    if options.precision is not None:
        check_goal(options.precision, options.confidence)
    state = (load_parent if options.output else load_guard)(options)._state
    alpha = state.calibration.checked(options.alpha)
    other = load_guard(options, options.against)._state if options.against else None
    outcomes = outcomes_of(state, rows, out_of_scope, beside=other)
    found, threshold, comparison, conclusions = assessment_of(state, rows, outcomes, alpha), None, None, []
    failure = refusal = None
    if other:
        theirs = outcomes_of(other, rows, out_of_scope, beside=state, warn=False)
        comparison = compare(rows, outcomes, alpha, theirs, other.calibration.checked(options.alpha))
        failure = _failure(comparison, options.max_broken)
        conclusions += [comparison_summary(comparison, str(options.against)), failure or "It passes."]
    if options.precision is not None and not failure:
        try:
            threshold = choose_threshold(outcomes, state.calibration, options.precision, options.confidence)
            conclusions.append(str(threshold))
        except UserError as error:  # The figures are still written.
            refusal = str(error)
    print(summary(found), *conclusions, sep="\n")

    more = {"threshold": threshold and asdict(threshold), "against": comparison and asdict(comparison)}
    conclusions, figures = conclusions + ([refusal] if refusal else []), options.report.with_suffix(".json")
    write_text(
        figures, json.dumps(asdict(found) | more | {"conclusions": conclusions}, indent=1, ensure_ascii=False) + "\n"
    )
    title, against = f"{options.run} on {options.file}", (comparison, str(options.against)) if comparison else None
    write_page(assessment_report(title, found, rows, threshold, against, conclusions), options.report)
    print(f"Written to {options.report} and {figures}.", flush=True)
    if refusal:
        raise UserError(refusal)
    if threshold and options.output:
        Guard(with_threshold(state, threshold)).save(options.output)
        print(f"The guard with that threshold is in {options.output}.")
    return int(bool(failure))


def _failure(comparison: "Comparison", max_broken: float | None) -> str | None:
    if len(comparison.broken) > len(comparison.mended):
        return "It FAILS, because it breaks more than it mends."
    if max_broken is not None and (share := len(comparison.broken) / comparison.texts) > max_broken:
        return f"It FAILS, because it breaks {share:.1%} of the texts, and --max_broken allows {max_broken:.1%}."
    return None


@exiting_on_sigterm()
def discover(args: list[str]) -> int:
    parser = guard_parser(
        "discover", "Group the texts of FILE that the guard rejects or doubts, for a person to label."
    )
    about = "the sheet of groups: .csv or .xlsx, or any other format that `score` writes"
    parser.add_argument("--output", required=True, metavar="OUT", help=about)
    parser.add_argument("--report", type=Path, metavar="PAGE", help="the page with a map (default: OUT as .html)")
    parser.add_argument("--alpha", type=float, help="share of familiar texts to reject (default: the guard's own)")
    add_overwrite_option(parser)
    options = parser.parse_args(args)
    sheet = Path(options.output).expanduser()
    if sheet.is_file() and not options.overwrite:  # Even an unchanged one may be open in a spreadsheet.
        raise left_alone(sheet, "may hold someone's labels")
    if options.output == "-":
        raise UserError("--output names the file in which the groups are labelled, such as groups.csv.")
    saved.check_outside(options.output, saved.find(options.run, "guard"))
    _check_page(page := (options.report or sheet.with_suffix(".html")).expanduser(), options)
    with claiming([page], "discover", options.overwrite):
        return _discover(options, sheet, page)


def _discover(options: Namespace, sheet: Path, page: Path) -> int:
    with open_table(options.file, read_options(options), lenient=True) as table:
        from lightning_ood.guard import discovery
        from lightning_ood.guard.files import texts_of
        from lightning_ood.guard.kernel_rows import positions_of
        from lightning_ood.guard.sheet import writing_sheet
        from lightning_ood.report.discovery import KNOWN_ON_MAP, discovery_report, summary
        from lightning_ood.report.page import write_page

        with writing_sheet(options.output, table) as fill:
            state = load_guard(options)._state
            fill(found := discovery.discover(state, texts_of(table), state.calibration.checked(options.alpha)))
    print(summary(found), flush=True)
    labels = list(positions_of(state.scorer.plan))
    known = discovery.known_vectors(state, KNOWN_ON_MAP)
    write_page(discovery_report(f"What {options.run} does not know in {options.file}", found, known, labels), page)
    print(f"Written to {sheet} and {page}.")
    if found.groups:
        print("Type a label into the row of each group that you can name, and give the file to `lightning update`.")
    return 0


def update(args: list[str]) -> int:
    about = "Write a new guard that has learnt the rows of FILE: examples, corrections, classes and out-of-scope texts."
    parser = guard_parser("update", about, optional_file=True)
    add_label_options(parser)
    parser.add_argument("--remove_classes", metavar="LABEL", help="a class to forget; may be repeated", action="append")
    add_new_guard_options(parser)
    options = parser.parse_args(args)
    rows = _labelled_rows(options) if options.file else []
    parent = load_parent(options)._state

    from lightning_ood.guard import Guard, updating

    remove = label_names(options.remove_classes, "--remove_classes")
    named = [] if options.out_of_scope_label == ["[]"] else named_labels(options.out_of_scope_label)  # As in `fit`.
    state, changes = updating.update(parent, rows, remove, named)
    Guard(state).save(options.output)
    print(*changes.lines(), f"Written to {options.output}, with {state.calibration.summary()}", sep="\n")
    return 0
