"""Locks that a forked child never inherits in a held state."""

import os
import threading


def fork_safe_lock(lock: "threading.RLock | None" = None) -> threading.RLock:
    """A fork waits for `lock`, or a new one. It takes the latest such lock first."""
    lock = lock or threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock
