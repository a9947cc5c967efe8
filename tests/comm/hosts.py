"""Two hosts on one machine: network namespaces that see each other and nothing else."""

import shutil
import subprocess

import pytest

NEAR = "10.9.0.1"
_WIRING = f"""
    set -e
    mount -t tmpfs tmpfs /run
    ip netns add far; ip link add wire type veth peer name wire netns far
    ip address add {NEAR}/24 dev wire; ip link set wire up; ip link set lo up
    ip -n far address add 10.9.0.2/24 dev wire; ip -n far link set wire up; ip -n far link set lo up
    export GLOO_SOCKET_IFNAME=wire
"""


def on_two_hosts(shell, *arguments):
    """The command that runs `shell` on the host at NEAR. There, `ip netns exec far` runs a program on the other."""
    unshare = ["unshare", "--map-root-user", "--net", "--mount"]
    if not shutil.which("unshare") or not shutil.which("ip"):
        pytest.skip("needs unshare and iproute2")
    if (probe := subprocess.run([*unshare, "sh", "-c", _WIRING], capture_output=True, text=True)).returncode:
        pytest.skip(f"this user may not create network namespaces: {probe.stderr.strip()}")
    return [*unshare, "sh", "-c", _WIRING + shell, "sh", *arguments]
