import pytest
import torch

from fedcausal_app import InputError
from fedcausal_app.engines.gpu_probe import cluster_has_gpus, probe_device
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


@pytest.mark.parametrize(("gigabytes", "workers"), [(3, 1), (12, 2), (80, 4)])
def test_a_small_card_gets_fewer_workers(gigabytes, workers):
    assert divide(10, 16, 1, None, gigabytes * 2**30).workers == workers


def test_another_process_asks_for_the_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # which that process does not see
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    with pytest.raises(InputError, match="'cuda' is not available"):
        probe_device("cuda")


def test_a_cluster_picks_the_card():
    assert (cluster_has_gpus("head:1", "cuda"), cluster_has_gpus("head:1", "cpu")) == (True, False)
    with pytest.raises(InputError, match="device=cuda"):
        cluster_has_gpus("head:1", "cuda:1")
