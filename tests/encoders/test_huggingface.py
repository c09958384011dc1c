import math
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from random import Random

import pytest
import torch
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from lightning_ood import Guard, tensors
from lightning_ood.encoders import passes
from lightning_ood.encoders.batches import HEADS
from lightning_ood.encoders.cache import CachedEncoder
from lightning_ood.encoders.huggingface import DropoutPasses, HuggingFaceEncoder
from lightning_ood.encoders.language import CausalModel
from lightning_ood.encoders.placement import Placement
from lightning_ood.encoders.pooling import POOLINGS
from lightning_ood.errors import UserError
from lightning_ood.files import cache_dir
from tests.tiny import CORPUS, MINILM

TEXTS = [*CORPUS.test.texts[:12], "", "my <pad> order", "where is it " * 200, CORPUS.test.texts[3], "注文 📦"]
OUTPUTS = ["logits", *POOLINGS]
HERE = Placement()


def plain_copy(encoder, folder):
    plain = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3, attn_implementation="eager")
    plain.load_state_dict(encoder.model.state_dict())
    return plain


def one_at_a_time(model, tokens):
    """Hugging Face's own output for each text alone, pooled as the paper says."""
    rows = []
    for ids in tokens:
        output = model(input_ids=torch.tensor([ids]), output_hidden_states=True)
        states = output.get("hidden_states") or output.encoder_hidden_states
        means = [layer[0].mean(0) for layer in states]
        pooled = [states[-1][0, 0], means[-1], (means[1] + means[-1]) / 2, sum(means[1:]) / (len(means) - 1)]
        rows.append([output.logits[0], *pooled])
    names = ["logits", "last_cls", "last_avg", "first_last_avg", "avg_avg"]
    return {name: torch.stack(column) for name, column in zip(names, zip(*rows, strict=True), strict=True)}


@pytest.mark.parametrize(
    ("kind", "as_on_a_gpu"),
    [*product([*HEADS, MINILM], [False, True]), *product(["distilbert", "mpnet", "electra", "bart"], [False])],
    indirect=["as_on_a_gpu"],
)
@pytest.mark.slow
def test_features_are_those_of_each_text_alone_whatever_its_batch(backbone, kind, as_on_a_gpu):
    folder = kind if kind == MINILM else backbone(kind)
    encoder = HuggingFaceEncoder(folder, 3)
    assert encoder.packs == (kind in ("bert", "roberta", "xlm-roberta", MINILM))
    tokens = AutoTokenizer.from_pretrained(folder)(TEXTS, truncation=True, max_length=encoder.max_length)["input_ids"]
    expected = one_at_a_time(plain_copy(encoder, folder), tokens)
    for rows in (list(range(len(TEXTS))), [5], [14, 0, 12, 0]):
        found = encoder.values([TEXTS[row] for row in rows], OUTPUTS, HERE)
        torch.testing.assert_close(found, {name: expected[name][rows] for name in OUTPUTS}, atol=2e-5, rtol=0)
    for name in OUTPUTS:  # Each alone leaves out other work.
        torch.testing.assert_close(encoder.values(TEXTS, [name], HERE), {name: expected[name]}, atol=2e-5, rtol=0)


@pytest.mark.parametrize("kind", [*HEADS, pytest.param(MINILM, marks=pytest.mark.slow)])
def test_a_serving_encoder_gives_hugging_faces_results_in_any_thread_and_can_be_saved(backbone, kind, tmp_path):
    folder = kind if kind == MINILM else backbone(kind)
    encoder = HuggingFaceEncoder(folder, 3)
    expected = one_at_a_time(plain_copy(encoder, folder), encoder.tokenize(TEXTS))
    encoder.serve_on(torch.device("cpu"))
    assert encoder.runs_concurrently(HERE)
    batches = [list(range(len(TEXTS))), [5], [14, 0, 12, 0], [13]] * 3
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda rows: encoder.values([TEXTS[row] for row in rows], OUTPUTS, HERE), batches)
    for rows, found in zip(batches, results, strict=True):
        torch.testing.assert_close(found, {name: expected[name][rows] for name in OUTPUTS}, atol=2e-5, rtol=0)
    again = HuggingFaceEncoder.load(tmp_path, **encoder.save(tmp_path))
    torch.testing.assert_close(again.values(TEXTS, OUTPUTS, HERE), expected, atol=2e-5, rtol=0)


