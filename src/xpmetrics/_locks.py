"""Locks that a forked child never inherits in a held state."""

import os
import threading


def fork_safe_lock() -> threading.RLock:
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock
