"""The commands that train several models of sentence pairs: `paraphrase fit` and `paraphrase rca`."""

import shlex

import yaml
from pytorch_lightning import Trainer

from lightning_ood.callbacks.transfer import TransferTracker
from lightning_ood.cli import configs
from lightning_ood.cli.lightning import TRAINER_DEFAULTS, HelpFormatter, PairParser, add_run_options, trainer_settings
from lightning_ood.data.pairs import PairData
from lightning_ood.errors import UserError
from lightning_ood.libraries import quieten_libraries
from lightning_ood.modules.pairs import Generator, PairClassifier
from lightning_ood.paraphrase.rca import RcaSettings, measure_rca
from lightning_ood.paraphrase.training import PairJob, fit_gapx
from lightning_ood.report.page import ReportSettings
from lightning_ood.training.hardware import explaining_lightning_errors
from lightning_ood.training.run import is_rank_zero

_COMMON = """

  --config NAME|FILE         quickstart, qqp, paws, pit or custom; then --config cpu for a reduced run
  --run_dir FOLDER           the same command continues a stopped run
  --data.train FILE          your own pairs, with the columns `text1`, `text2` and `label`
  --data.targets pit,mine=FILE
  --classifier.backbone NAME"""


def parse_job(command: str, args: list[str], about: str) -> PairJob:
    """Parse the arguments of `paraphrase fit` or `paraphrase rca`. Neither data nor models are loaded yet."""
    quieten_libraries()
    args = configs.with_data_prefix(args)
    paths = configs.config_paths(args, configs.PAIRS)
    if not args or (paths and configs.is_overlay(paths[0])):
        raise UserError(f"Start from a config, as in `lightning paraphrase {command} --config quickstart`.")
    args = configs.with_continued_run(args, paths)
    name = f"lightning paraphrase {command}"
    parser = PairParser(
        prog=name, usage=f"{name} [options]", description=about + _COMMON, formatter_class=HelpFormatter
    )
    parser.add_argument("-c", "--config", action="config", help="A config's name or file. Later ones override.")
    add_run_options(parser)
    parser.add_argument("--ckpt_path", choices=["last"], help="Changes nothing: a stopped run always continues.")
    parser.add_argument("--seed_everything", type=int, default=0, help="Seeds each model.")
    parser.add_argument("--c", type=float | None, help="The constant C. By default, held-out pairs choose it.")
    parser.add_class_arguments(Generator, "generator", skip={"role"}, instantiate=False)
    sections = {"classifier": PairClassifier, "data": PairData, "track": TransferTracker}
    for key, kind in (sections | {"report": ReportSettings, "rca": RcaSettings}).items():
        parser.add_class_arguments(kind, key, instantiate=False)
    parser.add_class_arguments(Trainer, "trainer", fail_untyped=False, sub_configs=True, instantiate=False)
    parser.set_defaults({f"trainer.{key}": value for key, value in TRAINER_DEFAULTS.items()})
    options = parser.parse_args(args)
    if options.trainer.fast_dev_run:
        raise UserError("trainer.fast_dev_run tries one model. Use it with `lightning fit --config pairs-positive`.")
    config = yaml.safe_load(parser.dump(options, skip_none=False))
    config = {key: value for key, value in config.items() if key not in ("run_dir", "ckpt_path")}
    return PairJob(
        config=config,
        trainer=lambda: trainer_settings(parser.instantiate_classes(options).trainer),
        config_name=configs.run_name(paths),
        run_dir=options.run_dir,
        labelled_targets=command != "rca",
    )


def fit(args: list[str]) -> int:
    with explaining_lightning_errors():
        job = parse_job(
            "fit", args, "Train GAPX's four models in turn, test them on each target and save one predictor."
        )
        done = fit_gapx(job)
    if is_rank_zero():
        print(f"Score a file of pairs: {shlex.join(['lightning', 'paraphrase', 'score', str(done.path), 'FILE'])}")
    return 0


def rca(args: list[str]) -> int:
    with explaining_lightning_errors():
        job = parse_job("rca", args, "Measure RCA*, the distance from the source to each target, with the classifier.")
        measure_rca(job)
    return 0
