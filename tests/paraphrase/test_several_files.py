import pandas as pd

from lightning_ood.data import PairData


def test_pairs_come_from_all_the_training_files(tmp_path):
    pairs = pd.DataFrame({"text1": [f"a {row}" for row in range(80)], "text2": "b", "label": [0, 1] * 40})
    files = {tmp_path / "a.csv": pairs[:30], tmp_path / "b.csv": pairs[30:], tmp_path / "all.csv": pairs}
    for path, rows in files.items():
        rows.to_csv(path, index=False)
    first, second, both = map(str, files)
    assert PairData(train=[first, second]).corpus == PairData(train=both).corpus
