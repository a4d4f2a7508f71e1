"""Two hosts on this machine: network namespaces joined by a veth pair, with no route to anything else."""

import secrets
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, timeout=60)


@dataclass(frozen=True)
class Host:
    name: str
    address: str
    namespace: str
    hosts_file: Path

    def command(self, *arguments):
        """The command line that runs `arguments` on this host, which has its own name and knows the other's."""
        become = f'hostname {self.name} && mount --bind "$0" /etc/hosts && exec "$@"'
        # `ip netns exec` would mount a new /sys, without the cgroups that slurmd looks for.
        enter = ["nsenter", f"--net=/run/netns/{self.namespace}", "unshare", "--uts", "--mount"]
        return [*enter, "sh", "-c", become, str(self.hosts_file), *map(str, arguments)]

    def set_link(self, state):
        ip("-n", self.namespace, "link", "set", "wire", state)


@contextmanager
def two_hosts(folder):
    names = folder / "hosts"
    hosts = [Host(f"node{n}", f"10.213.0.{n}", f"medtrain-{secrets.token_hex(3)}", names) for n in (1, 2)]
    names.write_text("127.0.0.1 localhost\n" + "".join(f"{host.address} {host.name}\n" for host in hosts))
    first, second = (host.namespace for host in hosts)
    try:
        for host in hosts:
            ip("netns", "add", host.namespace)
        ip("-n", first, "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", second)
        for host in hosts:
            ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "wire")
            ip("-n", host.namespace, "link", "set", "lo", "up")
            host.set_link("up")
        yield hosts
    finally:
        for host in hosts:
            subprocess.run(["ip", "netns", "delete", host.namespace], timeout=60)
