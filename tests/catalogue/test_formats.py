"""Every layout, on small invented files in its publisher's format."""

import gzip
import io
import json
import tarfile
import zipfile

import pytest

from lightning_ood.catalogue import Split, get_benchmark, loading
from lightning_ood.catalogue.entries import cross_task, intents, news, sentiment, toxicity
from lightning_ood.catalogue.loading import Need
from lightning_ood.errors import UserError


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files into a fresh LIGHTNING_OOD_DATA. A dictionary becomes an archive."""
    monkeypatch.setenv("LIGHTNING_OOD_DATA", str(tmp_path))
    monkeypatch.setenv("LIGHTNING_OOD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(loading, "fetch", lambda download, path: pytest.fail(f"would fetch {download.url}"))

    def write(files):
        for name, content in files.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, bytes):
                path.write_bytes(content)
            elif isinstance(content, str):
                path.write_bytes(gzip.compress(content.encode()) if name.endswith(".gz") else content.encode())
            elif name.endswith(".zip"):
                with zipfile.ZipFile(path, "w") as archive:
                    for member, text in content.items():
                        archive.writestr(member, text)
            else:
                with tarfile.open(path, "w:gz") as archive:
                    for member, data in content.items():
                        entry = tarfile.TarInfo(member)
                        entry.size = len(data)
                        archive.addfile(entry, io.BytesIO(data))

    return write


def read(data_set, split):
    """The split as (text, label) pairs, or as texts if it has no labels."""
    need = Need(data_set, [split])
    rows = loading.read_rows(need, need.locate())[split]
    if split == "ood" or not data_set.classes:
        return [row.text for row in rows]
    labelled = loading.labelled(rows, data_set.classes)
    return list(zip(labelled.texts, labelled.labels, strict=True))


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


ROSTD = 'alarm/set_alarm\t \tWake me at "six \tE\noutOfDomain\t \tWho won?\tE\nweather/find\t \tRain?\tE\n'
KFOLDEN = 'label,data\nSports,"\'rovers win , at last\'"\nWorld,"\'no , said she\'"\nSci/Tech,"""it \'s new"""\n'
NUMBERED = "3\tTen quiet beaches\n17\tA soup for winter\n"
RTE = 'index\tsentence1\tsentence2\n0\t"Rain fell.\tIt was wet.\n'
SGML = (
    '<refset>\n<doc docid="a">\n<p>\n<seg id="1">Q & A</seg>\n<seg id="2">Talks end.</seg>\n</p>\n</doc>\n</refset>\n'
)
TOXIC = 'sentence    label\n"a fine day \t0\nyou turnip\t1\n'

