"""The log of texts and verdicts."""

import fcntl
import json
import os
import resource
from contextlib import contextmanager
from pathlib import Path

import pytest

from lightning_ood.cli import main
from tests.serving.clients import client_of
from tests.tiny import TEST, TRUTH

LOG = Path("log.jsonl")


def send(client, *texts):
    return client.post("/predict", content=json.dumps({"texts": texts})).raise_for_status().json()


def logged(field="text"):
    return [json.loads(line)[field] for line in LOG.read_text().splitlines()]


@contextmanager
def files_of_at_most(size):
    """The system then cuts a write short and fails the next, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_the_log_is_written_only_on_request_and_the_commands_read_it(client, current, capsys):
    send(client, *TEST)
    assert [path.name for path in Path().iterdir()] == ["guard"]
    send(client_of(current, log=LOG), *TEST[:-2], "", None)
    rows = list(map(json.loads, LOG.read_text().splitlines()))
    assert [row["text"] for row in rows] == TEST[:-2] and LOG.stat().st_mode & 0o077 == 0
    assert main(["drift", "guard", "log.jsonl"]) in (0, 1) and json.loads(capsys.readouterr().out)["scored"] == 198
    assert main(["discover", "guard", "log.jsonl", "--output=groups.csv"]) == 0
    LOG.write_text("\n".join(json.dumps(row | {"label": label}) for row, label in zip(rows, TRUTH, strict=False)))
    assert main(["assess", "guard", "log.jsonl"]) == 0


def test_a_log_that_fails_stops_no_answer(current, caplog):
    client = client_of(current, log=LOG)
    LOG.unlink()
    LOG.mkdir()
    assert send(client, "a") and send(client, "b")
    assert caplog.text.count("Cannot write the log") == 1


@pytest.mark.parametrize("restarts", [False, True])
def test_a_full_disk_leaves_only_whole_lines(current, restarts):
    send(client := client_of(current, log=LOG), "before")
    with files_of_at_most(LOG.stat().st_size + 100):
        assert send(client, "while it is full")
    assert logged() == ["before"]
    send(client_of(current, log=LOG) if restarts else client, "after")
    assert logged() == ["before", "after"]


@pytest.mark.parametrize("whole", ["", '{"text": "before"}\n'])
@pytest.mark.parametrize("half", ['{"text": "cut sh', '{"text": "' + "long " * 2000, "\0\0\0"], ids=range(3))
def test_half_a_line_is_moved_out_of_the_log(current, whole, half):
    LOG.write_text(whole + half)
    send(client_of(current, log=LOG), "after")
    assert logged() == ["before"] * bool(whole) + ["after"]
    aside = Path("log.jsonl.unfinished")
    assert aside.read_text() == f"{half}\n" and aside.stat().st_mode & 0o077 == 0


def test_a_row_that_an_editor_saved_without_a_line_break_is_kept(current):
    client = client_of(current, log=LOG)
    LOG.write_text('{"text": "labelled", "label": "track_order"}')
    send(client, "after")
    assert logged() == ["labelled", "after"]


def test_a_server_waits_for_the_line_that_another_is_writing(current, monkeypatch):
    client, lock = client_of(current, log=LOG), fcntl.flock
    with LOG.open("ab", buffering=0) as other:
        lock(other, fcntl.LOCK_EX)
        other.write(b'{"text": "the oth')

        def finish_and_lock(file, operation):
            other.write(b'er"}\n')
            other.close()
            lock(file, operation)

        monkeypatch.setattr(fcntl, "flock", finish_and_lock)
        send(client, "ours")
    assert logged() == ["the other", "ours"]


@pytest.mark.parametrize(("before", "after"), [(0o644, 0o600), (0o666, 0o600), (0o640, 0o640)])
def test_a_log_that_everyone_can_read_is_made_private_also_after_rotation(current, before, after):
    client = client_of(current, log=LOG)
    LOG.rename("yesterday.jsonl")
    LOG.touch()
    LOG.chmod(before)
    send(client, "a secret")
    assert LOG.stat().st_mode & 0o777 == after


def test_the_log_can_be_a_pipe(current):
    os.mkfifo(LOG)
    with os.fdopen(os.open(LOG, os.O_RDWR | os.O_NONBLOCK), "rb", buffering=0) as pipe:
        send(client_of(current, log=LOG), "a")
        assert json.loads(pipe.read())["text"] == "a"


def test_half_a_character_fails_only_its_text(current, quick_guard):
    first, broken, last = send(client_of(current, log=LOG), TEST[0], "cut \ud83d", "whole 😀")
    assert (broken["accepted"], broken["reason"]) == (False, "not_text")
    alone = quick_guard.predict([TEST[0], "whole 😀"])
    assert [first["p_value"], last["p_value"]] == pytest.approx([each.p_value for each in alone])
    assert logged() == [TEST[0], "cut \ufffd", "whole 😀"] and logged("reason")[1] == "not_text"
