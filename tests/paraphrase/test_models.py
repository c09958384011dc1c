"""The networks for sentence pairs, against Hugging Face's own forward passes."""

from random import Random

import pytest
import torch
from transformers import AutoModel, AutoModelForSeq2SeqLM, AutoTokenizer

from lightning_ood.encoders.pairs import Conditional, CountsCosine, CrossEncoder, Joint, Recurrent
from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError
from lightning_ood.modules import Generator
from tests.tiny import TEXTS

PAIRS = [*zip(TEXTS[:60], TEXTS[100:160], strict=True), ("order", "order <pad> </s> my " * 9), (TEXTS[0], TEXTS[0])]
WORDS = ["order", "my", "the", "i"]


@torch.no_grad()
def their_loss(folder, source, *target, length):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForSeq2SeqLM.from_pretrained(folder)

    def ids(*texts):
        return tokenizer(*texts, truncation=True, max_length=length, return_tensors="pt")["input_ids"]

    return float(model(input_ids=ids(source), labels=ids(*target)).loss), ids(*target).shape[1]


def test_losses_equal_those_of_single_unpadded_pairs(backbone, monkeypatch):
    monkeypatch.setattr("lightning_ood.encoders.pairs._LOGITS", 7 * 404)  # Chunks that end in the middle of a sentence.
    folder = backbone("bart")
    both_orders, joined = (each.values(PAIRS, Placement()) for each in (Conditional(folder, 16), Joint(folder, 32)))
    for row in (0, 1, 2, 60, 61):
        a, b = PAIRS[row]
        mean = (their_loss(folder, a, b, length=16)[0] + their_loss(folder, b, a, length=16)[0]) / 2
        assert both_orders[row] == pytest.approx(mean, abs=1e-5)
        assert joined[row] == pytest.approx(their_loss(folder, "", a, b, length=32)[0], abs=1e-5)


@pytest.mark.parametrize("both_orders", [False, True])
def test_the_training_loss_is_the_mean_over_real_tokens(backbone, monkeypatch, both_orders):
    folder, pairs = backbone("bart", dropout=0.0), PAIRS[58:61]
    monkeypatch.setattr(Generator, "global_batch", lambda self, batch, *shares: shares)
    loss = Generator("negative", folder, both_orders=both_orders).batch_loss({"pairs": pairs})
    theirs = [their_loss(folder, a, b, length=40) for a, b in pairs + [pair[::-1] for pair in pairs] * both_orders]
    assert loss.item() == pytest.approx(sum(each * n for each, n in theirs) / sum(n for _, n in theirs), abs=1e-5)


@pytest.mark.parametrize("kind", ["roberta", "bert", "distilbert", "bart"])
@torch.no_grad()
def test_the_classifier_reads_the_token_of_the_paper(backbone, kind):
    ours = CrossEncoder(backbone(kind), 32)
    tokenizer, theirs = AutoTokenizer.from_pretrained(backbone(kind)), AutoModel.from_pretrained(backbone(kind))
    for pair, value in list(zip(PAIRS, ours.values(PAIRS, Placement()), strict=True))[56:]:
        options = {"truncation": True, "max_length": 32, "return_token_type_ids": kind == "bert"}
        inputs = tokenizer(*pair, **options, return_tensors="pt")
        unshifted = {"decoder_input_ids": inputs["input_ids"]} if kind == "bart" else {}
        states = theirs(**inputs, **unshifted).last_hidden_state[0]
        assert value == pytest.approx(ours.head(states[-1 if kind == "bart" else 0]).item(), abs=1e-5)


@pytest.mark.parametrize("kind", [Conditional, Joint, CrossEncoder, CountsCosine, Recurrent])
def test_values_do_not_depend_on_the_batch(backbone, kind):
    sizes = {CountsCosine: (WORDS, 20, 8), Recurrent: (WORDS, 20, 6, 8)}
    model = kind(*sizes.get(kind, (backbone("bart"), 24)))
    together = model.values(PAIRS, Placement())
    assert together.std() > 1e-3
    for size in (1, 3, 40):
        rows = Random(size).sample(range(len(PAIRS)), size)
        torch.testing.assert_close(model.values([PAIRS[row] for row in rows], Placement()), together[rows])
    assert model.truncated([("order my", "the order"), ("my", "order " * 23), ("order " * 10**5, "my")]) == [0, 1, 1]


def test_the_bag_of_words_is_a_dense_layer_on_counts():
    model = CountsCosine(WORDS, 20, 8)
    counts = torch.tensor([[1.0, 2, 1, 0, 0], [0, 1, 0, 1, 0]])  # The first column counts unknown words.
    first, second = torch.tanh(counts @ model.counts.weight + model.bias)
    expected = model.scale * (first @ second) / (first.norm() * second.norm()) + model.shift
    assert model.values([("My order, order", "the order")], Placement()) == pytest.approx(expected.item(), abs=1e-6)


@pytest.mark.parametrize(("kind", "model"), [(Joint, "roberta"), (CrossEncoder, "gpt2")])
def test_the_wrong_kind_of_backbone(backbone, kind, model):
    with pytest.raises(UserError, match="Choose"):
        kind(backbone(model), 20)
