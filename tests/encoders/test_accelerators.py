"""What an accelerator would meet, shown without one: on the `meta` device, or with a part of the device faked."""

import pickle
from collections import Counter

import huggingface_hub
import pytest
import torch
from pytorch_lightning import Trainer
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification, AutoTokenizer

from lightning_ood import Guard
from lightning_ood.cli import main
from lightning_ood.data import BenchmarkData, PairData
from lightning_ood.encoders.huggingface import DropoutPasses, HuggingFaceEncoder
from lightning_ood.encoders.placement import Placement
from lightning_ood.encoders.pooling import POOLINGS
from lightning_ood.encoders.pretrained import Pretrained
from lightning_ood.modules import Classifier, Generator, LanguageModel, PairClassifier
from lightning_ood.paraphrase import Predictor
from tests import tiny

META = torch.device("meta")
ALONE = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_model_summary": False}


@pytest.fixture
def offline_cuda(monkeypatch):
    """Transformers takes every model for one on an H100, and cannot reach the Hub."""
    repositories = pytest.importorskip("kernels._internals.layer.repos", reason="only `kernels` would fetch anything")
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_device_type", lambda *_: "cuda")
    monkeypatch.setattr(repositories, "_find_capability", lambda *_, **__: 90)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("kind", ["bart", "mpnet", "distilbert", "modernbert"])
@pytest.mark.slow
def test_classifiers_and_their_guards_fetch_no_kernels(offline_cuda, fit, backbone, tmp_path, kind):
    fit(tmp_path, "--trainer.max_epochs=1", model=backbone(kind))
    scored = tiny.scores(tmp_path, "test")
    served = [each.ood_score for each in Guard.load(tmp_path).predict(scored["text"])]
    assert served == pytest.approx(scored["ood_score"], abs=1e-3)


def test_a_language_model_fetches_no_kernels(offline_cuda, fit, backbone, tmp_path):
    assert "ppl" in fit(tmp_path, "--trainer.max_epochs=1", model=backbone("gpt2"), overlays=["gpt2"])["detectors"]


def test_gapx_and_its_predictor_fetch_no_kernels(offline_cuda, pair_args, backbone, tmp_path):
    settings = [f"--run_dir={tmp_path}", f"--classifier.backbone={backbone('modernbert')}", "--trainer.max_epochs=1"]
    assert main(pair_args("fit", *settings)) == 0
    [judgement] = Predictor.load(tmp_path).predict([tiny.FRESH[:2]])
    assert judgement.prediction in (0, 1)


class Operations(TorchDispatchMode):
    """Counts what is dispatched. Reading a value from the `meta` device, for which a GPU would wait, gives False."""

    def __init__(self):
        super().__init__()
        self.counts, self.waits = Counter(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func] += 1
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            self.waits += 1
            return False
        return func(*args, **kwargs or {})


def our_step(module, data):
    module.to(META).trainer = Trainer(**ALONE, enable_progress_bar=False)
    batch = next(iter(data.train_dataloader()))
    with Operations() as operations:
        module.batch_loss(batch | {"labels": batch["labels"].to(META)}).backward()
    return operations, batch


def padded_step(auto_class, folder, inputs, **options):
    model = auto_class.from_pretrained(folder, use_kernels=False, **options).to(META).train()
    with Operations() as operations:
        model(**{name: values.to(META) for name, values in inputs.items()}).loss.backward()
    return operations


def padded(folder, *texts):
    return dict(AutoTokenizer.from_pretrained(folder)(*map(list, texts), padding=True, return_tensors="pt"))


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """A tiny model with the depth of a base model, on which the number of operations depends."""

    def folder(kind):
        layers = {"encoder_layers": 6, "decoder_layers": 6} if kind == "bart" else {"num_hidden_layers": 12}
        tiny.save_model(path := tmp_path_factory.mktemp(kind), kind, dropout=0.1, seed=0, **layers)
        return str(path)

    return folder


@pytest.mark.parametrize("kind", ["roberta", "bert", "distilbert", "mpnet"])
@pytest.mark.slow
def test_a_classifiers_step_has_no_more_operations_than_a_padded_one(deep, kind):
    data, folder = BenchmarkData("quickstart"), deep(kind)
    ours, batch = our_step(Classifier(data.classes, folder), data)
    inputs = padded(folder, batch["texts"]) | {"labels": batch["labels"]}
    theirs = padded_step(AutoModelForSequenceClassification, folder, inputs, num_labels=len(data.classes))
    assert ours.counts.total() <= 1.1 * theirs.counts.total()
    assert ours.waits <= (0 if kind in ("roberta", "bert") else theirs.waits)


def test_a_language_models_step_has_no_more_operations_than_a_padded_one(deep):
    ours, batch = our_step(LanguageModel(folder := deep("gpt2")), BenchmarkData("quickstart"))
    inputs = padded(folder, batch["texts"])
    theirs = padded_step(AutoModelForCausalLM, folder, inputs | {"labels": inputs["input_ids"]})
    assert ours.counts.total() <= 1.1 * theirs.counts.total()
    assert ours.waits <= theirs.waits