CASES = {
    "sst2": (
        sentiment.SST2,
        "test",
        {"sst2/stsa.binary.test": "1 a -lrb- fine -rrb- film .\n0 dull\x85and\u2028long\x0c.\n"},
        [("a -lrb- fine -rrb- film .", 1), ("dull\x85and\u2028long\x0c.", 0)],
    ),
    "sst2 authors": (sentiment.SST2, "validation", {"dataset/sst-2/sst2_dev.tsv": "so good\t1\n"}, [("so good", 1)]),
    "imdb converted": (
        sentiment.IMDB,
        "test",
        {"imdb/test.jsonl.gz": lines({"text": "Bad.<br />\u2028Very.", "label": 0}, {"text": "Fun", "label": 1})},
        [("Bad.<br />\u2028Very.", 0), ("Fun", 1)],
    ),
    "imdb authors": (
        sentiment.IMDB,
        "train",
        {"dataset/imdb/IMDB_Dataset.csv": 'review,sentiment\n"Oh, ""wow""\nyes",positive\nNo,negative\n'},
        [('Oh, "wow"\nyes', 1), ("No", 0)],
    ),
    "twitter authors": (
        toxicity.TWITTER,
        "validation",
        {"dataset/twitter/dev.tsv": TOXIC},
        [('"a fine day', 0), ("you turnip", 1)],
    ),
    "jigsaw ripple": (
        toxicity.JIGSAW,
        "test",
        {"toxic_data/jigsaw/test.tsv": TOXIC},
        [('"a fine day', 0), ("you turnip", 1)],
    ),
    "jigsaw kaggle": (
        toxicity.JIGSAW,
        "test",
        {
            "jigsaw/test.csv": 'id,comment_text\na,"Thanks,\nfriend"\nb,Unscored\nc,Turnip\n',
            "jigsaw/test_labels.csv": "id,toxic,insult\nc,1,1\nb,-1,-1\na,0,0\n",
        },
        [("Thanks, friend", 0), ("Turnip", 1)],
    ),
    "agnews authors": (
        news.AGNEWS,
        "train",
        {"dataset/agnews_fm/train/id_train.csv": KFOLDEN},
        [("\"'rovers win ", 1), ('"""it \'s new"""', 3)],
    ),
    "agnews kfolden": (
        news.AGNEWS,
        "train",
        {"agnews/train/train.csv": KFOLDEN},
        [("rovers win , at last", 1), ("no , said she", 0), ("it 's new", 3)],
    ),
    "agnews csv": (
        news.AGNEWS,
        "test",
        {"agnews/test.csv": '"4","New chip","Small, and fast"\n'},
        [("New chip Small, and fast", 3)],
    ),
    "news authors": (
        news.NEWS_CATEGORY,
        "test",
        {"dataset/news_category/test.csv": NUMBERED},
        [("Ten quiet beaches", 3)],
    ),
    "news authors ood": (
        news.NEWS_CATEGORY,
        "ood",
        {"dataset/news_category/test.csv": NUMBERED},
        ["A soup for winter"],
    ),
    "rostd": (intents.ROSTD, "validation", {"rostd/eval.tsv": ROSTD}, [('Wake me at "six ', 4), ("Rain?", 0)]),
    "rostd ood": (intents.ROSTD, "ood", {"rostd/test.tsv": ROSTD}, ["Who won?"]),
    "rostd authors": (
        intents.ROSTD,
        "validation",
        {"dataset/rostd/dev.tsv": ROSTD},
        [('Wake me at "six ', 4), ("Rain?", 0)],
    ),
    "clinc authors": (
        intents.CLINC,
        "ood",
        {"dataset/clinc/data/data_full.json": '{"oos_test":\n[["why", "oos"]]}'},
        ["why"],
    ),
    "trec": (cross_task.TREC, "test", {"trec/TREC_10.label": "LOC:city Where , then ?\n"}, ["Where , then ?"]),
    "trec authors": (
        cross_task.TREC,
        "test",
        {"dataset/trec/test.csv": "2,Who ?\n3,Where , then ?\n"},
        ["Who ?", "Where "],
    ),
    "multi30k": (cross_task.MULTI30K, "test", {"multi30k/val.en.gz": "A dog.\nTwo cats.\n"}, ["A dog.", "Two cats."]),
    "multi30k authors": (cross_task.MULTI30K, "test", {"dataset/multi30k/test.txt": "A dog. \n"}, ["A dog."]),
    "wmt16": (cross_task.WMT16, "test", {"wmt16/newstest2016-deen-ref.en.sgm": SGML}, ["Q & A", "Talks end."]),
    "wmt16 archive": (
        cross_task.WMT16,
        "test",
        {"wmt16/dev.zip": {"dev/newstest2015-deen-ref.en.sgm": "", "dev/newstest2016-deen-ref.en.sgm": SGML}},
        ["Q & A", "Talks end."],
    ),
    "wmt16 authors": (cross_task.WMT16, "test", {"dataset/wmt16/test.txt": "a\n" * 2000 + "b\n"}, ["a"] * 2000),
    "rte": (cross_task.RTE, "test", {"rte/RTE.zip": {"RTE/test.tsv": RTE}}, ['"Rain fell. It was wet.']),
    "rte authors": (cross_task.RTE, "test", {"dataset/RTE/test.tsv": RTE}, ['"Rain fell. It was wet.']),
    "snli": (
        cross_task.SNLI,
        "test",
        {
            "snli/snli_1.0.zip": {
                "__MACOSX/snli_1.0/._snli_1.0_test.jsonl": "junk",
                "snli_1.0/snli_1.0_test.jsonl": lines(
                    {"gold_label": "-", "sentence1": "No.", "sentence2": "Agreement."},
                    {"gold_label": "neutral", "sentence1": "A man runs.", "sentence2": "He is late."},
                ),
            }
        },
        ["A man runs. He is late."],
    ),
    "snli authors": (cross_task.SNLI, "test", {"dataset/snli/test.txt": "B. C.\nA. D.\n"}, ["B. C.", "A. D."]),
}


def from_windows(content):
    if isinstance(content, dict):
        return {name: from_windows(text) for name, text in content.items()}
    return "\ufeff" + content.replace("\n", "\r\n")


