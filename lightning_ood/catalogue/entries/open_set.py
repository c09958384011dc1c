"""Data for classifiers that must also refuse: real bots' traffic, close intents, and other languages."""

from lightning_ood.catalogue.dataset import DataSet, File, Layout, Part
from lightning_ood.catalogue.entries.common import github
from lightning_ood.catalogue.readers import Csv


def _on_disk(name: str, origin: str) -> DataSet:
    parts = {split: Part(f"{split}.csv", Csv()) for split in ("train", "test")}
    manual = f"Convert {origin} to CSV with the columns `text` and `label`, and put {{files}} in {{folder}}."
    return DataSet(name=name, layouts=[Layout("CSV", parts, manual, f"open_set/{name}")])


def _published(name: str, folder: str, read: Csv, train: File, test: File) -> DataSet:
    parts = {"train": Part(train, read), "test": Part(test, read)}
    return DataSet(name=name, layouts=[Layout("the publisher's files", parts, unpacked=f"open_set/{folder}")])


def _hint3(bot: str, train_sha256: str, test_sha256: str) -> DataSet:
    commit = "99965c892ea9a6801a87083d3861b0b04c91a4e7"
    train, test = (
        github("hellohaptik/HINT3", commit, f"dataset/v1/{split}")(f"{bot}_{split}.csv", sha256, 0.05)
        for split, sha256 in [("train", train_sha256), ("test", test_sha256)]
    )
    return _published(bot, "hint3", Csv(text=("sentence",)), train, test)


SOFMATTRESS = _hint3(
    "sofmattress",
    "0addf4dc4b9df1e71509da5318d5a9f6e9a5d6eb98b9584d55cab3da7badf4b1",
    "8d36c0e5d49225f07b8cf5ee582e0a083479af97cbd612e104099176a9648043",
)
CUREKART = _hint3(
    "curekart",
    "f5dd24f36db6ee00524a6626200a26855139671c641227dff3adaca0c7ac652a",
    "19173881f51949b81d06f6df2ce4561fdf42b3bfaaafd47410042e99c59d0cfd",
)
_banking = github("PolyAI-LDN/task-specific-datasets", "57ec275d8078af65b7731c2a98be812d844a6d6b", "banking_data")
BANKING77 = _published(
    "banking77",
    "banking77",
    Csv(label="category"),
    _banking("train.csv", "b06e26ac675513959a63135f11b94ea7786ed02da65db93a5650d8838cbc664b", 0.8),
    _banking("test.csv", "d12d6e3bc4c3103966ae786dc435913c0c563dfa328f5a3646d0e62cfeeb474d", 0.2),
)
HWU64 = _on_disk("hwu64", "Datasets/HWU64 of https://github.com/jianguoz/Few-Shot-Intent-Detection")
TREC_FINE = _on_disk("trec_fine", "data/raw/TREC.train and .test of https://github.com/harvardnlp/sent-conv-torch")
ASKUBUNTU = _on_disk(
    "askubuntu", "AskUbuntuCorpus.json of https://github.com/sebischair/NLU-Evaluation-Corpora (`None` becomes `oos`)"
)
MASSIVE_DE = _on_disk("massive_de", "the de-DE part of https://github.com/alexa/massive")
MASSIVE_ZH = _on_disk("massive_zh", "the zh-CN part of https://github.com/alexa/massive")
