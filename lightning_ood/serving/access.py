"""Keeps web pages away from a server that has no token. A browser can reach it even on loopback."""

import ipaddress
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class RefusesOtherSites:
    """Middleware that answers with 403 if a page of another site may have sent the request.

    Args:
        allowed_hosts: The server's further names, beside `localhost` and its addresses.
    """

    def __init__(self, app: ASGIApp, allowed_hosts: Collection[str]) -> None:
        self._app, self._allowed_hosts = app, set(map(_name_in, allowed_hosts))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        cause = scope["type"] == "http" and self._cause_to_refuse(Headers(scope=scope))
        answer = JSONResponse({"detail": cause}, 403) if cause else self._app
        await answer(scope, receive, send)

    def _cause_to_refuse(self, headers: Headers) -> str | None:
        remedy = "If it is yours, start the server with --allow_host NAME, or with a token."
        host = headers.get("host", "localhost")  # Some health probes send none. A browser always does.
        if not self._is_own_name(_name_in(host)):
            return f"This server does not answer under the name {host[:100]!r}. {remedy}"
        if (origin := headers.get("origin")) is None:
            return None
        site = origin.partition("://")[2]
        is_own_page = site == host or headers.get("sec-fetch-site") == "same-origin"  # A proxy may change the host.
        if is_own_page or _name_in(site) in self._allowed_hosts:
            return None
        return f"This server does not answer the pages of {origin[:100]!r}. {remedy}"

    def _is_own_name(self, name: str) -> bool:
        """Whoever owns a domain can point it at this machine (DNS rebinding). Nobody can do that with an address."""
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return name == "localhost" or name in self._allowed_hosts
        return True


def _name_in(host: str) -> str:
    """Drop the port, and the brackets of an IPv6 address."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower().removesuffix(".")
