"""A transformer that reads both sentences at once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel

from lightning_ood.encoding.encoder import is_causal
from lightning_ood.encoding.layouts import padded
from lightning_ood.encoding.pair_models import PretrainedPairModel, length_groups, packed, ungrouped, unpacked
from lightning_ood.encoding.passes import Tokens
from lightning_ood.encoding.pretrained import load_config
from lightning_ood.errors import UserError
from lightning_ood.texts import Pair


class CrossEncoder(PretrainedPairModel):
    """The logit of a paraphrase, from one linear layer on the first token, or for BART on the decoder's last."""

    def __init__(self, backbone: str, max_length: int, **options: Any) -> None:
        config = load_config(backbone)
        if is_causal(config) or (config.is_encoder_decoder and config.model_type != "bart"):
            raise UserError(f"{backbone} cannot classify pairs. Choose an encoder such as FacebookAI/roberta-base.")
        super().__init__(backbone, AutoModel, config, max_length, **options)
        if getattr(self.model, "pooler", None) is not None:
            self.model.pooler = None  # DDP refuses weights that get no gradient.
        self.head = nn.Linear(config.hidden_size, 1)

    def rows(self, pairs: Sequence[Pair]) -> Tokens:
        segmented = getattr(self.model.config, "type_vocab_size", 0) > 1
        encoded = zip(*self.joined(pairs, self.max_length), strict=True)
        return [packed(ids, segments if segmented else []) for ids, segments in encoded]

    def forward(self, tokens: Tokens) -> Tensor:
        joined, segments = unpacked(tokens)
        config, device = self.model.config, self.model.device

        def compute(rows: list[int]) -> Tensor:
            ids, mask = padded([joined[row] for row in rows], config.pad_token_id, device)
            inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": mask}
            if segments[0]:
                inputs["token_type_ids"] = padded([segments[row] for row in rows], 0, device)[0]
            if config.is_encoder_decoder:
                inputs |= {"decoder_input_ids": ids, "use_cache": False}
            states: Tensor = self.model(**inputs).last_hidden_state
            if config.is_encoder_decoder:
                return states[torch.arange(len(rows), device=device), mask.sum(1) - 1]
            return states[:, 0]

        groups = length_groups(joined, device)
        logits: Tensor = self.head(ungrouped(list(map(compute, groups)), groups))
        return logits[:, 0].float()