def test_a_pass_keeps_no_earlier_blocks_output_and_ends_on_first_tokens_if_it_can(backbone):
    encoder, alive, widths = HuggingFaceEncoder(backbone()), [], []
    outputs = weakref.WeakSet()

    def note(block, args, states):
        outputs.add(states.untyped_storage())
        alive.append(len(outputs))
        widths.append(states.shape[1])

    for block in encoder.model.base_model.encoder.layer:
        block.register_forward_hook(note)
    tokens = sum(map(len, encoder.tokenize(TEXTS[:5])))
    encoder.values(TEXTS[:5], OUTPUTS, HERE)
    encoder.values(TEXTS[:5], ["logits", "last_cls"], HERE)
    assert alive == [1, 2, 2] * 2  # The block's input and its output.
    assert widths == [tokens] * 5 + [5]


@pytest.mark.parametrize(
    ("kind", "as_on_a_gpu"), [("roberta", False), ("roberta", True), ("distilbert", False)], indirect=["as_on_a_gpu"]
)
@pytest.mark.slow
def test_compiled_blocks_give_the_plain_output_and_serve_batches_of_any_size(backbone, monkeypatch, kind, as_on_a_gpu):
    """Dynamo traces as it would for a user, and the slow generation of code is left out."""
    graphs = []
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(1) or graph))
    encoder = HuggingFaceEncoder(backbone(kind, dropout=0.0), 3)
    plain, tokens = plain_copy(encoder, backbone(kind, dropout=0.0)), encoder.tokenize(TEXTS)
    torch.compiler.reset()
    encoder.compile_blocks()
    counts = []
    for rows in (tokens[:3], tokens[:4], tokens[4:9], tokens):
        torch.testing.assert_close(encoder(rows, OUTPUTS), one_at_a_time(plain, rows), atol=2e-5, rtol=0)
        counts.append(len(graphs))
    assert 0 < counts[1] == counts[-1]
    assert encoder.model.state_dict().keys() == plain.state_dict().keys()


def test_bf16_stays_near_the_plain_output(backbone):
    encoder = HuggingFaceEncoder(backbone(), 3)
    expected = one_at_a_time(plain_copy(encoder, backbone()), encoder.tokenize(TEXTS))
    found = encoder.values(TEXTS, OUTPUTS, Placement(precision="bfloat16"))
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0)
    assert (found["last_cls"] - expected["last_cls"]).abs().max() > 1e-4


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="only Linux lists a process's mapped files")
def test_large_and_stored_features_are_memory_mapped(backbone, monkeypatch):
    def mapped_file(tensor):
        for line in Path("/proc/self/maps").read_text().splitlines():
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            if start <= tensor.data_ptr() < end:
                return str(cache_dir()) in line
        return None

    encoder = HuggingFaceEncoder(backbone())
    expected = encoder.values(TEXTS, POOLINGS, HERE)
    monkeypatch.setattr(tensors, "_MAPPED_BYTES", 100)
    monkeypatch.setattr(passes, "_ROUND_TEXTS", 3)
    fresh, stored = (CachedEncoder(encoder).values(TEXTS, POOLINGS, HERE) for _ in range(2))
    torch.testing.assert_close([fresh, stored], [expected, expected])
    assert [mapped_file(values["last_cls"]) for values in (expected, fresh, stored)] == [False, True, True]
    assert [path.name for path in cache_dir().iterdir()] == ["features"]


@pytest.mark.parametrize("kind", HEADS)
def test_packed_training_has_the_gradients_of_padded_training_and_no_padding(backbone, kind):
    folder = backbone(kind, dropout=0.0)
    encoder = HuggingFaceEncoder(folder, 3)
    plain, tokens, shapes = plain_copy(encoder, folder), encoder.tokenize(TEXTS), []
    encoder.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: shapes.append(ids[0].shape))
    encoder(tokens, ["logits"])["logits"].square().sum().backward()
    batch = encoder.tokenizer(TEXTS, padding=True, truncation=True, max_length=encoder.max_length, return_tensors="pt")
    plain(**batch).logits.square().sum().backward()
    assert shapes == [(1, sum(map(len, tokens)))]
    for ours, theirs in zip(encoder.model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=2e-4, rtol=1e-4)
    torch.testing.assert_close(encoder.model(**batch).logits, plain(**batch).logits)  # Ordinary calls still work.


@pytest.mark.parametrize(("kind", "limit"), [("bert", 66), ("roberta", 64), ("mpnet", 64)])
def test_long_texts_are_cut_at_what_the_model_takes(backbone, kind, limit):
    assert len(HuggingFaceEncoder(backbone(kind)).tokenize([TEXTS[14]])[0]) == limit
    assert len(HuggingFaceEncoder(backbone(kind), max_length=10).tokenize([TEXTS[14]])[0]) == 10


