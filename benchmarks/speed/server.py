"""The server of the int8 export, under bounded load on loopback. The clients share its cores."""

import asyncio
import json
import shutil
import subprocess
import sys
import time
import venv
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median

import psutil

from benchmarks.speed.guard import TASK, at_once, bare_in_torch, exported, prepared, singly
from benchmarks.speed.harness import Bench

CLIENTS, SOAK_REQUESTS, SWAPS = 32, 100_000, 5
MALFORMED = [b"{", b'{"texts": "a"}', b'{"texts": [7]}', b'{"texts": ["\xff"]}', b'{"texts": ["a"], "alpha": 7}', b""]


class Client:
    """One HTTP connection, with as little work as will do."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer

    async def ask(self, body: bytes, route: str = "POST /predict") -> tuple[int, bytes]:
        self.writer.write(f"{route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
        head = (await self.reader.readuntil(b"\r\n\r\n")).lower()
        return int(head[9:12]), await self.reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))

    async def median_seconds(self, bodies: list[bytes], pause: float = 0) -> float:
        seconds = []
        for body in bodies:
            start = time.perf_counter()
            assert (await self.ask(body))[0] == 200
            seconds.append(time.perf_counter() - start)
            await asyncio.sleep(pause)
        return median(seconds)


@asynccontextmanager
async def connected(port: int) -> AsyncIterator[Client]:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        yield Client(reader, writer)
    finally:
        writer.close()


@contextmanager
def serving(*command: str | Path) -> Iterator[tuple[int, psutil.Process]]:
    with subprocess.Popen([*command, "--port=0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield int(server.stdout.readline().rpartition(":")[2]), psutil.Process(server.pid)
        finally:
            server.kill()


def body_of(*texts: str) -> bytes:
    return json.dumps({"texts": texts}).encode()


async def alone(port: int, bodies: list[bytes]) -> float:
    async with connected(port) as client:
        return await client.median_seconds(bodies)


async def crowd(port: int, bodies: list[bytes]) -> Counter[tuple[int, int]]:
    """Count the answers by their status and their number of verdicts."""
    waiting, answers = iter(bodies), Counter[tuple[int, int]]()

    async def send() -> None:
        async with connected(port) as client:
            for body in waiting:
                status, answer = await client.ask(body)
                answers[status, answer.count(b'"accepted"')] += 1

    await asyncio.gather(*(send() for _ in range(CLIENTS)))
    return answers


async def beside(port: int, bodies: list[bytes], large: bytes) -> float:
    """The median time of small requests while another client sends `large` again and again."""
    async with connected(port) as heavy, connected(port) as light:

        async def send() -> None:
            while True:
                assert (await heavy.ask(large))[0] == 200

        sender = asyncio.create_task(send())
        await asyncio.sleep(0.2)
        seconds = await light.median_seconds(bodies, pause=0.01)
        assert not sender.done()
        sender.cancel()
        return seconds


def largest_requests(texts: list[str]) -> dict[str, bytes]:
    """Each nearly fills the limit of a million bytes."""
    words = cycle(" ".join(texts).encode("ascii", "ignore").decode().replace('"', "").split())
    return {
        f"{count} texts": body_of(*(" ".join(next(words) for _ in range(size))[:size] for _ in range(count)))
        for count, size in [(256, 3800), (10, 99_000)]
    }


def under_load(bench: Bench) -> None:
    run, texts = prepared(bench), [row.text for row in TASK.load().test]
    bodies, folder = list(map(body_of, texts)), run / "onnx-int8"
    peers = {
        "torch": partial(singly, bare_in_torch, texts),
        "batch": partial(at_once, partial(exported, folder), texts),
    }
    in_torch, batch = (median(each.seconds) for each in bench.race("Peers", peers).values())
    command = [sys.executable, "-m", "lightning_ood", "serve"]
    with serving(*command, folder) as (port, _):
        single = median(asyncio.run(alone(port, bodies[:200])) for _ in range(bench.rounds))
        finding = (
            f"One request takes {1000 * single:.2f} ms, and a bare encoder pass in torch {1000 * in_torch:.2f} ms."
        )
        bench.check(finding, in_torch >= 1.5 * single)
        start, answers = time.perf_counter(), asyncio.run(crowd(port, bodies * 5))
        rate, most = 5 * len(bodies) / (time.perf_counter() - start), len(texts) / batch
        finding = (
            f"{CLIENTS} clients get {rate:.0f} answers a second, and a batch {most:.0f}. Statuses: {dict(answers)}."
        )
        bench.check(finding, rate >= 0.6 * most and set(answers) == {(200, 1)})
    for form, served in {"the export": folder, "the Python guard": run}.items():
        for name, large in largest_requests(texts).items():
            with serving(*command, served) as (port, _):
                usual, slowed = asyncio.run(alone(port, bodies[:100])), asyncio.run(beside(port, bodies[:100], large))
            finding = (
                f"With {form}, a request takes {1000 * usual:.1f} ms alone, and {1000 * slowed:.1f} ms beside {name}."
            )
            bench.check(finding, slowed <= 5 * usual)


def soak(bench: Bench) -> None:
    """One request in ten is malformed. The first swap is to the float32 export, and the others to int8."""
    run, texts = prepared(bench), [" ".join(row.text.split()[:5]) for row in TASK.load().test]
    bad, good = cycle(MALFORMED), cycle(map(body_of, texts))
    bodies = [next(good if row % 10 else bad) for row in range(SOAK_REQUESTS // (SWAPS + 1) // 10 * 10 + 10)]
    folder = shutil.copytree(run / "onnx-int8", bench.folder / "served", dirs_exist_ok=True)

    async def reloads(port: int) -> int:
        async with connected(port) as client:
            return int(
                float((await client.ask(b"", "GET /metrics"))[1].partition(b"\nguard_reloads_total ")[2].split()[0])
            )

    answers, memory = Counter[tuple[int, int]](), []
    with serving(sys.executable, folder / "serve.py") as (port, process):
        for turn in range(SWAPS + 1):
            if turn:
                shutil.copytree(
                    run / ("onnx" if turn == 1 else "onnx-int8"),
                    folder,
                    dirs_exist_ok=True,
                    copy_function=shutil.copyfile,
                )
            answers += asyncio.run(crowd(port, bodies))
            memory.append(round(process.memory_info().rss / 1e6))
        swaps = asyncio.run(reloads(port))
    sent = len(bodies) * (SWAPS + 1)
    finding = f"Of {sent:,} requests, with {swaps} swaps, the statuses and numbers of verdicts are {dict(answers)}."
    bench.check(finding, answers == {(200, 1): sent * 9 // 10, (422, 0): sent // 10} and swaps == SWAPS)
    bench.check(f"After each sixth, the server takes {memory} MB.", memory[-1] <= 1.1 * memory[2])


def deployed(bench: Bench) -> None:
    """The export in a new environment, with only what its requirements.txt names."""
    folder, home = prepared(bench) / "onnx-int8", bench.folder / "environment"
    if not (python := home / "bin" / "python").exists():
        venv.create(home, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "-r", folder / "requirements.txt"], check=True)
    size = sum(
        path.stat().st_size
        for root in (home, folder)
        for path in root.rglob("*")
        if path.is_file() and not path.is_symlink()
    )
    seconds = []
    for _ in range(bench.rounds):
        start = time.perf_counter()
        with serving(python, folder / "serve.py") as (port, _):
            asyncio.run(alone(port, [body_of("Where is my card?")]))
            seconds.append(time.perf_counter() - start)
    has_torch = any(home.rglob("site-packages/torch"))
    bench.check(
        f"The environment and the export take {size / 1e6:.0f} MB, with no torch.", size < 400e6 and not has_torch
    )
    bench.check(f"The first answer comes {median(seconds):.2f} s after the start.", median(seconds) <= 2)
