"""Starts `python -m MODULE` by forking a server that has already imported the module's libraries.

Imports take a new interpreter 1 s for the core and 9 s for the trainers, which would be half of the tests' time.
A forked process has its own pid, standard streams, environment and directory, but is not a child of its requester.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import warnings

# The variable that holds a server's socket path. Forked processes inherit it, and start their own subprocesses there.
ADDRESS_VARIABLE = "SPEEDRUN_TEST_FORK_SERVER"
# The variable that holds the socket path of the server for tests/trainers.
TRAINER_ADDRESS_VARIABLE = "SPEEDRUN_TEST_TRAINER_FORK_SERVER"
# The variable that holds the pid of a process whose user, network and mount namespaces a forked process joins.
NAMESPACE_PID_VARIABLE = "SPEEDRUN_TEST_NAMESPACE_PID"
FORKED_MODULES = {
    "accelerate.commands.launch",
    "actors.runtime.worker",
    "openenv.cli",
    "speedrun",
    "torch.distributed.run",
    "trainers.jobs.entrypoint",
    "trainers.grpo.actor_worker",
    "trainers.pipeline.worker",
}
# What a server imports for the processes of a training run.
TRAINER_MODULES = (
    "actors.backends.transformers_agent",
    "trainers.pipeline.preflight",
    "trainers.evaluation.adapters",
    "trainers.grpo.trainer",
    "trainers.sft",
)
_MAX_REQUEST_BYTES = 2**17


class ForkingPopen(subprocess.Popen):
    """Forks `python -m` for `FORKED_MODULES` if the new environment names a server, and is `Popen` otherwise."""

    _connection = None
    # asyncio starts this module, and can only wait for a real child. So it gets one that relays the exit status.
    _RELAYED_MODULE = "actors.runtime.worker"

    def _execute_child(self, args, *options):
        _, _, _, _, cwd, env, _, _, is_shell, *pipes = options[:15]
        env = dict(os.environ if env is None else env)
        arguments = [] if is_shell else [str(argument) for argument in args[1:] if argument not in ("-u", "-P")]
        if not (env.get(ADDRESS_VARIABLE) and arguments[:1] == ["-m"] and arguments[1] in FORKED_MODULES):
            return super()._execute_child(args, *options)
        if arguments[1] == self._RELAYED_MODULE:
            return super()._execute_child([sys.executable, "-I", "-S", __file__, "relay", *args], *options)
        stdin, _, _, stdout, _, stderr = pipes
        descriptors = [inherited if pipe == -1 else pipe for inherited, pipe in enumerate((stdin, stdout, stderr))]
        request = {
            "arguments": arguments[1:],
            "directory": os.path.abspath(cwd or "."),
            "environment": env,
            "has_safe_path": "-P" in args or bool(env.get("PYTHONSAFEPATH")),
        }
        self._connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._connection.connect(env[ADDRESS_VARIABLE])
        socket.send_fds(self._connection, [json.dumps(request).encode()], descriptors)
        self.pid = int(self._connection.recv(32))
        return self._close_pipe_fds(*pipes)

    def poll(self):
        if self._connection is None:
            return super().poll()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout=None):
        if self._connection is None:
            return super().wait(timeout)
        if self.returncode is None:
            if not select.select([self._connection], [], [], timeout and max(timeout, 0))[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._connection:
                self.returncode = int(self._connection.recv(32))
        return self.returncode


@contextlib.contextmanager
def run_fork_server(*modules, python=sys.executable, env=None):
    """Yield the address of a server that imports `modules` in the environment `env`, or "" where none can run."""
    if sys.platform != "linux":  # Forking a process that has loaded system frameworks is unsafe on macOS.
        yield ""
        return
    with tempfile.TemporaryDirectory() as directory:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(address := os.path.join(directory, "socket"))
            listener.listen()  # Requests wait here while the server imports.
            command = [python, "-P", __file__, "serve", str(listener.fileno()), *modules]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            server = subprocess.Popen(command, env=env, pass_fds=[listener.fileno()], start_new_session=True, **pipes)
        with server:
            try:
                yield address
            finally:
                server.kill()


def _accept_requests(listener):
    """Return a request in each process that is forked for one. The server itself exits when its stdin closes."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection:
            if os.fork():
                continue
            # This process reports the pid and the exit status of its one child.
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            message, descriptors, *_ = socket.recv_fds(connection, _MAX_REQUEST_BYTES, 3)
            pid = os.fork()
            for target, descriptor in enumerate(descriptors):
                if pid == 0:
                    os.dup2(descriptor, target)
                os.close(descriptor)
            if pid == 0:
                return json.loads(message)
            with contextlib.suppress(OSError):
                connection.send(b"%d" % pid)
                connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            os._exit(0)
    os._exit(0)


def _run_request(arguments, directory, environment, has_safe_path):
    os.setsid()
    if namespace_pid := environment.get(NAMESPACE_PID_VARIABLE):
        for namespace in ("user", "net", "mnt"):
            with open(f"/proc/{namespace_pid}/ns/{namespace}") as file:
                os.setns(file)
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    if not has_safe_path:
        sys.path.insert(0, directory)
    subprocess.Popen = ForkingPopen
    sys.argv = arguments
    if not hasattr(sys.modules.get(arguments[0]), "__path__"):
        sys.modules.pop(arguments[0], None)  # runpy warns about a module that is imported already.
    for name in ("numpy.random", "torch"):  # A new interpreter seeds these at random.
        if name in sys.modules:
            sys.modules[name].seed()
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)


def _exit_without_teardown(status):
    """Exit as the interpreter does, but skip freeing the server's modules, which takes up to a second."""
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    os._exit(status)


def serve_requests(listener_descriptor, *modules):
    for module in modules:
        importlib.import_module(module)
    # The other threads are those of AnyIO's pool and of Arrow's allocator. Both libraries handle a fork.
    warnings.filterwarnings("ignore", ".* is multi-threaded, use of fork", DeprecationWarning, __name__)
    gc.freeze()  # Otherwise each collection in a forked process copies the server's memory pages.
    try:
        _run_request(**_accept_requests(socket.socket(fileno=int(listener_descriptor))))
    except SystemExit as request:
        if not isinstance(request.code, int | None):
            raise
        _exit_without_teardown(request.code or 0)
    _exit_without_teardown(0)


def relay_exit_status(*command):
    ForkingPopen._RELAYED_MODULE = None
    directory = os.getcwd()
    os.chdir("/")  # `find_subprocesses` must find only the forked process.
    if (status := ForkingPopen(command, cwd=directory).wait()) < 0:
        signal.raise_signal(-status)
    sys.exit(status)


if __name__ == "__main__":
    {"serve": serve_requests, "relay": relay_exit_status}[sys.argv[1]](*sys.argv[2:])
