"""How much the GNOME authors' KNN script flatters the detector: python knn_gap.py RUN OOD_SET

It scores test texts by the mean of their k distances, but OOD texts by the largest.
"""

import sys
from pathlib import Path

from safetensors.torch import load_file

from lightning_ood.detectors import KNN
from lightning_ood.metrics import auroc, far95

run, ood_set = sys.argv[1:]
train, test, ood = (
    load_file(Path(run, "features", split, "pre.last_cls.safetensors"))["values"]
    for split in ("train", "test", ood_set)
)
test_scores = KNN().fit(train).score(test)
for distance in ("mean", "kth"):
    ood_scores = KNN(distance=distance).fit(train).score(ood)
    print(f"OOD by {distance}: AUROC {auroc(test_scores, ood_scores):.2%}, FAR95 {far95(test_scores, ood_scores):.2%}")
