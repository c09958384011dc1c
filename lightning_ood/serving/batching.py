"""Joining the texts of concurrent requests into batches."""

import math
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

SMALL_TOKENS = 256  # A request of up to this many is small.
_BATCH_TOKENS = 1024
_LOW_PRIORITY = 10

Texts = Sequence[str | None]
Work = Callable[[Any, Texts], list[Any]]  # From a key and the texts to an answer for each text.


class QueueFull(Exception):
    """The request would have to wait too long."""


def tokens_in(text: str | None) -> int:
    """An estimate that needs no tokenizer: four bytes a token, and two special ones."""
    return 2 + len((text or "").encode(errors="surrogatepass")) // 4


@dataclass(eq=False)
class _Request:
    """`clock` is the lane's clock at the request's arrival, plus the tokens that it has had answered."""

    key: Hashable
    texts: Texts
    sizes: list[int]
    clock: float
    result: Future[list[Any]] = field(default_factory=Future)
    answers: list[Any] = field(default_factory=list)

    def end_of_next_turn(self) -> float:
        return self.clock + max(self.sizes[len(self.answers)], _BATCH_TOKENS)


class Lane:
    """A queue with its thread. It works a batch at a time, and gives each waiting request an equal share of the tokens.

    This is fair queueing. The lane's clock counts the tokens that a request would have had, had they been shared
    evenly at every moment. The next turn goes to the request whose turn would end first by that clock.

    Args:
        max_tokens: A request is refused if so many wait in requests of about its size or less. So larger ones cannot
            shut it out. One request counts for at most a quarter.
        in_background: Whether the thread gives way to the others when the cores are busy.
    """

    def __init__(self, work: Work, max_tokens: int, in_background: bool) -> None:
        self._work, self._max_tokens, self._closed = work, max_tokens, False
        self._queue, self._changed, self._clock = list[_Request](), threading.Condition(), 0.0
        self._tokens_by_scale = Counter[int]()  # Each scale has requests of twice the size of the one before.
        self._thread = threading.Thread(target=self._run, args=[in_background], daemon=True)
        self._thread.start()

    @property
    def waiting_tokens(self) -> int:
        with self._changed:
            return self._tokens_by_scale.total()

    def submit(self, key: Hashable, texts: Texts, sizes: list[int]) -> Future[list[Any]]:
        """Cancelling the result drops what is left of the request."""
        scale, counted = sum(sizes).bit_length(), min(sum(sizes), math.ceil(self._max_tokens / 4))
        with self._changed:
            if sum(self._tokens_by_scale[each] for each in range(scale + 1)) >= self._max_tokens:
                raise QueueFull
            self._tokens_by_scale[scale] += counted
            request = _Request(key, texts, sizes, self._clock)
            request.result.add_done_callback(lambda _: self._release(scale, counted))
            self._queue.append(request)
            self._changed.notify()
        return request.result

    def close(self) -> None:
        """Wait for the batch in hand. A thread that is inside a library when Python exits can abort the process."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _release(self, scale: int, tokens: int) -> None:
        with self._changed:
            self._tokens_by_scale[scale] -= tokens

    def _run(self, in_background: bool) -> None:
        if in_background and sys.platform == "linux":  # Elsewhere a priority is the whole process's.
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), os.nice(0) + _LOW_PRIORITY)
        while not self._closed:
            self._answer(self._next_batch())

    def _next_batch(self) -> dict[_Request, int]:
        """Return how many texts to take of each request. A batch never waits for more texts to arrive."""
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed)
            waiting = [request for request in self._queue if not request.result.cancelled()]
            waiting.sort(key=_Request.end_of_next_turn)
            batch, room = dict[_Request, int](), _BATCH_TOKENS
            for request in [each for each in waiting if each.key == waiting[0].key]:
                for size in request.sizes[len(request.answers) :]:
                    if batch and size > room:
                        break
                    batch[request], room = batch.get(request, 0) + 1, room - size
                    request.clock += size
                    self._clock += size / len(waiting)
            self._queue = [request for request in waiting if request not in batch]
        return batch

    def _answer(self, batch: dict[_Request, int]) -> None:
        texts = [text for request, count in batch.items() for text in request.texts[len(request.answers) :][:count]]
        try:
            answers = iter(self._work(next(iter(batch)).key, texts) if batch else ())
        except Exception as error:
            for request, count in batch.items():
                if len(batch) > 1:  # One request's fault must not fail the others.
                    self._answer({request: count})
                elif request.result.set_running_or_notify_cancel():
                    request.result.set_exception(error)
            return
        for request, count in batch.items():
            request.answers += [next(answers) for _ in range(count)]
            if len(request.answers) < len(request.texts):
                with self._changed:
                    self._queue.append(request)
            elif request.result.set_running_or_notify_cancel():
                request.result.set_result(request.answers)


class Batcher:
    """Small and large requests have a lane each, so that not even one very long text holds up a small request."""

    def __init__(self, work: Work, max_tokens: int) -> None:
        self.small, self.large = (Lane(work, max_tokens, in_background) for in_background in (False, True))

    def submit(self, key: Hashable, texts: Texts) -> Future[list[Any]]:
        """Only requests with an equal `key` share a batch. `texts` must not be empty."""
        sizes = list(map(tokens_in, texts))
        return (self.small if sum(sizes) <= SMALL_TOKENS else self.large).submit(key, texts, sizes)

    def close(self) -> None:
        self.small.close()
        self.large.close()
