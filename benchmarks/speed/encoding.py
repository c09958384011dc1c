"""RoBERTa-base's first-token features, from strings to a tensor on the CPU, with nothing cached."""

from functools import partial

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel, AutoTokenizer

from benchmarks.speed.harness import ROBERTA, Bench, Work, gap, in_batches, operations
from lightning_ood.catalogue import get_benchmark
from lightning_ood.corpus.sampling import stratified_sample
from lightning_ood.encoders.huggingface import HuggingFaceEncoder
from lightning_ood.encoders.loading import quietly
from lightning_ood.encoders.placement import Placement
from lightning_ood.encoders.pooling import POOLINGS

BATCH, LENGTH = 32, 512
PADDED, SORTED, SBERT = "padded loop", "sorted loop", "sentence-transformers"


def sample(name: str, size: int) -> list[str]:
    """Distinct test texts in a random order, since ours computes copies once and files are often sorted by class."""
    texts = list(dict.fromkeys(stratified_sample(get_benchmark(name).load().test, size).texts))
    return [texts[row] for row in torch.randperm(len(texts), generator=torch.Generator().manual_seed(0))]


def ours(
    texts: list[str], placement: Placement, outputs: tuple[str, ...] = ("last_cls",), backbone: str = ROBERTA
) -> Work:
    encoder = HuggingFaceEncoder(backbone, max_length=LENGTH).to(placement.device)
    encoder.values(texts[:4], outputs, placement)
    return lambda: encoder.values(texts, outputs, placement)["last_cls"].numpy()


def loop(texts: list[str], placement: Placement, sort: bool, backbone: str = ROBERTA) -> Work:
    with quietly():
        tokenizer = AutoTokenizer.from_pretrained(backbone)
        model = AutoModel.from_pretrained(backbone, add_pooling_layer=False, use_kernels=False).to(placement.device)

    def encode(texts: list[str]) -> Tensor:
        ids = tokenizer(texts, truncation=True, max_length=LENGTH)["input_ids"]
        order = sorted(range(len(ids)), key=lambda row: -len(ids[row]) * sort)
        features = torch.empty(len(ids), model.config.hidden_size, device=placement.device)
        with torch.no_grad(), placement.autocast():
            for rows in in_batches(order, BATCH):
                batch = tokenizer.pad({"input_ids": [ids[row] for row in rows]}, return_tensors="pt")
                features[rows] = model(**batch.to(placement.device)).last_hidden_state[:, 0].float()
        return features.cpu()

    encode(texts[:4])
    return lambda: encode(texts).numpy()


def sentence_transformers(texts: list[str], placement: Placement) -> Work:
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    with quietly():
        body = Transformer(ROBERTA, max_seq_length=LENGTH)
    pooling = Pooling(body.get_embedding_dimension(), "cls")
    model = SentenceTransformer(modules=[body, pooling], device=str(placement.device))
    model.encode(texts[:4])
    return lambda: model.encode(texts, batch_size=BATCH)


def needed(texts: list[str], first_token: bool = True) -> float:
    ids = AutoTokenizer.from_pretrained(ROBERTA)(texts, truncation=True, max_length=LENGTH)["input_ids"]
    return operations(AutoConfig.from_pretrained(ROBERTA), list(map(len, ids)), first_token)


def short_texts(bench: Bench) -> None:
    place = Placement(bench.device)
    for name, size in (("clinc", 300), ("sst2", 300)):
        texts = sample(name, size if bench.device.type == "cpu" else 10 * size)
        contenders = {
            "ours": partial(ours, texts, place),
            "ours, with all four poolings": partial(ours, texts, place, tuple(POOLINGS)),
            PADDED: partial(loop, texts, place, sort=False),
            SBERT: partial(sentence_transformers, texts, place),
            SORTED: partial(loop, texts, place, sort=True),
        }
        found = bench.race(title := f"Encoding {len(texts)} texts of {name}", contenders)
        bench.table(title, found, {PADDED: 2, SBERT: 1.35, SORTED: 1.3}, needed(texts) / bench.rate())
        largest = max(gap(found["ours"].answer, each.answer) for each in found.values())
        bench.check(f"Features differ by at most {largest:.0e}.", largest <= 1e-4)


def long_texts(bench: Bench) -> None:
    place, texts = Placement(bench.device), sample("imdb", 100)
    contenders = {"ours": partial(ours, texts, place), SORTED: partial(loop, texts, place, sort=True)}
    found = bench.race(title := f"Encoding {len(texts)} texts of imdb", contenders)
    bench.table(title, found, {SORTED: 1}, needed(texts) / bench.rate())
    largest = gap(found["ours"].answer, found[SORTED].answer)
    bench.check(f"Features differ by at most {largest:.0e}.", largest <= 1e-4)
