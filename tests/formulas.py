"""The parts of the default detector as the docs give them, in scikit-learn. Each takes train, labels and queries."""

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.covariance import ShrunkCovariance
from sklearn.preprocessing import normalize


def _fitted(train, labels):
    rows, (classes, places) = normalize(train.astype(float)), np.unique(labels, return_inverse=True)
    means = np.stack([rows[places == place].mean(0) for place in range(len(classes))])
    return means, ShrunkCovariance(shrinkage=0.1, assume_centered=True).fit(rows - means[places])


def md(train, labels, queries):
    means, covariance = _fitted(train, labels)
    return np.min([covariance.mahalanobis(normalize(queries.astype(float)) - mean) for mean in means], 0)


def rmd(train, labels, queries):
    return md(train, labels, queries) - md(train, np.zeros(len(train)), queries)


def ratio(train, labels, queries):
    means, covariance = _fitted(train, labels)
    to_the_middle = covariance.mahalanobis(normalize(queries.astype(float)) - means.mean(0))
    return np.log1p(md(train, labels, queries)) - 0.8 * np.log1p(to_the_middle)


def wknn(train, labels, queries):
    means, covariance = _fitted(train, labels)
    root = np.linalg.cholesky(covariance.precision_)
    bank, rows = (normalize((normalize(each.astype(float)) - means.mean(0)) @ root) for each in (train, queries))
    return np.sort(cdist(rows, bank))[:, :3].mean(1)


def nn(train, labels, queries):
    return cdist(normalize(queries.astype(float)), normalize(train.astype(float))).min(1)
