"""Features from plain transformers, to compare ours with."""

import torch
from transformers import AutoModel, AutoTokenizer


@torch.no_grad()
def mean_states(backbone, texts):
    """The mean of each text's last hidden states, which we call `last_avg`."""
    tokens = AutoTokenizer.from_pretrained(backbone)(list(texts), padding=True, return_tensors="pt")
    states = AutoModel.from_pretrained(backbone)(**tokens).last_hidden_state
    mask = tokens.attention_mask[..., None]
    return ((states * mask).sum(1) / mask.sum(1)).numpy()
