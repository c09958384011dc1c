"""A real server on loopback: swapping and draining, an export that serves itself, and the page in a browser."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict

import httpx
import pytest

from lightning_ood.cli import main
from lightning_ood.export.onnx_guard import OnnxGuard
from tests.tiny import FRESH, TEXTS

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
WITHOUT = "import runpy, sys; sys.modules.update(dict.fromkeys(sys.argv.pop(1).split())); "
BROWSER_FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
)


@contextmanager
def serving(*command, **options):
    with subprocess.Popen(
        [sys.executable, *map(str, command), "--port=0"], stdout=subprocess.PIPE, text=True, **options
    ) as server:
        try:
            address = server.stdout.readline().split()[-1]
            assert address.startswith("http://127.0.0.1:")
            with httpx.Client(base_url=address, timeout=60, trust_env=False) as client:
                yield server, client
        finally:
            server.kill()


def until(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


@pytest.fixture(scope="module")
def export(kernel_guard, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    kernel_guard.update([f"{MARKUP} {text}" for text in TEXTS[:3]], [MARKUP] * 3).save(folder / "guard")
    assert main(["export", str(folder / "guard")]) == 0
    return folder / "guard-onnx"


def test_no_request_is_lost_when_the_guard_is_swapped_or_the_server_stops(kernel_guard, tmp_path):
    kernel_guard.save(folder := tmp_path / "guard")
    taught = kernel_guard.update(FRESH[:3], ["new"] * 3)
    with serving("-m", "lightning_ood", "serve", folder) as (server, client), ThreadPoolExecutor(4) as pool:

        def is_new():
            return (
                client.post("/predict", json={"texts": FRESH[:1]}).raise_for_status().json()[0]["prediction"] == "new"
            )

        assert not is_new()
        waiting = [pool.submit(until, is_new) for _ in range(4)]
        taught.save(folder)
        assert all(each.result() for each in waiting)
        for file in folder.rglob("*.safetensors"):
            file.write_bytes(b"cut short")
        assert until(lambda: client.get("/health").json()["reload_error"]) and is_new()
        body = {"texts": [f"{row}. {' '.join(FRESH)}" for row in range(60)]}
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as hanging_up:
            content = json.dumps(body).encode()
            hanging_up.sendall(
                b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (len(content), content)
            )
            until(lambda: "guard_waiting_tokens 0.0" not in client.get("/metrics").text)
        until(lambda: 'status="499"} 1.0' in client.get("/metrics").text)
        long = pool.submit(client.post, "/predict", json=body)
        until(lambda: "guard_waiting_tokens 0.0" not in client.get("/metrics").text)
        server.send_signal(signal.SIGTERM)
        assert len(long.result().json()) == 60 and server.wait(60) == 0


def copied_into_image(context, image):
    """Do what the Dockerfile's COPY lines do."""
    for line in re.findall(r"^COPY (.*)", (context / "Dockerfile").read_text(), re.MULTILINE):
        *patterns, target = line.split()
        (image / target).mkdir(exist_ok=True)
        for source in [
            path for pattern in patterns for path in ([context] if pattern == "." else context.glob(pattern))
        ]:
            if source.is_dir():
                shutil.copytree(source, image / target, dirs_exist_ok=True)
            else:
                shutil.copy(source, image / target)
    return image


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_an_exports_image_holds_its_own_files_and_no_others(export, tmp_path):
    context = shutil.copytree(export, tmp_path / "context")
    for name in ("traffic.jsonl", "serving/traffic.jsonl", "nohup.out", ".env", "week.json", "notes.py"):
        (context / name).write_text("private")
    assert files_in(copied_into_image(context, tmp_path / "image")) == files_in(export) - {
        "Dockerfile",
        ".dockerignore",
    }


def test_an_export_serves_itself_without_this_package_and_survives_being_overwritten(export, tmp_path):
    folder = copied_into_image(export, tmp_path / "image")
    expected = list(map(asdict, OnnxGuard(export).predict(FRESH[:5])))
    program = f"{WITHOUT}runpy.run_path('serve.py', run_name='__main__')"
    with serving("-c", program, "torch transformers lightning_ood scipy", cwd=folder) as (_, client):
        assert client.post("/predict", json={"texts": FRESH[:5]}).json() == expected
        with (weights := folder / "guard.onnx.data").open("r+b") as file:
            file.write(bytes(weights.stat().st_size))
        assert "cut short or changed" in until(lambda: client.get("/health").json()["reload_error"])
        assert client.post("/predict", json={"texts": FRESH[:5]}).json() == expected
        shutil.copyfile(export / weights.name, weights)
        until(lambda: not client.get("/health").json()["reload_error"])
    assert 'ENTRYPOINT ["python", "serve.py"' in (export / "Dockerfile").read_text()


@pytest.mark.parametrize("name", ["export.json", "tokenizer.json"])
def test_an_export_with_an_edited_file_is_refused(export, tmp_path, refused, name):
    file = shutil.copytree(export, tmp_path / "copy") / name
    file.write_text(file.read_text().replace("order", "other"))
    assert f"{name} is cut short or changed" in refused(["serve", file.parent, "--port=0"])


@pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs Chromium and chromedriver on the PATH")
def test_the_page_in_a_browser(export):
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    for flag in BROWSER_FLAGS.split() + (["no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")  # It can reach no other host.
    program = f"{WITHOUT}runpy.run_module('lightning_ood', run_name='__main__')"
    with (
        serving("-c", program, "torch", "serve", export, env=os.environ | {"LIGHTNING_OOD_TOKEN": "secret"}) as (
            _,
            client,
        ),
        webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser,
    ):
        browser.get(str(client.base_url))

        def part(name):
            return browser.find_element(value=name)

        part("text").send_keys(f"{MARKUP} {TEXTS[0]}\n")
        until(lambda: "token is missing" in part("details").text)
        part("token").send_keys("secret")
        part("check").click()
        until(lambda: part("verdict").text == f"Accepted as {MARKUP}")
        assert part("asked").text == f"{MARKUP} {TEXTS[0]}" and part("candidates").text.startswith(MARKUP)
        assert len(browser.find_elements("tag name", "tr")) == 5 and browser.title == "Try the guard"
        assert not browser.find_elements("css selector", "img, b")
        part("text").clear()
        part("check").click()
        until(lambda: part("verdict").text == "Rejected: empty")
        fetched = browser.execute_script("return performance.getEntriesByType('resource').map((each) => each.name)")
        assert {name.removeprefix(str(client.base_url)).strip("/") for name in fetched} == {"health", "predict"}
