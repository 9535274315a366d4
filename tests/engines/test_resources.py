import pytest

from fedcausal_app.engines.resources import Resources, divide
from fedcausal_app.engines.simulation import federation_config


@pytest.mark.parametrize(
    ("sites", "cores", "gpus", "threads", "expected"),
    [
        (10, 2, 0, None, Resources(2, 1, 0)),
        (3, 16, 0, None, Resources(3, 5, 0)),
        (10, 1, 0, 4, Resources(1, 4, 0)),
        (3, 16, 1, None, Resources(3, 5, 0.33)),
        (10, 16, 1, None, Resources(4, 4, 0.25)),
        (10, 64, 4, 2, Resources(10, 2, 0.33)),
        (2, 64, 8, None, Resources(2, 32, 1)),
    ],
)
def test_cores_and_gpus_are_shared_out(sites, cores, gpus, threads, expected, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert divide(sites, cores, gpus, threads) == expected


def test_omp_num_threads_lowers_only_the_default(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2,1")
    assert [divide(2, 16, 0, threads).threads for threads in (None, 4)] == [2, 4]


def test_flower_is_asked_for_the_gpu_share():
    assert "client-resources-num-gpus=0.25" in federation_config(10, divide(10, 16, 1, None))
