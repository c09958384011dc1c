"""GAPX's classifier, and the paper's baselines."""

from typing import Any, ClassVar

from lightning_ood.encoding.cross_encoder import CrossEncoder
from lightning_ood.encoding.word_models import CountsCosine, Recurrent
from lightning_ood.errors import UserError
from lightning_ood.modules.pairs import PAPER, PairModule


class PairClassifier(PairModule):
    """Fine-tunes a transformer on the joined pair, under one linear layer.

    Args:
        backbone: A text encoder or a BART model, by its name on huggingface.co or as a folder.
        lr: The learning rate.
        max_length: Tokens kept of a joined pair, special ones included.
    """

    variant = "classifier"
    published: ClassVar = PAPER | {
        "backbone": ("roberta-base", "bert-base-uncased", "bart-base"),
        "lr": (2e-5,),
        "max_length": (80,),
    }
    network: CrossEncoder

    def __init__(self, backbone: str = "FacebookAI/roberta-base", lr: float = 2e-5, max_length: int = 80) -> None:
        super().__init__(backbone, lr)
        self.save_hyperparameters()
        self.hparams.pop("vocabulary", None)  # LightningCLI adds what it links, taken or not.
        self.network = CrossEncoder(backbone, max_length)


class _FromWords(PairModule):
    def __init__(self, lr: float, **sizes: int) -> None:
        super().__init__("", lr)
        for name, size in sizes.items():
            if size < 1:
                raise UserError(f"model.{name} is {size}. Give at least 1.")

    def recipe(self) -> dict[str, Any]:
        return super().recipe() | {"vocabulary": len(self.hparams["vocabulary"])}


class BagOfWords(_FromWords):
    """The cosine of the two sentences' word counts, after one shared dense layer.

    Args:
        vocabulary: The known words. The command takes them from the data.
        lr: The learning rate.
        max_length: Words kept of a sentence.
        width: The dense layer's.
    """

    variant = "bow"

    def __init__(self, vocabulary: list[str], lr: float = 1e-3, max_length: int = 200, width: int = 100) -> None:
        super().__init__(lr, max_length=max_length, width=width)
        self.save_hyperparameters(logger=False)  # The vocabulary is the user's text.
        self.network = CountsCosine(vocabulary, max_length, width)


class BiLSTM(_FromWords):
    """A dense network on the final states of one bidirectional LSTM for the two sentences.

    Args:
        vocabulary: The known words. The command takes them from the data.
        lr: The learning rate.
        max_length: Words kept of a sentence.
        embedding_width: The width of the word vectors, which are learned from scratch.
        width: Units in each direction.
    """

    variant = "bilstm"

    def __init__(
        self,
        vocabulary: list[str],
        lr: float = 1e-3,
        max_length: int = 200,
        embedding_width: int = 300,
        width: int = 256,
    ) -> None:
        super().__init__(lr, max_length=max_length, embedding_width=embedding_width, width=width)
        self.save_hyperparameters(logger=False)  # The vocabulary is the user's text.
        self.network = Recurrent(vocabulary, max_length, embedding_width, width)
