"""Several hosts on one Linux machine, as network namespaces that reach only each other. Needs root and iproute2."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from litflock.common.errors import UsageError

INTERFACE = "eth0"
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    def command(self, command: Sequence[str]) -> list[str]:
        """The command, run on this host."""
        return ["ip", "netns", "exec", self.namespace, "env", f"GLOO_SOCKET_IFNAME={INTERFACE}", *command]

    def bytes_sent(self) -> int:
        return json.loads(_ip(self.namespace, f"-s -j link show {INTERFACE}"))[0]["stats64"]["tx"]["bytes"]


def can_make_hosts() -> bool:
    if not shutil.which("ip") or not shutil.which("unshare") or os.geteuid() != 0:
        return False
    return subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode == 0


@contextmanager
def hosts(count: int, delay_ms: float = 0, mbps: float = 0) -> Iterator[list[Host]]:
    """Hosts on one switch. A packet from one to another takes `delay_ms` longer, by way of vde-wirefilter.

    With `mbps`, a host sends no more than that, and receives no more.
    """
    if not can_make_hosts() or (delay_ms and not (shutil.which("wirefilter") and shutil.which("vde_switch"))):
        raise UsageError("This needs root, and the packages iproute2, vde-switch and vde-wirefilter.")
    switch = f"litflock-{uuid.uuid4().hex[:8]}"
    made = [Host(f"{switch}-{index}", f"10.77.0.{index + 1}") for index in range(count)]
    with ExitStack() as stack:
        for namespace in (switch, *(host.namespace for host in made)):
            subprocess.run(["ip", "netns", "add", namespace], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", namespace])
            _ip(namespace, "link set lo up")
        _ip(switch, "link add net up type bridge")
        for index, host in enumerate(made):
            _ip(switch, f"link add port{index} up type veth peer name {INTERFACE} netns {host.namespace}")
            _ip(host.namespace, f"address add {host.address}/24 dev {INTERFACE}")
            _ip(host.namespace, f"link set {INTERFACE} up")
            bridge = _slow_wire(switch, index, delay_ms / 2, stack) if delay_ms else "net"
            _ip(switch, f"link set port{index} master {bridge}")
            for namespace, device in ((host.namespace, INTERFACE), (switch, f"port{index}")) if mbps else ():
                limit = f"qdisc add dev {device} root tbf rate {mbps:g}mbit burst 80kb latency 400ms"
                subprocess.run(["tc", "-n", namespace, *limit.split()], check=True)
        yield made


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def run_module(
    module: str, argv: Sequence[str], processes: int, *, delay_ms: float = 0, mbps: float = 0, threads: int = 1
) -> None:
    """Run `python -m module` as each rank of a job: on loopback, or over slow links on one host each."""
    port = free_port()
    with ExitStack() as stack:
        network = stack.enter_context(hosts(processes, delay_ms, mbps)) if delay_ms or mbps else None
        shared = {"MASTER_ADDR": network[0].address if network else "127.0.0.1", "MASTER_PORT": port}
        shared |= {"WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": 1, "LOCAL_RANK": 0, "OMP_NUM_THREADS": threads}
        shared |= {"TORCHELASTIC_RUN_ID": "benchmark", "GLOO_SOCKET_IFNAME": INTERFACE if network else _LOOPBACK}
        ranks = []
        for rank in range(processes):
            variables = {**shared, "RANK": rank, "GROUP_RANK": rank}
            command = ["env", *(f"{name}={value}" for name, value in variables.items()), sys.executable]
            command += ["-m", module, *argv]
            ranks.append(stack.enter_context(subprocess.Popen(network[rank].command(command) if network else command)))
            stack.callback(ranks[-1].kill)
        # The others would wait for a failed rank until their time limit.
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.2)
        if any(codes):
            raise SystemExit("A rank failed.")


def _slow_wire(switch: str, index: int, delay_ms: float, stack: ExitStack) -> str:
    """A bridge that reaches the switch through a delay in both directions."""
    near, far, bridge = f"near{index}", f"far{index}", f"wire{index}"
    _ip(switch, f"link add {bridge} up type bridge")
    for tap, master in ((near, bridge), (far, "net")):
        _ip(switch, f"tuntap add {tap} mode tap")
        _ip(switch, f"link set {tap} up master {master} txqueuelen 10000")
    hub_path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/hub"
    hub = ["vde_switch", "--hub", "--tap", near, "--sock", hub_path]
    wire = ["sh", "-c", 'until [ -e "$0/ctl" ]; do sleep 0.1; done; exec wirefilter -v "$0:tap://$1" -d "$2"']
    for command in (hub, [*wire, hub_path, far, f"{delay_ms:g}"]):
        # Both end when their input does.
        quiet = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
        process = stack.enter_context(subprocess.Popen(["ip", "netns", "exec", switch, *command], **quiet))  # type: ignore[call-overload]
        stack.callback(process.kill)
    return bridge


def _ip(namespace: str, arguments: str) -> str:
    return subprocess.run(
        ["ip", "-n", namespace, *arguments.split()], check=True, stdout=subprocess.PIPE, text=True
    ).stdout
