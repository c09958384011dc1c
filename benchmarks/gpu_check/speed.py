"""Our training and encoding beside plain Hugging Face loops, on the same texts."""

import gc
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, product
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.plugins.environments import LightningEnvironment
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.gpu_check import stand_ins
from benchmarks.speed import encoding
from benchmarks.speed.harness import Work, now
from lightning_ood.catalogue import Corpus, Split
from lightning_ood.data import BenchmarkData
from lightning_ood.data.text import CorpusData
from lightning_ood.encoders.loading import quietly
from lightning_ood.encoders.placement import Placement
from lightning_ood.libraries import quiet_lightning
from lightning_ood.modules import Classifier

BATCH, WARM_UP, ROUNDS = 16, 2, 3

Turn = Callable[[], float]  # Does the work once, and gives its seconds.


class Load(NamedTuple):
    tokens: int  # Of the longest text.
    steps: int
    texts: int


_LOADS = {"cuda": [Load(64, 40, 4000), Load(256, 10, 1000)], "cpu": [Load(16, 2, 40), Load(64, 2, 40)]}


def table(device_name: str, folder: Path) -> Iterator[str]:
    """The lines of a Markdown table, each as soon as it is measured."""
    device, on_gpu = torch.empty(0, device=device_name).device, device_name == "cuda"
    stand_ins.save_model(model := folder / "model", stand_ins.BASE if on_gpu else stand_ins.TINY)
    precisions = ["float32", "bfloat16"]
    if on_gpu and not torch.cuda.is_bf16_supported(including_emulation=False):
        precisions.remove("bfloat16")
        yield "This card has no bfloat16, so only float32 is timed.\n"
    yield (
        f"{'A RoBERTa-base' if on_gpu else 'A tiny RoBERTa'} with random weights, on random texts. The ratio is the "
        f"plain loop's time over ours, each the median of {ROUNDS} rounds: above 1, ours is faster. Round 1 "
        "includes what is done once for each shape of batch. Lengths are in tokens.\n"
    )
    yield "| Work | Longest text | Precision | Ours, s | Plain, s | Ratio | Ratio in round 1 | GPU MB: ours, plain |"
    yield "|---|---|---|---|---|---|---|---|"
    for load, precision in product(_LOADS[device_name], precisions):
        placement = Placement(device, precision)
        data, texts = _data(load), stand_ins.texts(load.texts, load.tokens)
        our_training, our_encoding = (
            _measured(partial(_our_training, model, data, placement), device),
            _measured(partial(_encoding, encoding.ours, model, texts, placement), device),
        )
        peers = {
            f"{load.steps} training steps of {BATCH} texts": (our_training, _plain_training, data),
            f"encoding {load.texts} texts": (
                our_encoding,
                partial(_encoding, partial(encoding.loop, sort=False)),
                texts,
            ),
            "the same, against a length-sorted loop": (
                our_encoding,
                partial(_encoding, partial(encoding.loop, sort=True)),
                texts,
            ),
        }
        for name, ((ours, our_peak), peer, given) in peers.items():
            plain, plain_peak = _measured(partial(peer, model, given, placement), device)
            ratios = f"{median(plain) / median(ours):.2f} | {plain[0] / ours[0]:.2f}"
            peaks = f"{our_peak:.0f}, {plain_peak:.0f}" if on_gpu else ""
            times = f"{median(ours):.3g} | {median(plain):.3g}"
            yield f"| {name} | {load.tokens} | {precision} | {times} | {ratios} | {peaks} |"


def _measured(contender: Callable[[], Turn], device: torch.device) -> tuple[list[float], float]:
    """Each round's seconds, and the peak of the GPU's memory in MB. Only this contender's model is loaded."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    turn = contender()
    seconds = []
    for _ in range(ROUNDS):
        seconds.append(turn())
        gc.collect()  # Or the last round's optimiser would count towards the peak.
    return seconds, torch.cuda.max_memory_allocated(device) / 1e6 if device.type == "cuda" else 0


def _encoding(way: Callable[..., Work], model: Path, texts: list[str], placement: Placement) -> Turn:
    work, device = way(texts, placement, backbone=str(model)), placement.device

    def turn() -> float:
        start = now(device)
        work()
        return now(device) - start

    return turn


def _data(load: Load) -> CorpusData:
    texts = stand_ins.texts((WARM_UP + load.steps) * BATCH, load.tokens)
    split = Split(texts, [row % 2 for row in range(len(texts))])
    return CorpusData(lambda: Corpus(classes=["a", "b"], train=split, validation=split, test=split), BATCH)


def _our_training(model: Path, data: BenchmarkData, placement: Placement) -> Turn:
    module = Classifier(data.classes, str(model))

    def turn() -> float:
        times = []

        def after_step(trainer: Trainer, *args: Any) -> None:
            if trainer.global_step in (WARM_UP, trainer.num_training_batches):
                times.append(now(placement.device))

        with quiet_lightning():
            Trainer(
                accelerator=placement.device.type,
                devices=1,
                plugins=[LightningEnvironment()],
                precision="bf16-mixed" if placement.precision == "bfloat16" else "32-true",
                max_epochs=1,
                gradient_clip_val=1.0,
                limit_val_batches=0,
                callbacks=[LambdaCallback(on_train_batch_end=after_step)],
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            ).fit(module, datamodule=data)
        module.zero_grad()
        module.trainer = data.trainer = None  # It holds the optimiser.
        return times[1] - times[0]

    return turn


def _plain_training(folder: Path, data: BenchmarkData, placement: Placement) -> Turn:
    """On our batches, tokenised beforehand, with the same fused Adam and clipping."""
    device, reduced = placement.device, placement.precision == "bfloat16"
    with quietly():
        tokenizer = AutoTokenizer.from_pretrained(folder)
        model = AutoModelForSequenceClassification.from_pretrained(folder, use_kernels=False).to(device).train()
    batches = [(tokenizer(batch["texts"]), batch["labels"]) for batch in data.train_dataloader()]

    def turn() -> float:
        optimiser, rest = torch.optim.Adam(model.parameters(), lr=2e-5, eps=1e-6, fused=True), iter(batches)
        times = []
        for steps in (WARM_UP, None):
            for tokens, labels in islice(rest, steps):
                inputs = tokenizer.pad(tokens, return_tensors="pt").to(device)
                with torch.autocast(device.type, torch.bfloat16, enabled=reduced):
                    loss = model(**inputs, labels=labels.to(device)).loss
                loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimiser.step()
                optimiser.zero_grad()
            times.append(now(device))
        return times[1] - times[0]

    return turn
