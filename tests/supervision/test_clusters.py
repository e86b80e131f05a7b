"""Nodes in network namespaces of their own, and restarts that the nodes count differently."""

import ctypes
import os
import shutil
import socket
import subprocess
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist
from ranks import assert_all_fail, on_ranks, outcomes
from toys import PlainSGD, assert_same, fit, loader, report, trainer

_CLONE_NEWNET = 0x40000000
_CLONE_NEWUTS = 0x04000000
_CLONE_NEWNS = 0x00020000


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@pytest.fixture
def nodes():
    """Two namespaces with one link between them, and no way out."""
    names = [f"dpx-{os.getpid()}-{node}" for node in range(2)]
    try:
        for name in names:
            ip("netns", "add", name)
        ip("-n", names[0], "link", "add", "cluster0", "type", "veth", "peer", "cluster1", "netns", names[1])
        for node, name in enumerate(names):
            ip("-n", name, "address", "add", f"192.0.2.{node + 1}/24", "dev", f"cluster{node}")
            ip("-n", name, "link", "set", f"cluster{node}", "up")
            ip("-n", name, "link", "set", "lo", "up")
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"network namespaces need iproute2 and the rights to make them: {error}")
    else:
        yield names
    finally:
        for name in names if shutil.which("ip") else ():
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def become_node(names, node):
    """A host as Debian sets it up: to itself, its name is 127.0.1.1."""
    libc = ctypes.CDLL(None)
    assert libc.setns(os.open(f"/run/netns/{names[node]}", os.O_RDONLY), _CLONE_NEWNET) == 0
    assert libc.unshare(_CLONE_NEWUTS | _CLONE_NEWNS) == 0
    hosts = Path(f"hosts-{node}").absolute()
    hosts.write_text(f"127.0.0.1 localhost\n127.0.1.1 node{node}\n192.0.2.{2 - node} node{1 - node}\n")
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "--bind", hosts, "/etc/hosts"], check=True)
    socket.sethostname(f"node{node}")


def two_nodes(names, interface=None):
    def go():
        become_node(names, int(os.environ["NODE_RANK"]))
        os.environ.pop("GLOO_SOCKET_IFNAME")
        if interface:
            os.environ["GLOO_SOCKET_IFNAME"] = interface
        fitted, model = trainer("ddp", 1, num_nodes=2), PlainSGD()
        fitted.fit(model, loader())
        return report(fitted, model)

    return outcomes(go, 2, environment=lambda node: {"NODE_RANK": str(node), "LOCAL_RANK": "0", "MASTER_ADDR": "node0"})


def test_nodes_whose_names_resolve_to_loopback_find_each_other(nodes):
    for result in two_nodes(nodes):
        assert result.error is None
        assert_same(result.value, fit("stock", 1))


def test_an_interface_that_does_not_work_is_named(nodes):
    assert_all_fail(two_nodes(nodes, "eth9"), "set GLOO_SOCKET_IFNAME", "Here it is eth9", "cluster")


def test_workers_meet_in_a_used_store_whatever_their_restart_counts():
    def go():
        fitted, model = trainer("ddp", 1, num_nodes=2), PlainSGD()
        fitted.fit(model, loader())
        return report(fitted, model)

    def attempts():
        """As torchrun's agent does, this process keeps the store."""
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(seconds=30))
        store.add("dpx/tickets", 1)  # Of a worker that died before it was answered.
        shared = {"MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True", "LOCAL_RANK": "0"}
        return [
            on_ranks(
                go,
                2,
                environment=lambda node, counts=counts: (
                    shared | {"NODE_RANK": str(node), "TORCHELASTIC_RESTART_COUNT": counts[node]}
                ),
            )[0]
            for counts in ("00", "10", "10")
        ]

    for run in on_ranks(attempts)[0]:
        assert_same(run, fit("stock", 1))
