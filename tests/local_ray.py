"""A two-node Ray cluster that stays on 127.0.0.1. By default Ray contacts outside addresses."""

import contextlib
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_NODE = {
    "node_ip_address": "127.0.0.1",
    "include_dashboard": False,
    "num_gpus": 0,
    "resources": {"TPU": 0},
    "num_cpus": 1,
    "object_store_memory": 300_000_000,
}


@contextlib.contextmanager
def local_cluster() -> Iterator[Any]:
    """For a process from `isolated(..., loopback_only=True)` that has not yet imported Ray."""
    if "ray" in sys.modules or not _has_only_loopback():
        raise RuntimeError("start Ray in a fresh process in a loopback-only network namespace")
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.pop("RAY_ADDRESS", None)
        os.environ.update(
            HOME=home,
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_USAGE_STATS_ENABLED="0",
            RAY_USAGE_STATS_REPORT_URL="disabled",
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(32),
        )
        import ray
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            for _ in range(2):
                cluster.add_node(**_NODE)
            ray.init(address=cluster.address, _node_ip_address="127.0.0.1")
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


def _has_only_loopback() -> bool:
    """A new namespace may also list tunnel devices, but they are down and have no route."""
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    return not routes and any(name == "lo" for _, name in socket.if_nameindex())
