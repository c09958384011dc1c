"""Who gets an answer. No test here opens a connection."""

import socket
from pathlib import Path

import pytest
import uvicorn
from fastapi.testclient import TestClient

from lightning_ood.cli import main
from tests.serving.clients import client_of

BODY = b'{"texts": ["where is my parcel?"]}'
JSON = {"Content-Type": "application/json"}


def test_no_page_of_another_site_can_write_into_the_log(current):
    client = client_of(current, log=Path("log.jsonl"))
    for headers, status in [
        ({"Origin": "https://other.example", "Content-Type": "text/plain"}, 403),
        ({"Origin": "https://other.example", "Sec-Fetch-Site": "cross-site"}, 403),
        ({"Origin": "http://localhost:3000", "Sec-Fetch-Site": "same-site", **JSON}, 403),
        ({"Origin": "http://192.0.2.1:8000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "other.example:8000", "Origin": "http://other.example:8000", "Sec-Fetch-Site": "same-origin"}, 403),
        ({"Content-Type": "text/plain; application/json"}, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 415),
    ]:
        assert client.post("/predict", content=BODY, headers=headers).status_code == status, headers
    assert not Path("log.jsonl").read_bytes()


def test_no_route_answers_under_a_foreign_name(client):
    for host in ("other.example", "localhost.other.example:8000", "127.0.0.1.other.example", "[", ""):
        for route in ("/", "/health", "/metrics", "/openapi.json"):
            answer = client.get(route, headers={"Host": host})
            assert answer.status_code == 403 and "--allow_host" in answer.json()["detail"]


def test_programs_probes_proxies_and_the_servers_own_page_are_answered(current):
    client = client_of(current, allowed_hosts=("Guard.example", "guard:8000"))
    for headers in [
        {},
        {"Content-Type": "Application/JSON; charset=utf-8"},
        {"Host": "10.1.2.3:8000"},
        {"Host": "[::1]:8000", "Origin": "http://[::1]:8000"},
        {"Host": "localhost:9000", "Origin": "http://localhost:9000"},  # A container's port, published as another.
        {"Host": "guard:8000"},
        {"Host": "guard.example", "Origin": "https://guard.example:8443"},
        {"Host": "127.0.0.1:8000", "Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"},
    ]:
        assert client.post("/predict", content=BODY, headers=headers).status_code == 200, headers


def test_with_a_token_the_token_decides(current):
    client, headers = client_of(current, token="secret"), {"Host": "guard.example", "Origin": "https://app.example"}
    assert client.get("/health", headers=headers).status_code == 200
    assert client.post("/predict", content=BODY, headers=headers).status_code == 401
    assert client.post("/predict", content=BODY, headers=headers | {"Authorization": "Bearer secret"}).is_success


def test_no_page_loads_a_file_from_another_site(client):
    pages = [client.get(route.path) for route in client.app.routes if "GET" in route.methods]
    [page] = [each.text for each in pages if each.headers["content-type"].startswith("text/html")]
    assert "Try the guard" in page and "://" not in page


@pytest.fixture
def started(current, monkeypatch):
    """The hosts at which `serve` was about to listen, and its apps. It gets a socket that is bound to nothing."""
    found = []

    def unbound(address, family):
        found.append(address[0])
        return socket.socket()

    monkeypatch.setattr(socket, "create_server", unbound)
    monkeypatch.setattr(uvicorn.Server, "run", lambda server, sockets: found.append(server.config.app))
    monkeypatch.setattr("signal.signal", lambda number, handler: None)
    monkeypatch.setattr("sys.setswitchinterval", lambda seconds: None)
    return found


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "0", "192.0.2.1"])
def test_beyond_loopback_the_server_needs_a_token(started, refused, host):
    message = refused(["serve", "guard", f"--host={host}"])
    assert "LIGHTNING_OOD_TOKEN" in message and "--no_token" in message and not started


def test_a_token_or_the_users_word_lets_other_machines_in(started, monkeypatch):
    assert main(["serve", "guard", "--host=0.0.0.0", "--no_token", "--allow_host=guard"]) == 0
    assert TestClient(started[1], base_url="http://guard").get("/metrics").is_success
    assert TestClient(started[1], base_url="http://other").get("/metrics").status_code == 403
    monkeypatch.setenv("LIGHTNING_OOD_TOKEN", "secret")
    assert main(["serve", "guard", "--host=0.0.0.0"]) == 0
    assert started[::2] == ["0.0.0.0", "0.0.0.0"]
