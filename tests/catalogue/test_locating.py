"""Names, where data is looked for, what is said when it is missing, and `lightning datasets`."""

import re
import subprocess
import sys

import pytest

from lightning_ood.catalogue import Split, get_benchmark, loading
from lightning_ood.catalogue.reduced import REDUCED
from lightning_ood.catalogue.registry import BENCHMARKS
from lightning_ood.cli.datasets import run
from lightning_ood.corpus.sampling import shuffled
from lightning_ood.errors import UserError

FIVE = ["trec", "multi30k", "wmt16", "rte", "snli"]
OOD_SETS = {
    "sst2": ["imdb"],
    "imdb": ["sst2"],
    "twitter": ["jigsaw"],
    "jigsaw": ["twitter"],
    "agnews": ["agnews_ood"],
    "news_category": ["news_category_ood"],
    "rostd": ["rostd_ood"],
    "clinc": ["clinc_ood"],
    "cross_task_sst2": ["20newsgroups", *FIVE],
    "cross_task_20ng": ["sst2", *FIVE],
    "quickstart": ["new_intents", "other_style"],
}
SST2 = {f"sst2/stsa.binary.{name}": f"1 {name}\n" for name in ("train", "dev", "test")}
REVIEWS = {"imdb/IMDB_Dataset.csv": "review,sentiment\n" + "a,positive\n" * 25001}


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    (tmp_path / "own").mkdir()
    monkeypatch.setenv("LIGHTNING_OOD_DATA", str(tmp_path / "own"))
    monkeypatch.setenv("LIGHTNING_OOD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(loading, "fetch", lambda download, path: pytest.fail(f"would fetch {download.url}"))
    return tmp_path / "own"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_names():
    drawn = {f"open_{data}_{known}": [] for data in ("banking77", "clinc") for known in (25, 50, 75)}
    found = {name: list(benchmark.ood) for name, benchmark in BENCHMARKS.items() if name not in REDUCED}
    assert found == OOD_SETS | drawn
    assert [name for name in OOD_SETS if not get_benchmark(name).published] == ["quickstart"]
    with pytest.raises(UserError, match="Did you mean 'clinc'"):
        get_benchmark("clinic")


def test_every_download_is_https_with_a_checksum_and_every_data_set_can_be_had():
    for need in (need for name in OOD_SETS for need in BENCHMARKS[name].needs):
        assert need.locate() or need.remedies()
        for layout in need.layouts:
            for download in filter(None, (file.download for file in layout.files(need.splits))):
                assert download.url.startswith("https://")
                assert re.fullmatch("[0-9a-f]{64}", download.sha256)


def test_the_shuffle_never_changes():
    assert shuffled(list("abcdef")) == list("dfceba")


def test_only_the_needed_splits_are_read_and_sizes_are_compared(data):
    write(data, SST2 | REVIEWS)
    corpus = get_benchmark("sst2").load()
    assert corpus.ood == {"imdb": Split(["a"], None)}
    assert corpus.calibration is None
    assert corpus.departures == [
        "sst2 train / validation / test has 1 / 1 / 1 texts, not the paper's 6920 / 872 / 1821",
        "imdb test has 1 texts, not the paper's 25000",
    ]


def test_the_own_folder_wins_over_a_better_layout_in_the_cache(data, tmp_path):
    write(data, SST2)
    better = {f"dataset/sst-2/sst2_{name}.tsv": "paper\t0\n" for name in ("train", "dev", "test")}
    write(tmp_path / "cache" / "data", better | REVIEWS)
    assert get_benchmark("sst2").load().train == Split(["train"], [1])
    write(data, better)
    assert get_benchmark("sst2").load().train == Split(["paper"], [0])


def test_a_data_folder_that_does_not_exist(data):
    data.rmdir()
    with pytest.raises(UserError, match=r"LIGHTNING_OOD_DATA is set to .*own, which does not exist"):
        get_benchmark("clinc").load()


def test_all_manual_downloads_are_named_at_once(data):
    with pytest.raises(UserError) as caught:
        get_benchmark("twitter").load()
    for expected in (
        "twitter (train, validation, test)",
        "jigsaw (test)",
        "https://github.com/neulab/RIPPLe/releases/download/data/toxic_data.zip",
        f"{data / 'toxic_data' / 'twitter'} holds train.tsv, dev.tsv, test.tsv",
        f"test.csv, test_labels.csv in {data / 'jigsaw'}",
    ):
        assert expected in str(caught.value)


def test_a_manual_download_is_named_before_anything_is_fetched_or_parsed(data, tmp_path):
    write(data, {"agnews/test.csv": '"damaged'})
    with pytest.raises(UserError, match="needs a manual download"):
        get_benchmark("agnews").load()
    assert not (tmp_path / "cache").exists()


def test_quickstart_ships_with_the_package():
    corpus = get_benchmark("quickstart").load()
    assert list(corpus.splits) == ["train", "validation", "calibration", "test", "new_intents", "other_style"]
    assert set(corpus.calibration.labels) == set(range(len(corpus.classes)))
    assert [split.labels for split in corpus.ood.values()] == [None, None]
    assert corpus.departures == ["quickstart is a model-written sample and no evidence of quality"]


def test_listing(data, tmp_path, capsys):
    write(data, dict.fromkeys([*SST2, "clinc/data_full.json", "agnews/test/id_test.csv"], "never parsed"))
    assert run([]) == 0
    printed = capsys.readouterr().out
    assert re.findall(r"^(\w+): .*\(OOD", printed, re.MULTILINE) == list(OOD_SETS)
    for expected in (
        "clinc: ready",
        f"on disk in {data / 'clinc'} (",
        "sst2: downloads 84 MB on first use",
        "will download https://ai.stanford.edu/",
        "twitter: needs a manual download",
        f"partly in {data / 'agnews'}, which lacks",
        f"{data / 'toxic_data' / 'jigsaw'} holds train.tsv, dev.tsv, test.tsv",
    ):
        assert expected in printed
    assert printed.count("To get twitter") == 1
    assert not (tmp_path / "cache").exists()


def test_listing_one_benchmark(capsys):
    run(["rostd"])
    assert re.findall(r"^(\w+): .*\(OOD", capsys.readouterr().out, re.MULTILINE) == ["rostd"]
    with pytest.raises(UserError, match="Did you mean 'rostd'"):
        run(["rost"])


def test_listing_imports_nothing_heavy():
    heavy = {"torch", "pytorch_lightning", "wandb", "datasets", "matplotlib", "numpy", "pyarrow", "pooch", "sklearn"}
    code = f"import sys; from lightning_ood.cli.datasets import run; run([]); assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.DEVNULL)
