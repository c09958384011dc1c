"""Downloads, against a server on this machine."""

import hashlib
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from lightning_ood.catalogue import Split, download
from lightning_ood.catalogue.benchmark import Listed
from lightning_ood.catalogue.dataset import DataSet, Download, File, Layout, Part
from lightning_ood.catalogue.readers import label_then_text
from lightning_ood.errors import UserError

BODY = b"1 fetched\n"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.path == "/absent":
            self.send_error(404)
            return
        self.send_response(200)
        if self.path != "/unsized":
            self.send_header("Content-Length", str(len(BODY)))
        self.end_headers()
        self.wfile.write(BODY[:4])
        if self.path in ("/slow", "/stalled"):
            time.sleep(0.5)
        if self.path not in ("/cut", "/stalled"):
            self.wfile.write(BODY[4:].upper() if self.path == "/altered" else BODY[4:])

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def target(tmp_path):
    return tmp_path / "cache" / "data" / "toy" / "rows.txt"


def served(server, name):
    return Download(f"http://127.0.0.1:{server.server_port}/{name}", hashlib.sha256(BODY).hexdigest(), 0.01)


def left_in(folder):
    return sorted(path.name for path in folder.iterdir() if path.suffix != ".lock")


@pytest.mark.parametrize("name", ["good", "unsized"])
def test_a_good_file_is_fetched_once(server, target, name, capsys):
    download.fetch(served(server, name), target)
    download.fetch(served(server, name), target)
    assert target.read_bytes() == BODY
    assert server.requests == [f"/{name}"]
    assert left_in(target.parent) == ["rows.txt"]
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "rows.txt:   0%" in printed.err


@pytest.mark.parametrize(
    ("name", "cause"),
    [("cut", "was cut"), ("altered", "wrong SHA-256"), ("absent", "404"), ("stalled", "did not answer in time")],
)
def test_a_failure_names_cause_and_remedy_and_leaves_nothing(server, target, monkeypatch, name, cause):
    if name == "stalled":
        monkeypatch.setattr(download, "TIMEOUT", 0.1)
    with pytest.raises(UserError, match=cause) as caught:
        download.fetch(served(server, name), target)
    assert served(server, name).url in str(caught.value)
    assert f"save it as {target}" in str(caught.value)
    assert left_in(target.parent) == []


def test_a_server_that_is_down(target, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match="could not be reached"):
            download.fetch(Download(f"http://127.0.0.1:{closed.getsockname()[1]}/", "0" * 64, 1), target)


def test_a_cache_that_cannot_be_written(server, target, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(UserError, match="LIGHTNING_OOD_CACHE"):
        download.fetch(served(server, "good"), target)


def test_a_damaged_copy_and_the_remains_of_a_killed_download_are_replaced(server, target):
    target.parent.mkdir(parents=True)
    (target.parent / f".rows.txt.{'a' * 32}.tmp").write_bytes(BODY[:4])
    target.write_bytes(BODY[:4])
    download.fetch(served(server, "good"), target)
    assert target.read_bytes() == BODY
    assert left_in(target.parent) == ["rows.txt"]


def test_simultaneous_starts_share_one_download(server, target):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: download.fetch(served(server, "slow"), target), range(3)))
    assert server.requests == ["/slow"]
    assert target.read_bytes() == BODY


def test_a_benchmark_fetches_only_what_it_lacks_and_only_into_the_cache(server, target, tmp_path, monkeypatch):
    own = tmp_path / "own" / "toy"
    own.mkdir(parents=True)
    (own / "train").write_text("0 own\n")
    monkeypatch.setenv("LIGHTNING_OOD_DATA", str(own.parent))
    monkeypatch.setenv("LIGHTNING_OOD_CACHE", str(tmp_path / "cache"))
    splits = ("train", "validation", "test", "unused")
    parts = {split: Part(File(split, served(server, split)), label_then_text) for split in splits}
    benchmark = Listed("toy", DataSet(name="toy", classes=["no", "yes"], layouts=[Layout("files", parts)]), {})

    corpus = benchmark.load()
    assert (corpus.train, corpus.test) == (Split(["own"], [0]), Split(["fetched"], [1]))
    assert server.requests == ["/validation", "/test"]
    assert [path.name for path in own.iterdir()] == ["train"]
    assert left_in(target.parent) == ["test", "validation"]

    (target.parent / "test").write_text("0 changed\n")
    assert benchmark.load() == corpus
    assert server.requests == ["/validation", "/test", "/test"]
