"""The resources that all runs of a study share: the clock's socket, the remote listener and the remote slots."""

import contextlib
from collections.abc import Iterator, Mapping

import zmq

from actors.config import DEFAULT_REMOTE_DEADLINE_SECONDS, ExecutionConfig, Transport
from actors.errors import AbsenceError, classify_run_error
from actors.infra.diagnostics import diagnostics
from actors.protocol.messages import Stop
from actors.transport.listener import RemoteListener, bind_local_socket
from actors.transport.peer_slot import PeerSlot
from actors.transport.proxy_launcher import disable_shared_buffers
from actors.transport.router import MessageRouter
from actors.transport.sockets import ClockEndpoint, Context
from replay.log.events import RunStarted


class ClockServer:
    """The server side of the actors' connections. Create it with `open_clock_server`.

    Attributes:
        context: The ZeroMQ context, which actors in this process must use for an `inproc` endpoint.
        endpoint: The endpoint to which local actors connect.
        router: Sends and receives all of the clock's messages.
        remote_listener: The endpoint for remote agents, or None if there are no remote agents.
        remote_slots: The slots of the remote agents that have not been stopped, keyed by the number in their invites.
    """

    def __init__(
        self, context: Context, endpoint: ClockEndpoint, router: MessageRouter, remote_listener: RemoteListener | None
    ) -> None:
        self.context = context
        self.endpoint = endpoint
        self.router = router
        self.remote_listener = remote_listener
        self.remote_slots: dict[int, PeerSlot] = {}

    def create_remote_slots(self, slot_names: Mapping[int, str], config: ExecutionConfig) -> None:
        """Create a slot for each invite number in `slot_names`, and pass its invite to `config.hosting.on_invite`."""
        assert self.remote_listener is not None
        for invite_number, name in slot_names.items():
            self.remote_slots[invite_number] = PeerSlot(
                name,
                self.remote_listener.keys.derive_token(invite_number),
                is_remote=True,
                deadline_seconds=config.deadline or DEFAULT_REMOTE_DEADLINE_SECONDS,
                wait_seconds=config.hosting.wait,
                max_missed_deadlines=config.max_missed,
            )
            config.hosting.on_invite(str(self.remote_listener.create_invite(invite_number)))
        diagnostics.info("waiting for remote agents", slots=list(slot_names.values()), seconds=config.hosting.wait)

    def send_stop(self, slot: PeerSlot, stop: Stop) -> None:
        """Send `stop` to the actor in `slot`, and remove the slot from `remote_slots` if it is there."""
        self.router.send(slot, stop)
        # The dictionary is replaced rather than modified, because callers may be iterating over it.
        self.remote_slots = {
            index: other_slot for index, other_slot in self.remote_slots.items() if other_slot is not slot
        }

    def send_stop_to_remote_slots(self, stop: Stop) -> None:
        """Send `stop` to every remote agent that has not been stopped."""
        for slot in self.remote_slots.values():
            self.send_stop(slot, stop)


@contextlib.contextmanager
def open_clock_server(
    config: ExecutionConfig,
    transport: Transport,
    turn_count: int,
    remote_slot_names: Mapping[int, str],
    resumed_header: RunStarted | None,
) -> Iterator[ClockServer]:
    """Bind the clock's socket and issue the invites. On exit, send the final status to the remaining remote agents.

    Args:
        config: The hosting options and deadlines.
        transport: The ZeroMQ transport for local actors.
        turn_count: The number of turns per episode.
        remote_slot_names: The name of each remote slot, keyed by its invite number. If it is empty, no port is opened
            for remote agents.
        resumed_header: The header of a resumed run, whose invite secret and port are reused.

    Raises:
        SpeedRunError: An address or the secret file is invalid, or an address cannot be bound.
    """
    remote_listener = RemoteListener(config.hosting, resumed_header) if remote_slot_names else None
    context: Context = zmq.Context()
    if remote_listener:
        disable_shared_buffers(context)
    with (
        contextlib.ExitStack() as listener_resources,
        context,
        bind_local_socket(context, transport, turn_count) as (router_socket, endpoint),
    ):
        proxy = remote_listener.open(router_socket, listener_resources) if remote_listener else None
        router = MessageRouter(router_socket, config.hosting.wait, proxy)
        server = ClockServer(context, endpoint, router, remote_listener)
        if remote_listener:
            server.create_remote_slots(remote_slot_names, config)
        try:
            yield server
        except BaseException as error:
            # The message of any other error may contain a local agent's secrets.
            reason = str(error) if isinstance(error, AbsenceError) else None
            server.send_stop_to_remote_slots(Stop(classify_run_error(error), reason))
            raise
        server.send_stop_to_remote_slots(Stop("complete"))
