"""The options of the server, and running it. `lightning serve` and an export's `serve.py` both end here."""

import ipaddress
import os
import signal
import socket
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .reloading import CannotServe, Current

TOKEN_VARIABLE = "LIGHTNING_OOD_TOKEN"
PACKAGES = ("fastapi", "uvicorn", "prometheus_client")


def count(value: str) -> int:
    if (number := int(value)) < 1:
        raise ArgumentTypeError("give a whole number of at least 1")
    return number


def add_options(parser: ArgumentParser) -> None:
    parser.epilog = f"If the environment variable {TOKEN_VARIABLE} is set, requests must have it as their bearer token."
    about = "0.0.0.0 lets other machines in, and needs a token or --no_token (default: 127.0.0.1)"
    parser.add_argument("--host", default="127.0.0.1", help=about)
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free one (default: 8000)")
    parser.add_argument("--no_token", action="store_true", help="start without a token, though others can reach --host")
    about = "without a token, answer under this name too, beside localhost and addresses; it can be repeated"
    parser.add_argument("--allow_host", action="append", default=[], metavar="NAME", help=about)
    parser.add_argument("--log", type=Path, metavar="FILE", help="add each text and its verdict to this .jsonl file")
    parser.add_argument(
        "--threads", type=count, help="the cores to compute on (default: all, and for an export up to 8)"
    )
    limits = parser.add_argument_group("limits")
    limits.add_argument("--max_body", type=count, default=1_000_000, metavar="BYTES", help="default: 1000000")
    limits.add_argument("--max_texts", type=count, default=256, metavar="N", help="in one request (default: 256)")
    about = "with so many waiting, a request gets 503 (default: 20000)"
    limits.add_argument("--max_queue", type=count, default=20_000, metavar="TOKENS", help=about)


def run(folder: Path, open_guard: Callable[[Path], Any], options: Namespace) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish the requests that have begun."""
    import uvicorn

    from .app import Settings, create_app

    if (token := os.environ.get(TOKEN_VARIABLE)) is not None and not token.strip():
        raise CannotServe(f"{TOKEN_VARIABLE} is set, but empty. Give it a token, or unset it.")
    if options.log and options.log.suffix != ".jsonl":
        raise CannotServe(f"--log {options.log} is written as JSON Lines. End its name in .jsonl.")
    with _listening(options.host, options.port, may_be_public=bool(token) or options.no_token) as listener:
        earlier = signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # Exiting removes the guard's private copy.
        try:
            current = Current(folder, open_guard)
        finally:
            signal.signal(signal.SIGTERM, earlier)
        settings = Settings(
            max_body=options.max_body,
            max_texts=options.max_texts,
            max_queue=options.max_queue,
            token=token and token.strip(),
            log=options.log,
            allowed_hosts=tuple(options.allow_host),
        )
        config = uvicorn.Config(create_app(current, settings), log_level="warning", timeout_graceful_shutdown=120)
        server = uvicorn.Server(config)
        for number in (signal.SIGINT, signal.SIGTERM):  # After draining, uvicorn raises the signal again.
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        sys.setswitchinterval(0.0005)  # Or a small request would wait 5 ms each time for a large one's Python code.
        host, port = listener.getsockname()[:2]
        print(f"Serving {folder} at http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
        server.run([listener])


def _listening(host: str, port: int, may_be_public: bool) -> socket.socket:
    """The port is taken before the guard loads, so that a clash shows at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = str(socket.getaddrinfo(host or "0.0.0.0", None, family)[0][4][0])
        if not may_be_public and not ipaddress.ip_address(address).is_loopback:
            raise CannotServe(
                f"At {address}, other machines could use the guard. Set {TOKEN_VARIABLE} to a secret that requests "
                "must have as their bearer token. To let everyone in, add --no_token."
            )
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError, UnicodeError) as error:
        raise CannotServe(f"Cannot listen at {host}:{port}: {error}. Choose another --host or --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
