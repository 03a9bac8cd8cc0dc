"""How many threads join in a batch."""

import os
import subprocess

import pytest

from replay_tf.core.threads.helpers import USUAL_CORES
from tests.helpers import python

# A mount namespace of its own, in which the child sees the files of a container's control group.
IN_A_CONTAINER = """
    mount -t tmpfs none /sys/fs/cgroup && cd /sys/fs/cgroup && mkdir cpu && {} && cd - >/dev/null &&
    exec "$@"
"""


def in_a_container(setup, command, **options):
    shell = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        IN_A_CONTAINER.format(setup),
        "sh",
    ]
    return subprocess.run([*shell, *command], capture_output=True, **options)


@pytest.mark.skipif(not os.path.isdir("/sys/fs/cgroup"), reason="CPU quotas are Linux's")
@pytest.mark.parametrize(
    ("setup", "quota"),
    [
        ("echo 100000 100000 >cpu.max", 1),
        ("echo 50000 >cpu/cpu.cfs_quota_us && echo 100000 >cpu/cpu.cfs_period_us", 1),
        ("echo max 100000 >cpu.max", USUAL_CORES),
    ],
)
def test_threads_follow_a_container_s_cpu_quota(setup, quota):
    if in_a_container("true", ["true"]).returncode:
        pytest.skip("this user cannot make a mount namespace")
    code = "from replay_tf.core.threads.helpers import helpers; print(helpers.most)"
    command, options = python(code)
    done = in_a_container(setup, command, **options)
    assert done.returncode == 0, done.stderr
    assert 1 + int(done.stdout) == min(quota, len(os.sched_getaffinity(0)))
