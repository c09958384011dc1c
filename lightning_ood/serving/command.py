"""The options of the server, and running it. `lightning serve` and an export's `serve.py` both end here."""

import ipaddress
import logging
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

log = logging.getLogger(__name__)


def count(value: str) -> int:
    if (number := int(value)) < 1:
        raise ArgumentTypeError("give a whole number of at least 1")
    return number


def add_options(parser: ArgumentParser) -> None:
    parser.epilog = f"If the environment variable {TOKEN_VARIABLE} is set, requests must have it as their bearer token."
    parser.add_argument("--host", default="127.0.0.1", help="0.0.0.0 lets other machines in (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free one (default: 8000)")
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
        raise CannotServe(f"{TOKEN_VARIABLE} is set, but empty. Give it a token, or unset it to let anyone in.")
    if options.log and options.log.suffix != ".jsonl":
        raise CannotServe(f"--log {options.log} is written as JSON Lines. End its name in .jsonl.")
    with _listening(options.host, options.port) as listener:
        earlier = signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # Exiting removes the guard's private copy.
        try:
            current = Current(folder, open_guard)
        finally:
            signal.signal(signal.SIGTERM, earlier)
        settings = Settings(
            options.max_body, options.max_texts, options.max_queue, token and token.strip(), options.log
        )
        config = uvicorn.Config(create_app(current, settings), log_level="warning", timeout_graceful_shutdown=120)
        server = uvicorn.Server(config)
        for number in (signal.SIGINT, signal.SIGTERM):  # After draining, uvicorn raises the signal again.
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        sys.setswitchinterval(0.0005)  # Or a small request would wait 5 ms each time for a large one's Python code.
        host, port = listener.getsockname()[:2]
        if not token and not ipaddress.ip_address(host).is_loopback:
            log.warning(
                "Anyone who can reach this machine can use the guard. To require a token, set %s.", TOKEN_VARIABLE
            )
        print(f"Serving {folder} at http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
        server.run([listener])


def _listening(host: str, port: int) -> socket.socket:
    """The port is taken before the guard loads, so that a clash shows at once."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise CannotServe(f"Cannot listen at {host}:{port}: {error}. Choose another --host or --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