@pytest.mark.parametrize("windows", [False, True], ids=["clean", "bom-crlf"])
@pytest.mark.parametrize(("data_set", "split", "files", "expected"), CASES.values(), ids=CASES)
def test_layout(write, data_set, split, files, expected, windows):
    write(from_windows(files) if windows else files)
    assert read(data_set, split) == expected


def test_clinc_labels_follow_the_sorted_intents(write):
    lists = {
        "train": [["set a timer", "timer"], ["my balance", "balance"]],
        "val": [["time this", "timer"]],
        "test": [["how much", "balance"]],
        "oos_train": [["unused", "oos"]],
        "oos_test": [["why is the sky", "oos"]],
    }
    write({"clinc/data_full.json": json.dumps(lists)})
    corpus = get_benchmark("clinc").load()
    assert corpus.classes == ["balance", "timer"]
    assert corpus.splits == {
        "train": Split(["set a timer", "my balance"], [1, 0]),
        "validation": Split(["time this"], [1]),
        "test": Split(["how much"], [0]),
        "clinc_ood": Split(["why is the sky"], None),
    }


def test_imdb_archive_is_shuffled_before_the_cut_and_never_extracted(write, tmp_path):
    members = {f"aclImdb/train/{kind}/{n}_1.txt": f"{kind} {n}".encode() for kind in ("neg", "pos") for n in range(50)}
    members |= {"aclImdb/train/unsup/0_0.txt": b"x", "aclImdb/test/pos/0_9.txt": "café".encode(), "../escape": b"x"}
    write({"imdb/aclImdb_v1.tar.gz": members})
    train, validation = read(sentiment.IMDB, "train"), read(sentiment.IMDB, "validation")
    assert (len(train), len(validation)) == (92, 8)
    assert {label for _, label in validation} == {0, 1}
    assert set(train + validation) == {
        (f"{kind} {n}", int(kind == "pos")) for kind in ("neg", "pos") for n in range(50)
    }
    assert read(sentiment.IMDB, "test") == [("café", 1)]
    assert [path.name for path in tmp_path.rglob("*")] == ["imdb", "aclImdb_v1.tar.gz"]


def test_imdb_merged_file_is_cut_by_position(write):
    write({"imdb/IMDB_Dataset.csv": "review,sentiment\n" + "".join(f"{n},negative\n" for n in range(25002))})
    assert read(sentiment.IMDB, "validation") == [(str(n), 0) for n in range(23000, 25000)]
    assert read(sentiment.IMDB, "test") == [("25000", 0), ("25001", 0)]


def test_newsgroups_come_in_the_order_of_scikit_learn(write, tmp_path):
    from sklearn.datasets import load_files
    from sklearn.utils import shuffle

    posts = {
        f"20news-bydate-train/{group}/{number}": f"From: {group}\n\n\xe9 {number}".encode("latin-1")
        for group in ("comp.graphics", "alt.atheism")
        for number in range(95, 105)
    }
    write({"20newsgroups/20news-bydate.tar.gz": posts} | posts)
    loaded = load_files(tmp_path / "20news-bydate-train", encoding="latin1")
    expected = list(zip(*shuffle(loaded.data, loaded.target, random_state=42), strict=True))
    assert read(cross_task.NEWSGROUPS, "train") == expected[:18]
    assert read(cross_task.NEWSGROUPS, "validation") == expected[18:]


def test_tweets_lose_spam_and_merge_the_abusive_classes(write):
    kinds = {"normal": 50, "spam": 9, "abusive": 25, "hateful": 25}
    rows = "".join(f'"{kind} {n}\t{kind}\t3\n' for kind, count in kinds.items() for n in range(count))
    write({"twitter/hatespeech_text_label_vote.csv": rows})
    splits = [read(toxicity.TWITTER, split) for split in ("train", "validation", "test")]
    assert [len(split) for split in splits] == [81, 9, 10]
    assert all({label for _, label in split} == {0, 1} for split in splits)
    rows = {row for split in splits for row in split}
    assert len(rows) == 100
    assert {(text.split()[0], label) for text, label in rows} == {('"normal', 0), ('"abusive', 1), ('"hateful', 1)}


