"""One report on any finished runs, whether on single texts or on sentence pairs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from lightning_ood.errors import UserError
from lightning_ood.files import write_bytes
from lightning_ood.outputs import claiming
from lightning_ood.paraphrase import report as pairs
from lightning_ood.report import many, single
from lightning_ood.report.document import Report
from lightning_ood.report.export import content_of, exported_files
from lightning_ood.report.page import write_page
from lightning_ood.report.record import FinishedRun
from lightning_ood.runs.directory import Run


def write_report(
    runs: Sequence[Run], output: Path, folder: Path | None, omissions: Sequence[str] = (), overwrite: bool = False
) -> Report:
    """Write the report on the runs. If any has finished, the unfinished ones are left out and named."""
    finished = [run for run in runs if run.finished] or runs
    records = [FinishedRun(run, run.read_results()) for run in finished]
    report = _report_on(records)
    report.omissions += [f"{run.path} is left out: it has not finished." for run in runs if run not in finished]
    report.omissions += omissions
    exported = {folder / name: (part, form) for name, part, form in exported_files(report)} if folder else {}
    is_a_runs_own = any(output.resolve() == run.report.resolve() for run in runs)
    with claiming([*exported, None if is_a_runs_own else output], "report", overwrite):
        with _writing(output, "--output"):
            write_page(report, output)
        with _writing(folder, "--export"):
            for path, (part, form) in exported.items():
                write_bytes(path, content_of(part, form))
    return report


@contextmanager
def _writing(path: Path | None, option: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write to {path}: {error.strerror}. Name another {option}.") from error


def _report_on(records: Sequence[FinishedRun]) -> Report:
    paired = [record for record in records if "transfer" in record.results]
    if not (others := [record for record in records if record not in paired]):
        return pairs.report_on(*paired)
    report = single.report_on(others[0]) if len(others) == 1 else many.report_on(others)
    if paired:
        more = pairs.report_on(*paired)
        report.parts += more.parts
        report.omissions += more.omissions
    return report
