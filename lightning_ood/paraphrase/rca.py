"""RCA*, the distance from a source to each target (Zhou et al., 2022).

M1 learns from the source and labels a sample of a target, from which M2 learns. M3 learns from as many held-out source
pairs, which M1 labels too. RCA* is M3's accuracy on the source's test pairs less M2's.
"""

import json
from dataclasses import dataclass, replace
from random import Random
from statistics import fmean, stdev
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment

from lightning_ood.corpus.splits import Pairs
from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError
from lightning_ood.files import digest, write_text
from lightning_ood.libraries import quiet_lightning
from lightning_ood.loggers.metrics_file import MetricsFile
from lightning_ood.modules.pairs import PairModule, pair_metrics
from lightning_ood.paraphrase.results import corpus_results, finish_run
from lightning_ood.paraphrase.training import PairJob
from lightning_ood.progress import progress
from lightning_ood.training.hardware import explaining_fit_failures, make_trainer
from lightning_ood.training.recipe import departures_of, recipe_of
from lightning_ood.training.run import complete_trainer_settings

_PAPER_SIZE, _PAPER_REPEATS, _MIN_SIZE = 1000, 100, 8


@dataclass(frozen=True)
class RcaSettings:
    """The `rca` section of a config, for `paraphrase rca`.

    Args:
        size: Pairs that each of the small models learns from. If unset, 1000, or fewer if the data has too few.
        repeats: Measurements of the source against itself, which show what chance does. Each trains two models.
    """

    size: int | None = None
    repeats: int = 10

    def __post_init__(self) -> None:
        if self.repeats < 2 or (self.size is not None and self.size < _MIN_SIZE):
            raise UserError(f"rca.repeats must be at least 2, and rca.size at least {_MIN_SIZE} or null.")


def measure_rca(job: PairJob) -> None:
    """Measure RCA* and write a run. `progress.json` keeps each model's outcome, so that a stopped run continues."""
    corpus, settings = job.data.corpus, RcaSettings(**job.config["rca"])
    _, *targets = corpus.targets
    size = _size(job, settings, targets)
    # Two samples of the source must fit among the pairs that M1 does not learn from.
    train, held = _draw(corpus.train, max(size, 2 * size - len(corpus.validation)), Random(job.seed))
    extra = corpus.validation
    pool = Pairs(held.texts + extra.texts, held.labels + extra.labels, seconds=held.seconds + extra.seconds)
    module = job.module("classifier")
    measurement = {"size": size, "repeats": settings.repeats}
    recipe = recipe_of(_trainer(job, module), job.data, model=module.recipe(), rca=measurement)
    run = job.find_run(f"{job.name}-rca", recipe)
    if run.finished:
        return
    with job.writing_to(run, recipe), progress("RCA*", "models", 2 + len(targets) + 2 * settings.repeats) as bar:
        file = run.path / "progress.json"
        done: dict[str, Any] = json.loads(file.read_bytes()) if file.is_file() else {}
        samples = {name: _draw(corpus.targets[name], size, Random(job.seed))[1] for name in targets}
        if not done:
            placement = _fit(job, module, train, job.seed)
            unlabelled = samples | {"validation": pool}
            done["labels"] = {name: _labels(module, pairs, placement) for name, pairs in unlabelled.items()}
            done["first"] = _test_metrics(job, module, placement)
            done["accuracies"] = []
        bar.update()
        pool = replace(pool, labels=done["labels"]["validation"])
        train_sets = [
            pool.take(range(size)),
            *(replace(samples[name], labels=done["labels"][name]) for name in targets),
        ]
        for repeat in range(settings.repeats):
            both = _draw(pool, 2 * size, Random(f"{job.seed} {repeat}"))[1]
            train_sets += [both.take(range(size)), both.take(range(size, 2 * size))]
        for number, pairs in enumerate(train_sets):
            write_text(file, json.dumps(done))
            if number == len(done["accuracies"]):
                done["accuracies"].append(_accuracy(job, pairs, seed=(job.seed + 1 + number) % 2**32))
            bar.update()
        bar.close()

        own, *rest = done["accuracies"]
        repeats = rest[len(targets) :]
        chance = [first - second for first, second in zip(repeats[::2], repeats[1::2], strict=True)]
        validated = recipe | {"trainer": recipe["trainer"] | {"limit_val_batches": 1.0}}  # Validation chooses nothing.
        departures = departures_of(validated, module, job.data)
        if size != _PAPER_SIZE:
            departures.append(f"RCA* is from {size} pairs a model (the paper: {_PAPER_SIZE})")
        if len(chance) != _PAPER_REPEATS:
            departures.append(f"RCA* has {len(chance)} repeats (the paper: {_PAPER_REPEATS})")
        header = {"benchmark": job.data.name, "backbone": module.backbone, "seed": job.seed, "variant": "rca"}
        results: dict[str, Any] = header | {"recipe": digest(recipe), "departures": departures} | corpus_results(corpus)
        read = {"train": train, "validation": pool, next(iter(corpus.targets)): corpus.test} | samples
        results["truncated"] = {name: sum(module.network.truncated(split.pairs)) for name, split in read.items()}
        results |= {"test": done["first"], "transfer": {}, "epoch": recipe["trainer"]["max_epochs"]}
        results["rca"] = {
            "source_accuracy": own,
            "targets": {name: own - accuracy for name, accuracy in zip(targets, rest, strict=False)},
            "same_source": {"values": chance, "mean": fmean(chance), "deviation": stdev(chance)},
        }
        finish_run(run, results, [MetricsFile(run.metrics)], 0, job.report)
        file.unlink()


