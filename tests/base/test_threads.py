"""Blocks of models, of rows and of streams give the same answers in several threads as in one."""

import threading

import numpy as np
import pytest
from helpers import close, flat
from threadpoolctl import threadpool_info, threadpool_limits

import expfam_jax as ef
from expfam_jax._src.base import precision
from expfam_jax._src.base.backend import host, xp
from expfam_jax._src.base.threads import map_in_threads
from expfam_jax._src.glm.streaming import batches

pytestmark = pytest.mark.core
RNG, POISSON = np.random.default_rng(0), ef.families.Poisson()
X, Y = RNG.normal(size=(60, 2)), RNG.poisson(3.0, (23, 60))
TALL = RNG.normal(size=(90_000, 50))


def blas_threads():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


@pytest.fixture
def two_threads():
    with threadpool_limits(2, "blas"):
        if blas_threads() != {2}:
            pytest.skip("the threads of this BLAS cannot be set")
        yield
        assert blas_threads() == {2}


def test_items_run_at_once_on_the_host_and_come_back_in_order(two_threads):
    meeting = threading.Barrier(2, timeout=60)

    def work(item):
        meeting.wait()
        inner = map_in_threads(lambda _: threading.get_ident(), range(3), set)
        return item, xp.on_host, inner == {threading.get_ident()}, precision.data_epsilon() > 0

    def run():
        return map_in_threads(work, range(10), list)

    assert precision.run_on_host(run, like=np.zeros(1, np.float32)) == [
        (k, True, True, True) for k in range(10)
    ]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_stops_the_reading_and_gives_blas_its_threads_back(two_threads, error):
    def work(item):
        if item == 3:
            raise error

    with host(), pytest.raises(error):
        map_in_threads(work, items := iter(range(1000)), list)
    assert next(items) < 10


def test_one_blas_thread_means_no_other_threads():
    with threadpool_limits(1, "blas"), host():
        assert map_in_threads(lambda _: threading.get_ident(), range(5), set) == {threading.get_ident()}


def stream():
    return ({"X": X, "y": y} for y in Y)


FITS = {
    "batch": lambda: ef.glm.fit_many(POISSON, X, Y, batch_size=4),
    "scan": lambda: ef.glm.scan(POISSON, X, Y[0], Y[1:].T, test="lr", batch_size=4).pvalue,
    "rows": lambda: ef.glm.fit(POISSON, TALL, np.tile(Y[0], 1500)).coef,
    "sample": lambda: ef.families.Gamma().fit(np.tile(Y[0] + 1.0, 20_000)).theta,
    "stream": lambda: ef.glm.fit_stream(POISSON, stream),
}


@pytest.mark.parametrize("name", FITS)
def test_fits_do_not_depend_on_the_threads(name, two_threads, monkeypatch):
    monkeypatch.setattr(batches, "_BLOCK_ENTRIES", 1)
    threaded = FITS[name]()
    with threadpool_limits(1, "blas"):
        close(flat(threaded), flat(FITS[name]()), 1e-12)
