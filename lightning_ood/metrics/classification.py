"""How well texts are labelled."""

from torch import Tensor


def classification_metrics(predictions: Tensor, labels: Tensor) -> dict[str, float]:
    """Accuracy, and F1 averaged over the classes that occur as a label or as a prediction."""
    from sklearn.metrics import accuracy_score, f1_score

    truth, predicted = labels.cpu().numpy(), predictions.cpu().numpy()
    return {
        "accuracy": float(accuracy_score(truth, predicted)),
        "macro_f1": float(f1_score(truth, predicted, average="macro")),
    }