def test_kaggle_comments_give_a_tenth_to_validation(write):
    write(
        {"jigsaw/train.csv": "id,comment_text,toxic,threat\n" + "".join(f"i{n},c{n},{n // 10},0\n" for n in range(20))}
    )
    train, validation = read(toxicity.JIGSAW, "train"), read(toxicity.JIGSAW, "validation")
    assert (len(train), len(validation)) == (18, 2)
    assert set(train + validation) == {(f"c{n}", n // 10) for n in range(20)}


def test_agnews_release_gives_a_thousand_of_each_class_to_validation(write):
    write({"agnews/train.csv": "".join(f'"{label}","t{n}","d"\n' for label in (1, 2) for n in range(1003))})
    train, validation = read(news.AGNEWS, "train"), read(news.AGNEWS, "validation")
    assert sorted(label for _, label in train) == [0, 0, 0, 1, 1, 1]
    assert len(validation) == 2000
    assert len(set(train + validation)) == 2006


def test_news_articles_of_other_topics_are_ood(write):
    articles = [
        {"category": category, "headline": category, "short_description": f"no. {n}", "date": "2017-01-01"}
        for category in ("TRAVEL", "FOOD")
        for n in range(50)
    ]
    write({"news_category/News_Category_Dataset_v3.json": lines(*articles)})
    corpus = get_benchmark("news_category").load()
    assert sorted(corpus.train.texts + corpus.validation.texts + corpus.test.texts) == sorted(
        f"TRAVEL no. {n}" for n in range(50)
    )
    assert set(corpus.train.labels) == {3}
    ood = corpus.ood["news_category_ood"]
    assert {text.split()[0] for text in ood.texts} == {"FOOD"}
    assert len(corpus.test) + len(ood) == 10
    assert corpus.departures[0] == "news_category splits are rebuilt, not the paper's rows"


@pytest.mark.parametrize(
    ("data_set", "name", "content", "message"),
    [
        (sentiment.SST2, "sst2/stsa.binary.test", "1 good\n\n7 odd\n", "row 3: the label '7' is not"),
        (sentiment.SST2, "sst2/stsa.binary.test", "1 good\n0", "row 2: expected a label, a space and a text"),
        (sentiment.SST2, "sst2/stsa.binary.test", b"1 good\n0 caf\xe9\n", "row 2: not UTF-8"),
        (sentiment.SST2, "sst2/stsa.binary.test", "", "no texts"),
        (
            intents.ROSTD,
            "rostd/test.tsv",
            ROSTD + "weather/find\tRa",
            "row 4: expected 4 tab-separated fields, found 2",
        ),
        (intents.CLINC, "clinc/data_full.json", '{"test": [\n["a", "b"],\n["c', "row 3: broken JSON"),
        (intents.CLINC, "clinc/data_full.json", '{"test": [["a", "b"], [1]]}', "row 2 of 'test': expected a text"),
        (intents.CLINC, "clinc/data_full.json", "[]", "a list under 'test'"),
        (toxicity.JIGSAW, "jigsaw/test.jsonl", '{"text": "a", "label": 0}\n{"te', "row 2: broken JSON"),
        (toxicity.JIGSAW, "jigsaw/test.jsonl", '{"text": null}\n', "row 1: expected an object with a string"),
        (toxicity.JIGSAW, "jigsaw/test.jsonl", '{"text": "a"}\n', "row 1: the label is missing"),
        (news.AGNEWS, "agnews/test.csv", '"1","a","b\nc"\n"0","a","b"\n', "row 3: the label '0' is none of"),
        (news.AGNEWS, "agnews/test.csv", '"1","a","b"\n"2","a","cut', "row 2: not valid CSV"),
        (news.AGNEWS, "agnews/test.csv", '"1","a"\n', "row 1: expected 3 fields, found 2"),
        (news.NEWS_CATEGORY, "news_category/test.csv", "x\ta\n", "row 1: the label 'x' is not a number"),
        (sentiment.IMDB, "imdb/IMDB_Dataset.csv", "text,sentiment\n", "row 1: the header has no column 'review'"),
        (sentiment.IMDB, "imdb/test.jsonl.gz", gzip.compress(b"{}" * 99, mtime=0)[:-9], "cannot be unpacked"),
        (sentiment.IMDB, "imdb/aclImdb_v1.tar.gz", b"<html>", "cannot be unpacked"),
        (cross_task.RTE, "rte/RTE.zip", b"<html>", "cannot be unpacked"),
        (cross_task.RTE, "rte/RTE.zip", {"RTE/dev.tsv": RTE}, "holds no RTE/test.tsv"),
    ],
)
def test_a_damaged_file_is_named_with_row_and_cause(write, tmp_path, data_set, name, content, message):
    write({name: content})
    with pytest.raises(UserError) as caught:
        read(data_set, "test")
    assert str(tmp_path / name) in str(caught.value)
    assert message in str(caught.value)