@pytest.mark.slow
def test_a_generators_step_has_no_more_operations_than_a_padded_one(deep):
    ours, batch = our_step(Generator("positive", folder := deep("bart")), PairData("questions"))
    sources, targets = (padded(folder, side) for side in zip(*batch["pairs"], strict=True))
    theirs = padded_step(AutoModelForSeq2SeqLM, folder, sources | {"labels": targets["input_ids"]})
    assert ours.counts.total() <= 1.1 * theirs.counts.total()
    assert ours.waits <= theirs.waits


@pytest.mark.slow
def test_a_pair_classifiers_step_has_no_more_operations_than_a_padded_one(deep):
    ours, batch = our_step(PairClassifier(folder := deep("roberta")), PairData("questions"))
    inputs = padded(folder, *zip(*batch["pairs"], strict=True)) | {"labels": batch["labels"]}
    theirs = padded_step(AutoModelForSequenceClassification, folder, inputs)
    assert ours.counts.total() <= 1.1 * theirs.counts.total()
    assert ours.waits <= theirs.waits


def test_an_encoded_batch_never_waits_for_the_device(backbone):
    encoder = HuggingFaceEncoder(backbone()).to(META).eval()
    with Operations() as operations, torch.no_grad():
        assert encoder(encoder.tokenize(tiny.FRESH), ["logits", *POOLINGS])["avg_avg"].shape == (100, 16)
    assert operations.waits == 0


@pytest.mark.parametrize("pairs", [False, True])
def test_steps_neither_tokenise_nor_read_the_loss_nor_hold_old_gradients(backbone, monkeypatch, pairs):
    data = PairData("questions") if pairs else BenchmarkData("quickstart")
    module = (
        Generator("positive", backbone("bart"), both_orders=True) if pairs else Classifier(data.classes, backbone())
    )
    events = []

    def note(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: events.append((name, module.global_step)) or original(*args))

    note(Pretrained, "_ids")
    note(torch.Tensor, "item")
    module.network.register_forward_pre_hook(
        lambda network, _: events.extend(("gradient", 1) for each in network.parameters() if each.grad is not None)
    )
    Trainer(**ALONE, max_steps=6, limit_val_batches=0).fit(module, datamodule=data)
    assert {name for name, step in events if step == 0} == {"_ids", "item"}
    assert not [name for name, step in events if 0 < step < 6]


def test_cudnns_attention_is_off_in_steps_and_passes_and_on_again_afterwards(backbone):
    data, enabled = BenchmarkData("quickstart"), []
    module = Classifier(data.classes, backbone())
    module.network.register_forward_pre_hook(lambda *_: enabled.append(torch.backends.cuda.cudnn_sdp_enabled()))
    Trainer(**ALONE, max_epochs=1, limit_train_batches=1, limit_val_batches=1, num_sanity_val_steps=0).fit(module, data)
    assert enabled == [False, False]
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("kind", ["bert", "roberta", "xlm-roberta"])
def test_a_padded_step_has_transformers_own_gradients_and_dropout(backbone, as_on_a_gpu, kind):
    encoder = pickle.loads(pickle.dumps(HuggingFaceEncoder(backbone(kind))))  # As `ddp_spawn` sends it.
    plain = AutoModelForSequenceClassification.from_pretrained(backbone(kind)).train()
    plain.load_state_dict(encoder.model.state_dict())
    torch.manual_seed(0)
    encoder(encoder.tokenize(tiny.FRESH), ["logits"])["logits"].square().sum().backward()
    torch.manual_seed(0)
    plain(**padded(backbone(kind), tiny.FRESH)).logits.square().sum().backward()
    for ours, theirs in zip(encoder.model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=2e-4, rtol=1e-4)


def test_validation_is_not_cut_into_training_batches(backbone):
    data, sizes = BenchmarkData("quickstart", batch_size=2), []
    module = Classifier(data.classes, backbone())
    module.network.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    [found] = Trainer(**ALONE).validate(module, datamodule=data)
    assert len(sizes) < 5
    split = data.corpus.validation
    loss = torch.nn.functional.cross_entropy(module.eval()(split.texts)["logits"], torch.tensor(split.labels))
    assert found["val/loss"] == pytest.approx(loss.item(), abs=1e-5)


@pytest.mark.parametrize("kind", ["roberta", "distilbert", "bart"])
def test_mc_dropout_does_without_what_apples_gpus_lack(backbone, monkeypatch, as_on_a_gpu, kind):
    fused, calls = torch.nn.functional.scaled_dot_product_attention, []

    def as_on_mps(*args, dropout_p=0.0, **options):
        if dropout_p and not torch.is_grad_enabled():
            raise NotImplementedError("scaled_dot_product_attention for MPS does not support dropout.")
        calls.append(1)
        return fused(*args, dropout_p=dropout_p, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", as_on_mps)
    passes = DropoutPasses(HuggingFaceEncoder(backbone(kind))).values(tiny.FRESH, ["passes3"], Placement())["passes3"]
    assert (passes.std(1) > 0).all()
    still = HuggingFaceEncoder(backbone(kind, dropout=0.0))
    passes = DropoutPasses(still).values(tiny.FRESH, ["passes2"], Placement())["passes2"]
    assert not calls
    torch.testing.assert_close(passes[:, 0], still.values(tiny.FRESH, ["logits"], Placement())["logits"])
    assert calls  # Ordinary passes are fused again.