def _size(job: PairJob, settings: RcaSettings, targets: list[str]) -> int:
    corpus = job.data.corpus
    if not targets:
        raise UserError("RCA* compares the source with other pairs. Name some: --data.targets NAME=FILE.")
    limits = {name: len(corpus.targets[name]) for name in targets} | {"train": len(corpus.train) // 4}
    scarce = min(limits, key=limits.__getitem__)
    size = settings.size or max(min(_PAPER_SIZE, limits[scarce]), _MIN_SIZE)
    if size > limits[scarce]:
        raise UserError(
            f"RCA* with {size} pairs a model needs more of {scarce}, which allows an rca.size of {limits[scarce]}."
        )
    return size


def _draw(pairs: Pairs, size: int, random: Random) -> tuple[Pairs, Pairs]:
    """Return the remaining pairs and a random sample. It is not stratified, as a target's labels must go unused."""
    rows = sorted(range(len(pairs)), key=lambda _: random.random())
    return pairs.take(sorted(rows[size:])), pairs.take(rows[:size])


def _trainer(job: PairJob, module: PairModule) -> Trainer:
    """Return a Trainer on one device, since the models are many and small."""
    settings = job.trainer()
    complete_trainer_settings(settings, module, job.data)
    devices = settings["devices"]
    settings |= {"devices": devices[:1] if isinstance(devices, list) else 1, "num_nodes": 1, "strategy": "auto"}
    settings |= {"plugins": [LightningEnvironment()], "logger": False, "enable_checkpointing": False}
    settings["limit_val_batches"] = 0
    with quiet_lightning():
        return make_trainer(settings)


def _fit(job: PairJob, module: PairModule, pairs: Pairs, seed: int) -> Placement:
    data, trainer = job.data.fresh_copy(replace(job.data.corpus, train=pairs)), _trainer(job, module)
    data.order_seed = seed
    with quiet_lightning(), explaining_fit_failures(trainer):
        trainer.fit(module, datamodule=data)
    return Placement(trainer.strategy.root_device)


def _labels(module: PairModule, pairs: Pairs, placement: Placement) -> list[int]:
    return (module.network.values(pairs.pairs, placement, "Labelling") > 0).int().tolist()


def _accuracy(job: PairJob, pairs: Pairs, seed: int) -> float:
    """Train a fresh model on `pairs`, and return its accuracy on the source's test pairs."""
    module = job.module("classifier", seed)
    return _test_metrics(job, module, _fit(job, module, pairs, seed))["accuracy"]


def _test_metrics(job: PairJob, module: PairModule, placement: Placement) -> dict[str, float]:
    test = job.data.corpus.test
    return pair_metrics(module.network.values(test.pairs, placement).numpy(), test.labels)
