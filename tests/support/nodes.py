"""Simulates two nodes with two network namespaces that a veth pair joins. Neither can reach any other network."""

import os
import subprocess
import sys
from typing import NamedTuple

from tests.support.fork_server import ADDRESS_VARIABLE, FORKED_MODULES, NAMESPACE_PID_VARIABLE
from tests.support.processes import ProcessRunner, require_namespaces

_UNSHARE_COMMAND = ("unshare", "--net", "--mount")
_HOLD_COMMAND = ("sh", "-c", "echo ready && exec cat")


class Node(NamedTuple):
    process_runner: ProcessRunner
    namespace_pid: int
    address: str

    @property
    def nsenter_command(self):
        options = ["--user", "--net", "--mount", "--preserve-credentials", f"--wd={self.process_runner.directory}"]
        return ["nsenter", "--target", str(self.namespace_pid), *options]

    def run_command(self, *arguments):
        subprocess.run([*self.nsenter_command, *map(str, arguments)], check=True)

    def start_python(self, *arguments, env=None):
        """Start Python in this node's namespaces, which it enters through the fork server or else through nsenter."""
        variables = {"GLOO_SOCKET_IFNAME": "eth0", NAMESPACE_PID_VARIABLE: str(self.namespace_pid)}
        is_forked_module = arguments[0] == "-m" and arguments[1] in FORKED_MODULES
        if is_forked_module and env is None and os.environ.get(ADDRESS_VARIABLE):
            return self.process_runner.start_with_environment([sys.executable, *arguments], os.environ | variables)
        program = [*self.nsenter_command, sys.executable]
        return self.process_runner.start(*arguments, program=program, env=variables | (env or {}))


def create_nodes(process_runner):
    """Return two nodes, which exist until `process_runner` exits."""
    require_namespaces(*_UNSHARE_COMMAND, "--map-root-user", "ip", "link", "add", "type", "veth")
    first_node = _start_node(process_runner, [*_UNSHARE_COMMAND, "--map-root-user"], "10.0.0.1")
    second_node = _start_node(process_runner, [*first_node.nsenter_command, *_UNSHARE_COMMAND], "10.0.0.2")
    first_node.run_command(*f"ip link add eth0 type veth peer name eth0 netns {second_node.namespace_pid}".split())
    for node in (first_node, second_node):
        script = f"ip address add {node.address}/24 dev eth0 && ip link set eth0 up && ip link set lo up"
        node.run_command("sh", "-c", script)
    return first_node, second_node


def _start_node(process_runner, unshare_command, address):
    process = process_runner.start(*_HOLD_COMMAND, program=unshare_command)
    assert process.stdout.readline() == "ready\n"
    return Node(process_runner, process.pid, address)


def start_torchrun(nodes, *arguments, env=None):
    """Start `speedrun` with `arguments` under torchrun, with one process per node, and return the launchers."""
    options = ["--nnodes", len(nodes), "--nproc-per-node", 1, "--master-addr", nodes[0].address]
    return [
        node.start_python(
            "-m", "torch.distributed.run", *options, "--node-rank", rank, "-m", "speedrun", *arguments, env=env
        )
        for rank, node in enumerate(nodes)
    ]


def start_accelerate(nodes, *arguments):
    """Start `speedrun` with `arguments` under `accelerate launch`, with one process per node. Return the launchers."""
    options = ["--multi_gpu", "--num_machines", len(nodes), "--num_processes", len(nodes)]
    options += ["--main_process_ip", nodes[0].address, "--main_process_port", 29500]
    return [
        node.start_python(
            "-m", "accelerate.commands.launch", *options, "--machine_rank", rank, "-m", "speedrun", *arguments
        )
        for rank, node in enumerate(nodes)
    ]
