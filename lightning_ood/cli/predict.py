"""`lightning predict`: a checkpoint's own answers, without its guard."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from pytorch_lightning.cli import LightningArgumentParser

from lightning_ood.cli.lightning import CheckpointCommand, run_on_checkpoint
from lightning_ood.cli.options import OUTPUT_HELP
from lightning_ood.corpus.splits import Pairs, Split
from lightning_ood.errors import UserError
from lightning_ood.modules.base import placement_of
from lightning_ood.tables import ReadOptions, Table, annotating, read_texts

_ABOUT = """\
Write the answers of a run's checkpoint: lightning predict --run_dir RUN [--input FILE] [--output OUT]
The texts are by default those of the test split. For verdicts, and for files of any size, use `lightning score`."""


class _PredictCommand(CheckpointCommand):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument("--input", type=str | None, help="A file with the column `text`.")
        parser.add_argument("--output", type=str | None, help=OUTPUT_HELP)

    def predict(self, ckpt_path: str, **arguments: Any) -> None:
        if self.pairs and self.options.input:
            raise UserError("--input takes single texts. For a file of pairs, use `lightning paraphrase score`.")
        split = Split(read_texts(self.options.input)) if self.options.input else self.datamodule.split("test")
        self.datamodule.predicted = split
        batches = self.trainer.predict(self.model, datamodule=self.datamodule, ckpt_path=ckpt_path, weights_only=True)
        shares = placement_of(self.trainer).gather(batches or [])
        if self.trainer.is_global_zero:
            answers = dict(row for share in shares for batch in share for row in _rows(batch))
            _write(split, [answers[row] for row in range(len(split))], self.options.output)


def _rows(batch: Any) -> Iterator[tuple[int, dict[str, Any]]]:
    columns = {name: values if isinstance(values, list) else values.tolist() for name, values in batch.items()}
    for place, row in enumerate(columns.pop("rows")):
        yield row, {name: values[place] for name, values in columns.items()}


def _write(split: Split, answers: list[dict[str, Any]], output: str | None) -> None:
    texts = {"text1": split.texts, "text2": split.seconds} if isinstance(split, Pairs) else {"text": split.texts}
    records = ((row + 1, {name: own[row] for name, own in texts.items()}, None) for row in range(len(split)))
    table = Table("the texts", "row", list(texts), records, ReadOptions(next(iter(texts))))
    with annotating(table, output, {name: type(value) for name, value in answers[0].items()}) as write:
        write(list(table), answers)


predict = partial(run_on_checkpoint, "predict", kind=_PredictCommand, about=_ABOUT)
