"""Calls from many threads and from forked children, and the CPU engine's own threads."""

import functools
import os
import subprocess
import sys
import textwrap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import xpmetrics as xm
from xpmetrics._engines.cpu import launch
from xpmetrics._threads import enlist, run_together, thread_limit

METRICS = ["r2", "mae", "pearson", "max_error"]


@pytest.fixture
def together():
    """Runs `work(index)` on eight threads that start at once and switch often."""
    interval, barrier = sys.getswitchinterval(), threading.Barrier(8)
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(8) as pool:
        yield lambda work: list(pool.map(lambda i: (barrier.wait(60), work(i))[1], range(8)))
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("size", [50, 400_000])
@pytest.mark.parametrize("xp", [np, torch])
def test_threads_that_share_a_launch_keep_their_own_data(together, xp, size):
    @xm.metric(best=None, direction=None, listed=False)
    def unseen(xp, y_true, y_pred):  # so that all threads trace and compile it at once
        return xp.mean(y_pred - y_true) + xp.var(y_pred)

    def work(index):
        y_true = xp.arange(size, dtype=xp.float64) % 2
        return [float(unseen(y_true, y_true + index + turn)) for turn in range(20)]

    np.testing.assert_allclose(together(work), np.add.outer(range(8), range(20)) + 0.25, 1e-12)


def test_threads_that_fill_and_clear_the_caches(together):
    def work(index):
        alphas = np.linspace(0, 1, 1600)[index::8]
        return [xm.mean_pinball_loss([1.0], [0.0], alpha=alpha) - alpha for alpha in alphas]

    assert not np.any(together(work))


def test_threads_that_share_an_accumulator_lose_no_batch(together):
    accumulator = xm.Accumulator("bias")
    together(lambda i: [accumulator.update(np.zeros(9), np.full(9, 2.0**i)) for _ in range(100)])
    assert accumulator.compute()["bias"] == 255 / 8


def test_a_forced_engine_belongs_to_its_thread():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with xm.use_engine("portable"):
            assert pool.submit(xm.engine_for, [1], [1]).result() == "cpu"


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1_000_003,), {}),
        ((300_001, 3), {"axis": 0}),
        ((700, 1500), {"axis": 0}),
        ((700, 1500), {"axis": 1}),
        ((1_000_003,), {"groups": np.arange(1_000_003) % 7}),
    ],
)
def test_any_number_of_threads_gives_the_same_bits(monkeypatch, shape, options):
    y_true, y_pred = np.random.default_rng(0).normal(size=(2, *shape))
    teams = []
    monkeypatch.setattr(launch, "enlist", lambda job, n: teams.append(n + 1) or enlist(job, n))
    results = []
    for threads in (1, 2, 3):
        monkeypatch.setenv("XPMETRICS_NUM_THREADS", str(threads))
        results.append(xm.evaluate(y_true, y_pred, METRICS, **options).to_python())
    assert teams == [1, 2, 3]
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize(
    ("own", "openmp", "of_torch", "expected"),
    [
        ("", "", 64, 6),
        ("", "4,2", 64, 4),
        ("", "4", 3, 3),
        ("9", "1", 1, 9),
        ("many", "0", 64, 6),
    ],
)
def test_thread_limits(monkeypatch, own, openmp, of_torch, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6), raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: of_torch)
    monkeypatch.setenv("XPMETRICS_NUM_THREADS", own)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    assert thread_limit() == expected


def test_forked_children_compile_and_use_threads():
    """The parent forks with a pool of workers, and while another thread compiles."""
    script = """
        import atexit, multiprocessing, threading
        import numpy as np
        import xpmetrics as xm
        from xpmetrics._plan import rules

        y = np.arange(2.0**21)
        def child(shift):
            assert xm.mean_bias_error(y, y + shift) == shift
            assert xm.evaluate(y, y + shift, ["medae", "r2"])["medae"] == shift
        def fork(shift):
            process = multiprocessing.get_context("fork").Process(target=child, args=[shift])
            process.daemon = True
            process.start()
            process.join(20)
            assert process.exitcode == 0, shift
        def compile_more():
            for name in ("mape", "smape", "msle", "huber", "pearson", "kge", "log_cosh", "ccc"):
                xm.evaluate([1.0, 2], [2.0, 3], name)

        xm.r2_score(y, y)
        busy = threading.Thread(target=compile_more)
        busy.start()
        for shift in (1, 2, 3):
            fork(shift)
        busy.join()

        # Again, with the other thread held in the middle of planning.
        begun, forked, merge = threading.Event(), threading.Event(), rules.merge
        def held_merge(*states):
            rules.merge = merge
            begun.set()
            forked.wait()
            return merge(*states)
        rules.merge = held_merge
        busy = threading.Thread(target=xm.cosine_similarity, args=(y, y), daemon=True)
        busy.start()
        begun.wait()
        fork(4)
        forked.set()
        busy.join()
        atexit.register(lambda: print(xm.r2_score(y, y)))  # no thread can start any more
    """
    environment = os.environ | {"XPMETRICS_NUM_THREADS": "2", "XPMETRICS_CACHE_DIR": ""}
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, "1.0\n"), done.stderr


def test_a_call_needs_no_worker_and_leaves_its_arrays_with_none(monkeypatch):
    monkeypatch.setenv("XPMETRICS_NUM_THREADS", "2")
    release = threading.Event()
    enlist(release.wait, 16)  # keeps every worker busy
    try:
        y = np.arange(2.0**22)
        assert xm.mean_bias_error(y, y + 1) == 1
        alive = weakref.ref(y)
        del y
        assert alive() is None
    finally:
        release.set()


@pytest.mark.parametrize("failing", range(4))
def test_shared_jobs_keep_their_order_and_pass_on_errors(monkeypatch, failing):
    monkeypatch.setenv("XPMETRICS_NUM_THREADS", "3")
    jobs = [functools.partial(divmod, 12, divisor) for divisor in (1, 2, 3, 4)]
    assert run_together(jobs) == [(12, 0), (6, 0), (4, 0), (3, 0)]
    jobs[failing] = [].pop
    with pytest.raises(IndexError):
        run_together(jobs)


def test_workers_do_nothing_for_a_call_that_was_interrupted(monkeypatch):
    def interrupted(job, count):
        job()
        raise KeyboardInterrupt

    accumulator, y = xm.Accumulator("mae", axis=1), np.ones((250, 6000))
    accumulator.update(y, y)
    monkeypatch.setattr(launch, "enlist", interrupted)
    with pytest.raises(KeyboardInterrupt):
        accumulator.update(y, y + 1)
    assert not accumulator.compute()["mae"].any()
