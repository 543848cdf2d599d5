import pytest
from distributed import Client, LocalCluster


@pytest.fixture(scope="module")
def client():
    options = {
        "host": "127.0.0.1",
        "protocol": "tcp",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        yield client
