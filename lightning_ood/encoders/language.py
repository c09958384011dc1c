"""A causal language model as a source of each text's loss."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from lightning_ood.encoders.layouts import padded
from lightning_ood.encoders.passes import Tokens, Values, evaluating, run_pass
from lightning_ood.encoders.placement import Placement
from lightning_ood.encoders.pretrained import Pretrained, load_config
from lightning_ood.errors import UserError


class CausalModel(Pretrained):
    """Texts get an end-of-text token and no start token, so n tokens give n − 1 predictions."""

    def __init__(self, backbone: str, max_length: int = 1024) -> None:
        config = load_config(backbone)
        if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
            raise UserError(f"{backbone} is not a causal language model. Choose one such as openai-community/gpt2.")
        super().__init__(backbone, AutoModelForCausalLM, config, max_length)
        if self.tokenizer.eos_token_id is None:
            raise UserError(f"The tokenizer of {backbone} has no end-of-text token. Give it one and save it again.")

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        return [[*row, self.tokenizer.eos_token_id][: self.max_length] for row in super().tokenize(texts)]

    def forward(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """Return each text's summed loss, with gradients, and its number of predictions."""
        ids, mask = padded(tokens, self.tokenizer.eos_token_id, self.model.device)
        logits = self.model(input_ids=ids, attention_mask=mask, use_cache=False).logits
        # Padding has the id of the end-of-text token, so only the mask tells the two apart.
        targets = ids.masked_fill(mask == 0, -100).roll(-1, dims=1)
        targets[:, -1] = -100
        losses = cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
        return losses.view_as(ids).sum(1), mask.sum(1) - 1

    def values(self, texts: Sequence[str], outputs: Collection[str], placement: Placement, label: str = "") -> Values:
        """Return each text's `total_loss`, and its mean `loss` per token, which is the log of its perplexity.

        An empty text predicts nothing, and gets the `loss` of a uniform guess: the log of the vocabulary size.
        """
        tokens = self.tokenize(texts)
        # Each token has a logit for every word of the vocabulary: with GPT-2, 1,024 tokens take 200 MB.
        budget = 1024 if placement.device.type == "cpu" else 8192
        with evaluating(self, placement):
            values = run_pass(tokens, self._losses, placement, budget, label)
        return {name: values[name] for name in outputs}

    def _losses(self, tokens: Tokens) -> Values:
        total, count = self(tokens)
        mean = torch.where(count > 0, total / count, math.log(self.model.config.vocab_size))
        return {"loss": mean[:, None], "total_loss": total[:, None]}
