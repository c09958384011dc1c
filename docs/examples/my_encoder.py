"""An encoder of your own: the character trigrams of a text, hashed into a fixed number of columns."""

from sklearn.feature_extraction.text import HashingVectorizer

from lightning_ood.encoders import Encoder


class Trigrams(Encoder):
    views = ("trigrams",)

    def __init__(self, width=512):
        self.hashing = HashingVectorizer(analyzer="char_wb", ngram_range=(3, 3), n_features=width)

    def encode(self, texts):
        return {"trigrams": self.hashing.transform(texts).toarray()}

    def save(self, folder):
        return {"width": self.hashing.n_features}

    @classmethod
    def load(cls, folder, width):
        return cls(width)
