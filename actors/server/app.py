"""Builds the OpenEnv ASGI application, and runs it under Uvicorn."""

import contextlib
import functools
import gc
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from msgspec.structs import replace
from openenv.core.env_server import Action, Environment, Observation, create_app
from openenv.core.env_server.types import ConcurrencyConfig
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from actors.server.config import ServerConfig
from actors.server.middleware import WebSocketGuardMiddleware
from actors.server.opponents import SessionOpponents
from actors.server.schema import SpeedRunAction, SpeedRunObservation
from actors.server.session import CLIENT_SEAT, Session
from actors.server.session_log import GroupCommitLog
from actors.server.validation import MessageValidationMiddleware
from actors.transport.listener import create_tcp_listener
from replay.log.writer import LogWriter
from speedrun.config.scenario import Pool
from speedrun.envs.env_config import EnvConfig
from speedrun.errors import SpeedRunError

MAX_MESSAGE_BYTES = 2 * 2**20  # This fits the longest valid text reply, even if JSON escapes every byte.
_SHUTDOWN_TIMEOUT_SECONDS = 5
_UNREACHABLE_TIMEOUT_MS = 60_000


def create_application(config: ServerConfig | None = None, log: GroupCommitLog | None = None) -> FastAPI:
    """Create SpeedRun's OpenEnv application, which any ASGI server can run.

    Args:
        config: The server's options, or None for the defaults. Only `run_server` uses `host`, `port` and `log`.
        log: The log to which every session appends its episodes, or None to log nothing.

    Raises:
        SpeedRunError: The scenario, pool or split is invalid, or a custom opponent cannot be loaded.
    """
    config = config or ServerConfig()
    env_config = EnvConfig(config.scenario, config.pool, config.split, [CLIENT_SEAT])
    opponents = SessionOpponents(env_config.scenario)
    _compile_rules(env_config, opponents)
    create_session = functools.partial(Session, env_config, opponents, log, config.idle)
    return create_openenv_application(create_session, SpeedRunAction, SpeedRunObservation, config)


def create_openenv_application(
    create_session: Callable[[], Environment],
    action_type: type[Action],
    observation_type: type[Observation],
    config: ServerConfig,
) -> FastAPI:
    """Create an application for any OpenEnv environment, with SpeedRun's limits, middleware and error handler.

    Args:
        create_session: Returns a new OpenEnv `Environment` for each client.
        action_type: The Pydantic model of the environment's actions.
        observation_type: The Pydantic model of the environment's observations.
        config: Provides the session limit and the idle timeout.
    """
    os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")  # Otherwise OpenEnv's web page sends telemetry.
    concurrency = ConcurrencyConfig(max_concurrent_envs=config.max_sessions, session_timeout=config.idle)
    app: FastAPI = create_app(
        create_session, action_type, observation_type, env_name="speedrun", concurrency_config=concurrency
    )
    app.add_exception_handler(SpeedRunError, _create_error_response)
    app.add_middleware(MessageValidationMiddleware)
    app.add_middleware(WebSocketGuardMiddleware, idle_seconds=config.idle)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_MESSAGE_BYTES)
    return app


def create_server(app: FastAPI) -> uvicorn.Server:
    """Create a Uvicorn server for `app`, and exclude all existing objects from garbage collection."""
    gc.freeze()  # Otherwise each full collection traverses everything that OpenEnv imports, while all clients wait.
    uvicorn_config = uvicorn.Config(
        app,
        log_level="warning",
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        ws_max_size=MAX_MESSAGE_BYTES,
        ws_per_message_deflate=False,  # Compressing a message takes longer than playing its step.
        # A client whose model blocks its event loop cannot answer pings, so only the idle timeout may disconnect it.
        ws_ping_timeout=None,
    )
    return uvicorn.Server(uvicorn_config)


def run_server(config: ServerConfig, on_ready: Callable[[str], object]) -> None:
    """Serve the game until SIGINT, SIGTERM or SIGHUP.

    Args:
        config: The server's options.
        on_ready: Called with the server's URL once clients can connect.

    Raises:
        SpeedRunError: An option is invalid, the address cannot be bound, or the log cannot be written.
    """
    with contextlib.ExitStack() as resources:
        log = None
        if config.log is not None:
            # The writer resolves the path here, before an opponent's code can change the working directory.
            writer = resources.enter_context(LogWriter(config.log))
            log = GroupCommitLog(
                writer, on_failure=lambda: _request_shutdown(server), is_stopping=lambda: server.should_exit
            )
            resources.callback(log.close)
        listener = resources.enter_context(create_tcp_listener("http", config.host, config.port))
        _configure_listener(listener)
        server = create_server(create_application(config, log))
        with _shut_down_on_sighup(server), contextlib.suppress(KeyboardInterrupt):
            on_ready(_format_listener_url(listener))
            server.run([listener])
    if log and log.failure:
        raise log.failure


def _compile_rules(env_config: EnvConfig, opponents: SessionOpponents) -> None:
    """Play one step without custom opponents, so that JIT compilation does not count against a client's timeout."""
    scripted_scenario = replace(env_config.scenario, pools={env_config.pool: Pool(("GreedyMoney",), "uniform")})
    scripted_config = EnvConfig(scripted_scenario, env_config.pool, env_config.split, [CLIENT_SEAT])
    session = Session(scripted_config, opponents, log=None, idle_seconds=1)
    session.reset()
    session.step(SpeedRunAction(text=""))


def _create_error_response(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, status_code=400)


def _configure_listener(listener: socket.socket) -> None:
    """Set the socket options that accepted connections inherit."""
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # The kernel of a busy client still acknowledges pings, so this closes only connections to unreachable hosts.
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREACHABLE_TIMEOUT_MS)


def _format_listener_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _request_shutdown(server: uvicorn.Server) -> None:
    server.should_exit = True


@contextlib.contextmanager
def _shut_down_on_sighup(server: uvicorn.Server) -> Iterator[None]:
    """Handle SIGHUP, because Uvicorn handles only SIGINT and SIGTERM. Under `nohup`, SIGHUP stays ignored."""
    with contextlib.ExitStack() as cleanup:
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            previous_handler = signal.signal(signal.SIGHUP, lambda *_: _request_shutdown(server))
            cleanup.callback(signal.signal, signal.SIGHUP, previous_handler)
        yield
