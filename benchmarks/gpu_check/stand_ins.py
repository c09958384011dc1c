"""A model with RoBERTa-base's shape and random weights, and random texts. Neither changes how long a step takes."""

from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoModelForSequenceClassification, PreTrainedTokenizerFast, RobertaConfig

from lightning_ood.encoders.loading import quietly

BASE = {"vocab_size": 50265, "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12}
TINY = {"vocab_size": 1000, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}

_SPECIAL = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
_WORDS = [f"w{number}" for number in range(900)]


def save_model(folder: Path, shape: dict[str, int]) -> None:
    vocabulary = {word: number for number, word in enumerate([*_SPECIAL.values(), *_WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)])
    config = RobertaConfig(
        **shape, intermediate_size=4 * shape["hidden_size"], max_position_embeddings=514, type_vocab_size=1
    )
    torch.manual_seed(0)
    with quietly():
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, **_SPECIAL).save_pretrained(folder)
        AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)


def texts(count: int, longest: int) -> list[str]:
    """Of up to `longest` tokens, and mostly of under half as many, as sentences and reviews are."""
    random = np.random.default_rng(0)
    lengths = random.triangular(2, longest // 4, longest - 2, count).astype(int)
    return [" ".join(_WORDS[word] for word in random.integers(len(_WORDS), size=length)) for length in lengths]
