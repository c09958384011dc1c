"""An encoder of your own: TF-IDF of the words that the training texts have."""

import json

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.preprocessing import normalize

from lightning_ood.encoders import Encoder


class Words(Encoder):
    """`weights` gives the weight of each word that is counted."""

    views = ("words",)

    def __init__(self, weights):
        self.weights = weights
        self.counter = CountVectorizer(vocabulary=list(weights))

    @classmethod
    def learnt_from(cls, texts):
        tfidf = TfidfVectorizer(max_features=300).fit(texts)
        return cls(dict(zip(tfidf.get_feature_names_out(), tfidf.idf_.tolist(), strict=True)))

    def encode(self, texts):
        return {"words": normalize(self.counter.transform(texts).toarray() * np.array(list(self.weights.values())))}

    def save(self, folder):
        (folder / "weights.json").write_text(json.dumps(self.weights))

    @classmethod
    def load(cls, folder):
        return cls(json.loads((folder / "weights.json").read_text()))
