import lightning.pytorch as pl  # Or: import pytorch_lightning as pl
import torch
from sklearn.feature_extraction.text import HashingVectorizer
from torch.utils.data import DataLoader

from lightning_ood.callbacks import OODTracker
from lightning_ood.catalogue import get_benchmark


class Mine(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(512, 64), torch.nn.Linear(64, 10)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.head(self.body(batch[0])), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


def extract(module, batch):
    features = module.body(batch[0])
    return {"features": features, "logits": module.head(features), "labels": batch[1]}


def loader(split):
    words = HashingVectorizer(n_features=512, dtype="float32").transform(split.texts).toarray()
    return DataLoader(list(zip(words, split.labels or [0] * len(split), strict=True)), batch_size=20)


pl.seed_everything(0)
data = {name: loader(split) for name, split in get_benchmark("quickstart").load().splits.items()}
familiar = {name: data[name] for name in ("train", "validation", "test")}
tracker = OODTracker(["gnome", "vim"], extract=extract, **familiar, ood={"new": data["new_intents"]})
trainer = pl.Trainer(max_epochs=3, callbacks=[tracker], logger=pl.loggers.CSVLogger("logs"))
trainer.fit(Mine(), data["train"])
print(trainer.callback_metrics["track/new/gnome/auroc"])
