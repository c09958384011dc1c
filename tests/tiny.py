"""Tiny random models, and readers for what a run writes."""

import csv
import json
import os
import re
import struct
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

from lightning_ood.catalogue import get_benchmark

ROOT = Path(__file__).parents[1]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
CORPUS = get_benchmark("quickstart").load()
TEXTS, LABELS = CORPUS.train.texts, [CORPUS.classes[label] for label in CORPUS.train.labels]
FRESH = CORPUS.test.texts[:100]
TEST, TRUTH = CORPUS.test.texts, [CORPUS.classes[label] for label in CORPUS.test.labels]
NEW_INTENTS = CORPUS.ood["new_intents"].texts
DECODERS = ("gpt2", "llama")
FEW_PAIRS = [
    "--data.caps={train: 42, validation: 30, targets: 24}",
    "--trainer.accelerator=cpu",
    "--trainer.logger=false",
    "--trainer.enable_progress_bar=false",
    "--report.enabled=false",
]

torch.set_num_threads(1)  # Threads cost tiny models more than they give.


def save_model(path, kind, dropout, seed, **other_sizes):
    words = Counter(word for text in CORPUS.train.texts for word in re.findall(r"\w+", text.lower()))
    vocabulary = ["<s>", "<pad>", "</s>", "<unk>", *(word for word, _ in words.most_common(400))]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(vocabulary)}, "<unk>"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    if kind not in DECODERS:
        pair = "<s> $A </s> $B:1 </s>:1" if kind == "bert" else "<s> $A </s> </s> $B </s>"
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", pair, [("<s>", 0), ("</s>", 2)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
    if kind == "llama":  # Like most decoders, it has no padding token.
        del special["pad_token"]
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(path)

    ids = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    if kind == "llama":
        ids["pad_token_id"] = None
    if kind == "modernbert":  # It lists its layers' kinds when the config is made.
        ids |= {"cls_token_id": 0, "sep_token_id": 2, "num_hidden_layers": 3}
    config = AutoConfig.for_model(kind, vocab_size=len(vocabulary), **ids)
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "max_position_embeddings": 66}
    sizes |= dict.fromkeys(["intermediate_size", "hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim"], 32)
    sizes |= {
        "embedding_size": 16,
        "pooler_hidden_size": 16,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "decoder_layers": 1,
        "decoder_attention_heads": 2,
        "initializer_range": 0.2,
    }
    sizes["init_std"] = 0.2  # BART's name for it. With its default, a tiny decoder ignores the encoder.
    for name, value in (sizes | other_sizes).items():
        if hasattr(config, name):
            setattr(config, name, value)
    if kind == "roberta":
        config.type_vocab_size = 1
    for name, value in config.to_dict().items():
        if ("dropout" in name or "pdrop" in name) and isinstance(value, float):
            setattr(config, name, dropout)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        (AutoModelForCausalLM if kind in DECODERS else AutoModel).from_config(config).save_pretrained(path)


def save_classifier(path, base, classes, **settings):
    """As if fine-tuned elsewhere: other weights than `base`, and a head whose predictions vary."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = AutoModelForSequenceClassification.from_pretrained(base, id2label=dict(enumerate(classes)), **settings)
        for weights in model.parameters():
            weights += 0.05 * torch.randn_like(weights)
        tokenizer = AutoTokenizer.from_pretrained(base)
        *_, bias = model.parameters()
        bias -= model(**tokenizer(FRESH, padding=True, return_tensors="pt")).logits.mean(0)
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)


def own_cache(path):
    """An environment in which no features are cached yet."""
    return os.environ | {"LIGHTNING_OOD_CACHE": str(path)}


def command(args, **options):
    """Runs the program in a process of its own."""
    line = [sys.executable, "-m", "lightning_ood", *map(str, args)]
    return subprocess.run(line, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=600, **options)


def results(run_dir):
    return json.loads((Path(run_dir) / "results.json").read_text())


def scores(run_dir, split):
    return pq.read_table(Path(run_dir) / "scores" / f"{split}.parquet").to_pydict()


def weights(run_dir, name="last"):
    return torch.load(Path(run_dir) / "checkpoints" / f"{name}.ckpt", weights_only=True)["state_dict"]


def logged(run_dir, key):
    """The (epoch, value) pairs of a column of metrics.csv."""
    with (Path(run_dir) / "metrics.csv").open(newline="") as file:
        return [(float(row["epoch"]), float(row[key])) for row in csv.DictReader(file) if row.get(key)]


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def wandb_history(run_dir):
    rows = (record.history.item for record in wandb_records(run_dir))
    return [{".".join(item.nested_key): json.loads(item.value_json) for item in items} for items in rows if items]


def wandb_records(run_dir):
    """Those of an offline run, whose file is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    [path] = Path(run_dir).glob("wandb/offline-run-*/run-*.wandb")
    data, at, pending, records = path.read_bytes(), 7, b"", []
    while at + 7 <= len(data):
        if (room := 32768 - at % 32768) < 7:
            at += room
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # A whole record, or its last part.
            records.append(Record.FromString(pending))
            pending = b""
    return records


FRAMES = {
    "pandas": lambda columns: pytest.importorskip("pandas").DataFrame(columns),
    "polars": lambda columns: pytest.importorskip("polars").DataFrame(columns),
    "arrow": lambda columns: pytest.importorskip("pyarrow").table(columns),
    "datasets": lambda columns: pytest.importorskip("datasets").Dataset.from_dict(columns),
}
