"""`lightning predict`: a checkpoint's own answers, without its guard."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from pytorch_lightning.cli import LightningArgumentParser

from lightning_ood.cli.lightning import CheckpointCommand, run_on_checkpoint
from lightning_ood.cli.options import OUTPUT_HELP, add_overwrite_option
from lightning_ood.corpus.examples import checked_text
from lightning_ood.corpus.splits import Pairs, Split
from lightning_ood.errors import UserError
from lightning_ood.modules.base import placement_of
from lightning_ood.outputs import claiming
from lightning_ood.tables import ReadOptions, Table, annotating, open_table
from lightning_ood.tables.faults import RowFaults

_ABOUT = """\
Write the answers of a run's checkpoint: lightning predict --run_dir RUN [--input FILE] [--output OUT]
The texts are by default those of the test split. For verdicts, and for files of any size, use `lightning score`."""


class _PredictCommand(CheckpointCommand):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument("--input", type=str | None, help="A file of texts. Its other columns are kept.")
        parser.add_argument("--text_column", type=str, default="text", help="The column of --input that has the texts.")
        parser.add_argument("--output", type=str | None, help=OUTPUT_HELP)
        add_overwrite_option(parser)

    def predict(self, ckpt_path: str, **arguments: Any) -> None:
        if self.pairs and self.options.input:
            raise UserError("--input takes single texts. For a file of pairs, use `lightning paraphrase score`.")
        if self.options.input:
            faults = RowFaults()
            with open_table(self.options.input, ReadOptions(self.options.text_column)) as table:
                rows = list(table.filled_rows(faults))
            texts = [faults.check(checked_text, row.text, table.where(row.number)) for row in rows]
            faults.report()
            self.datamodule.predicted = Split(texts)
        else:
            rows = list(table := _as_table(self.datamodule.split("test")))
        batches = self.trainer.predict(self.model, datamodule=self.datamodule, ckpt_path=ckpt_path, weights_only=True)
        shares = placement_of(self.trainer).gather(batches or [])
        if self.trainer.is_global_zero:
            answers = dict(row for share in shares for batch in share for row in _rows(batch))
            fields = {name: type(value) for name, value in answers[0].items()}
            output = self.options.output
            with claiming([output], "predict", self.options.overwrite), annotating(table, output, fields) as write:
                write(rows, [answers[row] for row in range(len(rows))])


def _rows(batch: Any) -> Iterator[tuple[int, dict[str, Any]]]:
    columns = {name: values if isinstance(values, list) else values.tolist() for name, values in batch.items()}
    for place, row in enumerate(columns.pop("rows")):
        yield row, {name: values[place] for name, values in columns.items()}


def _as_table(split: Split) -> Table:
    texts = {"text1": split.texts, "text2": split.seconds} if isinstance(split, Pairs) else {"text": split.texts}
    records = ((row + 1, {name: own[row] for name, own in texts.items()}, None) for row in range(len(split)))
    return Table("the texts", "row", list(texts), records, ReadOptions(next(iter(texts))))


predict = partial(run_on_checkpoint, "predict", kind=_PredictCommand, about=_ABOUT)