def test_a_pass_leaves_the_mode_and_the_random_state_alone(backbone):
    encoder = HuggingFaceEncoder(backbone())
    encoder.model.classifier.eval()
    modes, state = [layer.training for layer in encoder.modules()], torch.get_rng_state()
    encoder.values(TEXTS, ["logits"], HERE)
    DropoutPasses(encoder).values(TEXTS, ["passes2"], HERE)
    assert [layer.training for layer in encoder.modules()] == modes
    assert torch.equal(torch.get_rng_state(), state)


def test_dropout_passes_differ_repeat_and_vanish_without_dropout(backbone):
    source = DropoutPasses(HuggingFaceEncoder(backbone()).eval())
    five = source.values(TEXTS, ["passes5"], HERE)["passes5"]
    assert five.shape == (len(TEXTS), 5, 2)
    assert (five.std(1) > 1e-4).all()
    assert torch.equal(source.values(TEXTS, ["passes2"], HERE)["passes2"], five[:, :2])
    still = HuggingFaceEncoder(backbone(dropout=0.0))
    expected = still.values(TEXTS, ["logits"], HERE)["logits"]
    torch.testing.assert_close(DropoutPasses(still).values(TEXTS, ["passes2"], HERE)["passes2"][:, 1], expected)


def encodes(encoder, texts=TEXTS, outputs=("last_cls",), placement=HERE):
    """Whether the cache had to run the model. The features must be right either way."""
    expected, calls = encoder.values(texts, outputs, placement), []
    with encoder.register_forward_hook(lambda *_: calls.append(1)):
        torch.testing.assert_close(CachedEncoder(encoder).values(texts, outputs, placement), expected)
    return bool(calls)


def test_the_cache_is_keyed_by_all_that_shapes_features_and_nothing_else(backbone, tmp_path):
    assert encodes(HuggingFaceEncoder(backbone()))
    copy = shutil.copytree(backbone(), tmp_path / "copy")
    assert not encodes(HuggingFaceEncoder(str(copy), num_classes=7))
    assert encodes(HuggingFaceEncoder(backbone(seed=1)))
    assert encodes(HuggingFaceEncoder(backbone(), max_length=12))
    assert encodes(HuggingFaceEncoder(backbone()), texts=TEXTS[::-1])
    assert encodes(HuggingFaceEncoder(backbone()), outputs=["last_cls", "avg_avg"])
    assert encodes(HuggingFaceEncoder(backbone()), placement=Placement(precision="bfloat16"))
    rules = copy / "tokenizer.json"
    rules.write_text(rules.read_text().replace('"order"', '"ordure"'))
    assert encodes(HuggingFaceEncoder(str(copy)))


def test_a_pooler_drawn_at_random_does_not_change_the_key(backbone, tmp_path):
    copy = shutil.copytree(backbone("bert"), tmp_path / "copy")
    AutoModel.from_pretrained(copy, add_pooling_layer=False).save_pretrained(copy)
    assert encodes(HuggingFaceEncoder(str(copy)))
    assert not encodes(HuggingFaceEncoder(str(copy)))


def test_a_damaged_or_unwritable_cache_costs_only_time(backbone, tmp_path, monkeypatch):
    encoder = HuggingFaceEncoder(backbone())
    encodes(encoder)
    [path] = cache_dir().glob("features/*")
    path.write_bytes(path.read_bytes()[:100])
    assert encodes(encoder)
    assert not encodes(encoder)
    monkeypatch.setenv("LIGHTNING_OOD_CACHE", str(path))
    assert encodes(encoder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "Cannot load the model"),
        (lambda folder: (folder / "config.json").unlink(), "Cannot load the model"),
        (
            lambda folder: AutoModel.from_pretrained(folder, num_hidden_layers=5).config.save_pretrained(folder),
            "weights",
        ),
    ],
)
def test_a_folder_that_lacks_something_is_refused(backbone, tmp_path, damage, message):
    damage(Path(shutil.copytree(backbone(), tmp_path / "copy")))
    with pytest.raises(UserError, match=message):
        HuggingFaceEncoder(str(tmp_path / "copy"))


def test_encoders_and_language_models_are_not_mistaken_for_each_other(backbone):
    with pytest.raises(UserError, match="not a causal language model"):
        CausalModel(backbone())


