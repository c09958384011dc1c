"""The routes, the batching and the swapping of guards, within one process."""

import json
import os
import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from lightning_ood import Guard
from lightning_ood.serving.batching import Batcher, QueueFull
from lightning_ood.serving.reloading import Current
from tests.serving.clients import client_of
from tests.tiny import FRESH, NEW_INTENTS


def expected(guard, texts, **more):
    verdicts = map(asdict, guard.predict(texts, **more))
    return [pytest.approx({key: each[key] for key in each if key != "neighbours"}, abs=1e-4) for each in verdicts]


def metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_each_of_many_concurrent_requests_gets_its_own_verdicts(client, quick_guard):
    bodies = [
        {"texts": [*FRESH[row : row + 1 + row % 7 * 6], "", None], "alpha": [None, 0.3][row % 2]} for row in range(30)
    ]
    with ThreadPoolExecutor(10) as pool:
        answers = list(pool.map(lambda body: client.post("/predict", json=body).json(), bodies))
    assert answers == [expected(quick_guard, **body) for body in bodies]
    [ours], [theirs] = (
        client.post("/predict", json={"texts": FRESH[:1], "top_k": 2}).json(),
        quick_guard.predict(FRESH[:1], top_k=2),
    )
    assert ours["candidates"] == [pytest.approx(asdict(each)) for each in theirs.candidates]
    assert client.post("/predict", json={"texts": []}).json() == []


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"{", 422, "Invalid JSON"),
        (b'{"text": "a"}', 422, '{"texts": ["a text"]}'),
        (b'{"texts": "a"}', 422, "texts: Input should be a valid list"),
        (b'{"texts": ["a", 7]}', 422, "texts.1"),
        (b'{"texts": ["a"], "\\ud800": 1}', 422, '{"texts": ["a text"]}'),
        (b'{"texts": ["\xff"]}', 422, "Invalid JSON"),
        (b'{"texts": ["a"], "alpha": 1e-9}', 422, "calibration rows"),
        (b'{"texts": ["a"], "alpha": NaN}', 422, "alpha"),
        (b'{"texts": ["a"], "top_k": -1}', 422, "top_k"),
        (b"[" * 40_000, 422, "Invalid JSON"),
        (json.dumps({"texts": ["a"] * 201}).encode(), 422, "the limit is 200"),
        (b" " * 50_001, 413, "50,000 bytes"),
        ([b" " * 30_000] * 2, 413, "50,000 bytes"),
    ],
    ids=range(13),
)
def test_a_bad_request_is_refused_with_its_cause(client, body, status, message):
    answer = client.post("/predict", content=iter(body) if isinstance(body, list) else body)
    assert answer.status_code == status and message in answer.json()["detail"]
    assert metrics(client)["guard_requests_total", str(status)] == 1


def test_a_token_guards_the_verdicts_and_the_metrics(current):
    client = client_of(current, token="secret")
    for header, status in [
        (b"", 401),
        (b"Bearer secre", 401),
        (b"Bearer \xe9", 401),
        (b"secret", 401),
        (b"bearer secret", 200),
    ]:
        assert client.post("/predict", json={"texts": ["a"]}, headers={b"Authorization": header}).status_code == status
        assert client.get("/metrics", headers={b"Authorization": header}).status_code == status
    assert client.get("/health").status_code == client.get("/").status_code == 200
    described = client.get("/openapi.json").json()
    assert described["paths"]["/predict"]["post"]["security"] == [{"bearer": []}]
    assert described["components"]["securitySchemes"]["bearer"]["scheme"] == "bearer"


def test_the_metrics_count_verdicts_and_measure_drift_as_the_guard_does(client, quick_guard):
    texts = [*NEW_INTENTS, *NEW_INTENTS[:20], ""]
    client.post("/predict", json={"texts": texts})
    found, drift = metrics(client), quick_guard.drift(texts)
    assert found["guard_verdicts_total", "accepted"] == sum(each.accepted for each in quick_guard.predict(texts))
    assert (found["guard_verdicts_total", "empty"], found["guard_request_seconds_count",]) == (1, 1)
    names = ["texts", "effect_size", "p_value", "alarm"]
    assert [found[f"guard_drift_{name}",] for name in names] == pytest.approx(
        [150, drift.effect_size, drift.p_value, 1]
    )


def test_a_new_guard_is_taken_and_a_damaged_one_is_not(client, current, quick_guard):
    (taught := quick_guard.update(FRESH[:3], ["new"] * 3)).save("guard")
    current.reload()
    assert client.get("/health").json() == {
        "status": "ok",
        "guard": taught.fingerprint,
        "classes": 11,
        "reload_error": None,
    }
    for file in Path("guard").rglob("*.safetensors"):
        file.write_bytes(b"")
    current.reload()
    assert client.post("/predict", json={"texts": FRESH}).json() == expected(taught, FRESH)
    assert "guard/parts-" in client.get("/health").json()["reload_error"]
    assert (metrics(client)["guard_reloads_total",], metrics(client)["guard_reload_failures_total",]) == (1, 1)


def test_a_link_can_move_between_kinds_of_folder_and_other_files_are_ignored(current, quick_guard, monkeypatch):
    (taught := quick_guard.update(FRESH[:3], ["new"] * 3)).save("run/guard")
    Path("link").symlink_to("guard")
    linked = Current(Path("link"), Guard.load)
    Path("guard/nohup.out").write_text("a line")
    assert linked._state_of_files() == linked._tried
    Path("link").unlink()
    Path("link").symlink_to("run")
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", "nowhere")
        linked.reload()
    assert "temporary folder" in linked.error
    linked.reload()
    assert (linked.served.fingerprint, linked.error) == (taught.fingerprint, None)


