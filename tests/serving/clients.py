from fastapi.testclient import TestClient

from lightning_ood.serving.app import Settings, create_app

LIMITS = {"max_body": 50_000, "max_texts": 200, "max_queue": 10_000}


def client_of(current, **settings):
    """A client of a new server within this process."""
    return TestClient(create_app(current, Settings(**LIMITS, **settings)), base_url="http://localhost:8000")
