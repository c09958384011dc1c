"""Does the cost of `score` depend on what it need not hold or read? Prints Markdown tables.

It scores a file and a tenth of it with a tiny random model, in processes of their own, and compares their peak memory.
Then it tokenises a very long text and its kept part. Run it from the repository: python -m benchmarks.streaming
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random
from statistics import median

import pyarrow as pa
import pyarrow.parquet as pq

from lightning_ood import Guard
from lightning_ood.encoders.huggingface import HuggingFaceEncoder
from tests import tiny

ROW_BYTES = 2000
WORDS = sorted({word for text in tiny.CORPUS.train.texts for word in text.split() if word.isalpha()})
# A process's peak is at least that of its parent, so a small one stands between this script and the command.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def texts(size: int) -> Iterator[list[str]]:
    """Blocks of different texts, of about `size` bytes in all."""
    random = Random(0)
    for _ in range(max(1, size // ROW_BYTES // 500)):
        stream = " ".join(random.choices(WORDS, k=500 * ROW_BYTES // 5))
        yield [stream[start : start + ROW_BYTES] for start in range(0, 500 * ROW_BYTES, ROW_BYTES)]


def write(path: Path, size: int) -> None:
    if path.suffix == ".parquet":  # In one row group, the hardest case for a reader.
        column = pa.chunked_array(pa.array(block) for block in texts(size))
        pq.write_table(pa.table({"text": column}), path, compression="none", row_group_size=len(column))
        return
    forms: dict[str, Callable[[str], str]] = {
        ".csv": lambda text: f"7,{text}\n",
        ".jsonl": lambda text: json.dumps({"id": 7, "text": text}) + "\n",
        ".txt": lambda text: f"{text}\n",
    }
    with path.open("w", encoding="utf-8") as file:
        file.write("id,text\n" if path.suffix == ".csv" else "")
        for block in texts(size):
            file.writelines(map(forms[path.suffix], block))


def peak_megabytes(guard: Path, file: Path) -> float:
    output = file.with_name("out" + (".jsonl" if file.suffix == ".txt" else file.suffix))
    command = [sys.executable, "-m", "lightning_ood", "score", str(guard), str(file), "--output", str(output)]
    peak = int(subprocess.run([sys.executable, "-c", PEAK, *command], check=True, stdout=subprocess.PIPE).stdout)
    output.unlink()
    return peak * (1 if sys.platform == "darwin" else 1024) / 1e6


def long_text_ratios() -> tuple[float, float]:
    """The time to tokenise a 1 MB text, ours and the tokenizer's own, over that for the part that is kept."""
    encoder, text = HuggingFaceEncoder(tiny.MINILM), " ".join(next(texts(1)))
    options = {"truncation": True, "max_length": encoder.max_length}
    kept = text[: encoder.tokenizer(text, return_offsets_mapping=True, **options)["offset_mapping"][-2][1]]
    jobs = [
        lambda: encoder.tokenize([text]),
        lambda: encoder.tokenizer(text, **options),
        lambda: encoder.tokenize([kept]),
    ]
    rounds = []
    for _ in range(9):
        times = []
        for job in jobs:
            start = time.perf_counter()
            job()
            times.append(time.perf_counter() - start)
        rounds.append(times)
    return median(ours / part for ours, _, part in rounds), median(peer / part for _, peer, part in rounds)


def main() -> int:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--formats", nargs="*", default=["csv", "jsonl", "parquet", "txt"])
    options = parser.parse_args()
    growth = []
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        os.environ["LIGHTNING_OOD_CACHE"] = str(work / "cache")
        tiny.save_model(work / "model", "bert", dropout=0.1, seed=0)
        train = tiny.CORPUS.train
        Guard.fit(train.texts, train.labels, backbone=work / "model", freeze_encoder=True, reject_style=True).save(
            work / "guard"
        )
        print("| Format | File (MB) | Peak for a tenth (MB) | Peak for all (MB) |\n" + "|---" * 4 + "|")
        for suffix in options.formats:
            file, peaks = work / f"texts.{suffix}", []
            for share in (10, 1):
                write(file, options.megabytes * 10**6 // share)
                peaks.append(peak_megabytes(work / "guard", file))
            print(f"| {suffix} | {file.stat().st_size / 1e6:.0f} | {peaks[0]:.0f} | {peaks[1]:.0f} |", flush=True)
            file.unlink()
            growth.append(peaks[1] - peaks[0])
    ours, peer = long_text_ratios()
    print(f"\nTokenising 1 MB takes {ours:.1f} times as long as its kept part; the tokenizer alone, {peer:.0f} times.")
    return 0 if max(growth, default=0) <= 100 else 1


if __name__ == "__main__":
    raise SystemExit(main())
