"""The routes. `docs/serving.md` describes them."""

import asyncio
import json
import logging
import re
import secrets
import time
from base64 import b64encode
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import ClientDisconnect

from .access import RefusesOtherSites
from .batching import SMALL_TOKENS, Batcher, QueueFull, Texts
from .monitoring import Metrics
from .reloading import Current, Served
from .traffic_log import TrafficLog

Label = str | int | float | bool
_ERRORS = {
    401: "The bearer token is missing or wrong.",
    403: "The request names an unknown host, or comes from a page of another site.",
    413: "The body is too large.",
    415: "The body must be JSON. Send the header Content-Type: application/json.",
    422: "The body is not a valid request, or has too many texts.",
    503: "Too many texts are waiting. Try again shortly.",
}
_EXAMPLE = 'Send JSON like {"texts": ["a text"]}.'

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    max_body: int
    max_texts: int
    max_queue: int
    token: str | None = None
    log: Path | None = None
    allowed_hosts: tuple[str, ...] = ()


class Question(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    texts: list[str | None] = Field(examples=[["Where is my parcel?"]], fail_fast=True)
    alpha: float | None = Field(None, description="The share of familiar texts to reject: by default the guard's own.")
    top_k: int | None = Field(
        0, ge=0, le=10_000, description="How many of the likeliest labels to add, as `candidates`."
    )


class Candidate(BaseModel):
    label: Label
    probability: float


class Verdict(BaseModel):
    """Act on `prediction` where `accepted` is true. Otherwise `reason` says why the text is rejected."""

    prediction: Label | None
    confidence: float | None
    ood_score: float | None
    p_value: float | None
    accepted: bool
    reason: str | None
    truncated: bool
    candidates: list[Candidate] | None


_FIELDS = tuple(Verdict.model_fields)


class Health(BaseModel):
    """`reload_error` says why a changed folder is not served. The earlier guard then still answers."""

    status: str
    guard: str
    classes: int
    reload_error: str | None


class _Service:
    def __init__(self, current: Current, settings: Settings) -> None:
        self.current, self.settings, self.metrics = current, settings, Metrics(current)
        self._log = settings.log and TrafficLog(settings.log)
        self.batcher = self.metrics.batcher = Batcher(self._verdicts, settings.max_queue)

    def _verdicts(self, key: tuple[Served, float | None, int], texts: Texts) -> list[dict[str, Any]]:
        served, alpha, top_k = key
        verdicts = [
            {name: getattr(each, name) for name in _FIELDS}
            | {"candidates": each.candidates and list(map(vars, each.candidates))}
            for each in served.guard.predict(texts, alpha, top_k=top_k)
        ]
        self.metrics.count(served, texts, verdicts)
        if self._log:
            self._log.write(served, texts, verdicts)
        return verdicts

    def is_trusted(self, request: Request) -> bool:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        token = self.settings.token
        return not token or (
            scheme.lower() == "bearer" and secrets.compare_digest(given.encode("latin-1"), token.encode())
        )

    def check_token(self, request: Request) -> None:
        if not self.is_trusted(request):
            raise HTTPException(401, _ERRORS[401], {"WWW-Authenticate": "Bearer"})

    async def answer(self, request: Request) -> list[dict[str, Any]]:
        self.check_token(request)
        _check_content_type(request)
        body = await self._body(request)
        question, served = self._question(body), self.current.served
        alpha, top_k = question.alpha, question.top_k or 0
        if alpha is not None or top_k:
            try:
                served.guard.predict([], alpha, top_k=top_k)
            except ValueError as error:
                raise HTTPException(422, str(error)) from None
        if not question.texts:
            return []
        try:
            verdicts = asyncio.wrap_future(self.batcher.submit((served, alpha, top_k), question.texts))
        except QueueFull:
            raise HTTPException(503, _ERRORS[503], {"Retry-After": "1"}) from None
        if len(body) > 4 * SMALL_TOKENS:  # Long work is dropped if its client hangs up, which ends `receive`.
            hang_up: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
            await asyncio.wait([verdicts, hang_up], return_when=asyncio.FIRST_COMPLETED)
            hang_up.cancel()
            if verdicts.cancel():
                raise HTTPException(499, "The client has hung up.")
        try:
            return await verdicts
        except Exception:
            log.exception("The guard failed on a request.")
            raise HTTPException(500, "The guard failed on this request. The server's log has the cause.") from None

    async def _body(self, request: Request) -> bytearray:
        """A body that is too large is refused by its stated length, or else as soon as it passes the limit."""
        body, limit = bytearray(), self.settings.max_body
        refusal = f"The body has over {limit:,} bytes, which is the limit. Send fewer or shorter texts."
        if int(request.headers.get("content-length", 0)) > limit:
            raise HTTPException(413, refusal)
        try:
            async for part in request.stream():
                body += part
                if len(body) > limit:
                    raise HTTPException(413, refusal)
        except ClientDisconnect:
            raise HTTPException(400, "The body is incomplete.") from None
        return body

    def _question(self, body: bytearray) -> Question:
        try:
            # pydantic's own parser would refuse all the texts for half a character in one.
            question = Question.model_validate(json.loads(body))
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            place = ".".join(map(str, first["loc"]))[:100] or "The body"
            raise HTTPException(422, f"{place}: {first['msg']}. {_EXAMPLE}") from None
        except (ValueError, RecursionError) as error:
            raise HTTPException(422, f"Invalid JSON: {error}. {_EXAMPLE}") from None
        if (count := len(question.texts)) > self.settings.max_texts:
            raise HTTPException(422, f"There are {count:,} texts, and the limit is {self.settings.max_texts:,}.")
        return question


def _check_content_type(request: Request) -> None:
    """A form on any web page can post the other types, and an old browser does not say which page it was."""
    stated = request.headers.get("content-type", "application/json")
    if stated.partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, _ERRORS[415])


