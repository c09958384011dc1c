"""Joining the texts of concurrent requests into batches."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

SMALL_TOKENS = 256  # A request of up to this many is small.
_BATCH_TOKENS = 1024
_LOW_PRIORITY = 10

Texts = Sequence[str | None]
Work = Callable[[Any, Texts], list[Any]]  # From the settings and the texts to an answer for each text.


class QueueFull(Exception):
    """The request would have to wait too long."""


def tokens_in(text: str | None) -> int:
    """An estimate that needs no tokenizer: four bytes a token, and two special ones."""
    return 2 + len((text or "").encode()) // 4


@dataclass(eq=False)
class _Request:
    settings: Hashable
    texts: Texts
    sizes: list[int]
    result: Future[list[Any]] = field(default_factory=Future)
    answers: list[Any] = field(default_factory=list)


class Lane:
    """A queue with its thread. Requests take turns, so a long one is worked off a batch at a time.

    Args:
        max_tokens: With so many waiting, further requests are refused.
        in_background: Whether the thread gives way to the others when the cores are busy.
    """

    def __init__(self, work: Work, max_tokens: int, in_background: bool) -> None:
        self.waiting_tokens = 0
        self._work, self._max_tokens = work, max_tokens
        self._queue, self._changed = deque[_Request](), threading.Condition()
        threading.Thread(target=self._run, args=[in_background], daemon=True).start()

    def submit(self, settings: Hashable, texts: Texts, sizes: list[int]) -> Future[list[Any]]:
        request = _Request(settings, texts, sizes)
        request.result.set_running_or_notify_cancel()  # It then cannot be cancelled under the thread's hands.
        with self._changed:
            if self.waiting_tokens >= self._max_tokens:
                raise QueueFull
            self.waiting_tokens += sum(sizes)
            self._queue.append(request)
            self._changed.notify()
        return request.result

    def _run(self, in_background: bool) -> None:
        if in_background and sys.platform == "linux":  # Elsewhere a priority is the whole process's.
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), os.nice(0) + _LOW_PRIORITY)
        while True:
            self._answer(self._next_batch())

    def _next_batch(self) -> dict[_Request, int]:
        """Return how many texts to take of each request. A batch never waits for more texts to arrive."""
        with self._changed:
            self._changed.wait_for(lambda: self._queue)
            batch, room = dict[_Request, int](), _BATCH_TOKENS
            for request in [each for each in self._queue if each.settings == self._queue[0].settings]:
                for size in request.sizes[len(request.answers) :]:
                    if batch and size > room:
                        break
                    batch[request], room = batch.get(request, 0) + 1, room - size
            self._queue = deque(request for request in self._queue if request not in batch)
        return batch

    def _answer(self, batch: dict[_Request, int]) -> None:
        texts = [text for request, count in batch.items() for text in request.texts[len(request.answers) :][:count]]
        try:
            answers = iter(self._work(next(iter(batch)).settings, texts))
        except Exception as error:
            for request, count in batch.items():
                if len(batch) > 1:  # One request's fault must not fail the others.
                    self._answer({request: count})
                else:
                    self._advance(request, len(request.texts), again=False)
                    request.result.set_exception(error)
            return
        for request, count in batch.items():
            unfinished = len(request.answers) + count < len(request.texts)
            self._advance(request, count, again=unfinished)
            request.answers += [next(answers) for _ in range(count)]
            if not unfinished:
                request.result.set_result(request.answers)

    def _advance(self, request: _Request, count: int, again: bool) -> None:
        with self._changed:
            self.waiting_tokens -= sum(request.sizes[len(request.answers) :][:count])
            if again:
                self._queue.append(request)


class Batcher:
    """Small and large requests have a lane each, so that not even one very long text holds up a small request."""

    def __init__(self, work: Work, max_tokens: int) -> None:
        self.small, self.large = (Lane(work, max_tokens, in_background) for in_background in (False, True))

    def submit(self, settings: Hashable, texts: Texts) -> Future[list[Any]]:
        """Only requests with equal `settings` share a batch. `texts` must not be empty."""
        sizes = list(map(tokens_in, texts))
        return (self.small if sum(sizes) <= SMALL_TOKENS else self.large).submit(settings, texts, sizes)