def test_each_loss_is_the_language_models_own(backbone):
    model, plain = CausalModel(backbone("gpt2")), AutoModelForCausalLM.from_pretrained(backbone("gpt2"))
    texts, sizes = [*TEXTS, "order", *[f"{word} it " * 40 for word in CORPUS.train.texts[:30]]], []
    model.model.lm_head.register_forward_hook(lambda _, __, logits: sizes.append(logits.shape[:2].numel()))
    found = model.values(texts, ["loss"], HERE)["loss"]
    assert max(sizes) <= 1024 < sum(sizes)
    for text, loss in zip(texts, found, strict=True):
        ids = torch.tensor([[*model.tokenizer(text)["input_ids"], 2][:66]])
        expected = plain(ids, labels=ids).loss.item() if text else math.log(plain.config.vocab_size)
        assert loss.item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", ["roberta", MINILM])
@pytest.mark.slow
def test_a_very_long_text_gives_the_tokens_of_the_whole_from_a_small_part(backbone, monkeypatch, kind, side):
    encoder = HuggingFaceEncoder(kind if kind == MINILM else backbone(kind), max_length=40)
    encoder.tokenizer.truncation_side = side
    random, pieces = (
        Random(0),
        [*CORPUS.train.texts[:20], " " * 900, "x" * 99, "y" * 101, "注文", "e\u0301", "\u200b" * 300],
    )
    texts = ["".join(random.choices(pieces, k=random.randrange(1, 200))) for _ in range(100)] + [" " * 50_000 + "order"]
    whole = encoder.tokenizer(texts, truncation=True, max_length=40)["input_ids"]
    assert encoder.tokenize(texts) == whole
    assert encoder.lengths(texts) == [min(len(row), 41) for row in encoder.tokenizer(texts)["input_ids"]]

    read, ids = [], HuggingFaceEncoder._ids
    monkeypatch.setattr(
        HuggingFaceEncoder, "_ids", lambda self, given, length: read.extend(given) or ids(self, given, length)
    )
    encoder.tokenize(["where is my order? " * 100_000])
    assert sum(map(len, read)) < 3000


@pytest.mark.skipif(torch.__version__ < "2.9", reason="these settings came with torch 2.9")
def test_torchs_newer_settings_for_fewer_digits_are_heeded(backbone, frozen_guard):
    expected = [each.ood_score for each in frozen_guard.predict(TEXTS[:5])]
    assert encodes(HuggingFaceEncoder(backbone()))
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    try:
        assert tensors.product_precision(HERE.device) == "medium"
        assert encodes(HuggingFaceEncoder(backbone()))
        assert [each.ood_score for each in frozen_guard.predict(TEXTS[:5])] == pytest.approx(expected, abs=0.5)
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = "none"


def test_torchs_older_setting_for_fewer_digits_is_heeded():
    code = "import torch, lightning_ood.tensors as t; torch.set_float32_matmul_precision('high');"
    code += "print(*(t.product_precision(torch.device(name)) for name in ('cpu', 'cuda')))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["high", "high"]


def test_a_tokenizer_that_is_only_a_sentencepiece_model_loads(backbone, tmp_path):
    """As DeBERTa-v3's is."""
    folder = Path(shutil.copytree(backbone("deberta-v2"), tmp_path / "model", ignore=shutil.ignore_patterns("token*")))
    (folder / "tokenizer_config.json").write_text('{"do_lower_case": false, "vocab_type": "spm"}')
    special = {"pad": "[PAD]", "bos": "[CLS]", "eos": "[SEP]", "unk": "[UNK]"}
    options = {f"{name}_id": number for number, name in enumerate(special)}
    options |= {f"{name}_piece": piece for name, piece in special.items()}
    with (folder / "spm.model").open("wb") as file:
        sentences = iter(CORPUS.train.texts)
        SentencePieceTrainer.train(sentence_iterator=sentences, model_writer=file, vocab_size=300, **options)
    pieces = SentencePieceProcessor(str(folder / "spm.model")).encode(TEXTS[0])
    assert HuggingFaceEncoder(str(folder)).tokenize(TEXTS[:1]) == [[1, *pieces, 2]]
    guard = Guard.fit(CORPUS.train.texts, CORPUS.train.labels, backbone=folder, epochs=1)
    guard.save(tmp_path / "guard")
    assert Guard.load(tmp_path / "guard").predict(TEXTS) == guard.predict(TEXTS)


@pytest.mark.parametrize("kind", ["roberta", "distilbert"])
def test_the_length_view_is_the_log_of_the_tokens_that_are_read(backbone, kind):
    source = CachedEncoder(HuggingFaceEncoder(backbone(kind), max_length=9))
    found = source.values(["my order", "a " * 50, "order"], ["log_length", "last_cls"], HERE)
    torch.testing.assert_close(found["log_length"], torch.tensor([[4.0], [9.0], [3.0]]).log())
