"""The progress bar of every long operation."""

from __future__ import annotations

import threading

from tqdm import tqdm


class ProgressBar(tqdm):
    """tqdm with a thread lock, since only one process draws.

    tqdm's default is a multiprocessing lock. From Python 3.14 that is a named semaphore, which starts a resource
    tracker process, and the tracker reports a leak whenever its parent is killed or calls `os._exit`.
    """


ProgressBar.set_lock(threading.RLock())
