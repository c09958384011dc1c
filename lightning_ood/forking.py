"""Makes `fork` wait until no other thread is computing, since the child would inherit that thread's locks, held."""

import os
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_LONGEST_WAIT = 120  # Seconds. The work may itself be waiting for the fork, if a user's encoder starts processes.


class _Gate:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.depths: Counter[int] = Counter()  # By thread.
        self.forks_waiting = 0
        self.was_used = False

    def close(self) -> None:
        self.changed.acquire()
        if threading.get_ident() not in self.depths:  # Otherwise the others may be waiting for this thread.
            self.forks_waiting += 1
            try:
                if not self.changed.wait_for(lambda: not self.depths, _LONGEST_WAIT):
                    warnings.warn("Forking while another thread uses a guard. The child may hang.", stacklevel=1)
            finally:
                self.forks_waiting -= 1

    def open(self) -> None:
        self.changed.notify_all()
        self.changed.release()


_gate = _Gate()


@contextmanager
def without_forks() -> Iterator[None]:
    """Hold back other threads' forks until the block ends. Many threads can be in such blocks at once."""
    gate, thread = _gate, threading.get_ident()
    with gate.changed:
        gate.changed.wait_for(lambda: thread in gate.depths or not gate.forks_waiting)
        gate.depths[thread] += 1
        gate.was_used = True
    try:
        yield
    finally:
        with gate.changed:
            gate.depths -= Counter([thread])
            gate.changed.notify_all()


def _start_child() -> None:
    global _gate
    if _gate.was_used and "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)  # OpenMP's threads are gone, and the child would wait for them.
    with suppress(KeyError, AttributeError):  # All progress bars share two locks, also outside our blocks.
        locks = sys.modules["tqdm.std"].TqdmDefaultWriteLock
        locks.th_lock._at_fork_reinit()
        locks.mp_lock._semlock._after_fork()
    _gate = _Gate()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: _gate.close(), after_in_parent=lambda: _gate.open(), after_in_child=_start_child)