class Held:
    """Work that records its batches, and waits at the text `hold` until it is released."""

    def __init__(self):
        self.batches, self.waiting, self.released = [], threading.Event(), threading.Event()

    def __call__(self, settings, texts):
        self.batches.append(list(texts))
        if texts[0].startswith("hold"):
            self.waiting.set()
            assert self.released.wait(30)
        if "fail" in texts:
            raise RuntimeError("failed")
        return [(settings, text) for text in texts]

    def hold(self, batcher, text="hold"):
        future = batcher.submit(0, [text])
        assert self.waiting.wait(30)
        return future


def test_waiting_requests_share_a_batch_and_one_fault_fails_only_its_request():
    batcher = Batcher(work := Held(), 1000)
    work.hold(batcher)
    first, other, failing, last = (batcher.submit(*each) for each in [(0, "ab"), (1, "c"), (0, ["fail"]), (0, "d")])
    work.released.set()
    assert [each.result(30) for each in (first, other, last)] == [[(0, "a"), (0, "b")], [(1, "c")], [(0, "d")]]
    assert work.batches[1] == ["a", "b", "fail", "d"] and isinstance(failing.exception(30), RuntimeError)
    batcher.close()
    assert batcher.small.waiting_tokens == 0


def test_a_large_request_holds_up_neither_a_small_nor_a_middling_one():
    batcher, long = Batcher(work := Held(), 2000), "x" * 2000
    held = work.hold(batcher, f"hold {long}")
    huge, middling = batcher.submit(0, [long] * 20), batcher.submit(0, [f"y{long}"])
    assert batcher.submit(0, ["small"]).result(30) == [(0, "small")] and not held.done()
    work.released.set()
    assert len(huge.result(30)) == 20 and middling.done()
    assert max(map(len, work.batches)) == 2 and f"y{long}" in work.batches[3]


@pytest.mark.parametrize(("count", "length"), [(256, 3800), (10, 99_000)])
def test_the_largest_requests_neither_shut_out_nor_hold_up_a_medium_one(count, length):
    batcher = Batcher(work := Held(), 20_000)
    largest = [batcher.submit(0, ["hold".ljust(length)] * count) for _ in range(4)]
    assert work.waiting.wait(30)
    with pytest.raises(QueueFull):
        batcher.submit(0, ["x" * length] * count)
    medium = batcher.submit(0, ["medium".ljust(200)] * 50)
    work.released.set()
    assert len(medium.result(30)) == 50 and all(len(each.result(30)) == count for each in largest)
    last = max(turn for turn, batch in enumerate(work.batches) if any("medium" in text for text in batch))
    theirs = sum(len(text) for batch in work.batches[1:last] for text in batch if "hold" in text)
    assert theirs <= 4 * 50 * 200 * 1.5  # Each of the four gets about as much as the medium one, and no more.
    batcher.close()


def test_a_stream_of_medium_requests_does_not_starve_a_large_one():
    turns = []

    def work(key, texts):
        turns.append(key)
        if key == "medium" and len(turns) < 1000:
            batcher.submit("medium", texts)
        elif key == "start":
            batcher.submit("medium", ["m" * 4000])
            large.set_result(batcher.submit("large", ["x" * 40_000] * 3))
        return texts

    batcher, large = Batcher(work, 20_000), Future()
    batcher.submit("start", ["s" * 4000])
    assert large.result(30).result(30)
    batcher.close()
    last = max(turn for turn, key in enumerate(turns) if key == "large")
    assert 20 <= turns[:last].count("medium") <= 60  # The large one is worth 30 of them.


def test_a_full_queue_refuses_until_it_has_room(client, monkeypatch):
    batcher = Batcher(work := Held(), 10)
    work.hold(batcher)
    *_, abandoned, waiting = (batcher.submit(0, ["a"] * 2) for _ in range(3))
    with pytest.raises(QueueFull):
        batcher.submit(0, ["b"] * 2)
    monkeypatch.setattr(Batcher, "submit", lambda self, *request: batcher.small.submit(0, ["b"] * 2, [2] * 2))
    answer = client.post("/predict", json={"texts": ["b"]})
    assert (answer.status_code, answer.headers["retry-after"]) == (503, "1")
    monkeypatch.undo()
    assert abandoned.cancel()
    last = batcher.submit(0, ["b"] * 2)
    work.released.set()
    assert waiting.result(30) and last.result(30) and work.batches[1] == [*"aaaabb"]


def test_mistakes_in_the_command_are_refused(current, refused, monkeypatch):
    assert "holds no guard" in refused(["serve", "nothing"])
    assert "Cannot listen" in refused(["serve", "guard", "--port=99999"])
    assert "End its name in .jsonl" in refused(["serve", "guard", "--log=a.csv"])
    assert "Cannot write the log" in refused(["serve", "guard", "--port=0", "--log=nowhere/a.jsonl"])
    monkeypatch.setenv("LIGHTNING_OOD_TOKEN", "")
    assert "is set, but empty" in refused(["serve", "guard"])


def test_the_command_keeps_torchs_caches_of_kernels_small_unless_the_user_sizes_them(current, refused, monkeypatch):
    found = {}

    def load(*args, **options):
        found.update(os.environ)
        raise ValueError("The test ends here.")

    monkeypatch.setattr(Guard, "load", load)
    monkeypatch.setattr(os, "environ", {"LRU_CACHE_CAPACITY": "500"})
    assert "ends here" in refused(["serve", "guard", "--port=0"])
    assert found == {"LRU_CACHE_CAPACITY": "500", "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128"}