def create_app(current: Current, settings: Settings) -> FastAPI:
    service = _Service(current, settings)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with current.watching():
            yield
        service.batcher.close()

    # FastAPI's pages for the API would run scripts from other sites, and hand them the texts and the token.
    app = FastAPI(title="lightning_ood guard", docs_url=None, redoc_url=None, lifespan=lifespan)
    if not settings.token:  # No web page knows the token, so with one the server can answer under any name.
        app.add_middleware(RefusesOtherSites, allowed_hosts=settings.allowed_hosts)
    page = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    [script] = re.findall(r"<script>(.*)</script>", page, re.DOTALL)
    policy = (
        "default-src 'none'; connect-src 'self'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'none'; "
        f"script-src 'sha256-{b64encode(sha256(script.encode()).digest()).decode()}'"
    )
    secured: dict[str, Any] = {"security": [{"bearer": []}]} if settings.token else {}
    # The route reads its body itself, to check the token and the size before anything is parsed.
    body = {"required": True, "content": {"application/json": {"schema": Question.model_json_schema()}}}

    @app.post(
        "/predict",
        response_model=list[Verdict],
        responses={status: {"description": meaning} for status, meaning in _ERRORS.items()},
        openapi_extra={"requestBody": body, **secured},
        description=f"A verdict for each of up to {settings.max_texts:,} texts, in up to {settings.max_body:,} bytes.",
    )
    async def predict(request: Request) -> Response:
        start = time.perf_counter()
        try:
            verdicts = await service.answer(request)
        except HTTPException as refusal:
            service.metrics.requests.labels(refusal.status_code).inc()
            raise
        service.metrics.requests.labels(200).inc()
        service.metrics.seconds.observe(time.perf_counter() - start)
        return Response(json.dumps(verdicts), media_type="application/json")

    @app.get("/health")
    async def health(request: Request) -> Health:
        served, error = current.served, current.error
        if error and not service.is_trusted(request):  # The message names files.
            error = "The new guard could not be loaded."
        return Health(
            status="ok", guard=served.fingerprint, classes=len(served.manifest["classes"] or []), reload_error=error
        )

    @app.get("/metrics", response_class=Response, openapi_extra=secured, description="For Prometheus.")
    async def metrics(request: Request) -> Response:
        service.check_token(request)
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def index() -> HTMLResponse:
        return HTMLResponse(page, headers={"Content-Security-Policy": policy})

    if settings.token:
        app.openapi()["components"]["securitySchemes"] = {"bearer": {"type": "http", "scheme": "bearer"}}
    return app
