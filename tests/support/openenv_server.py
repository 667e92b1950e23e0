"""Starts `speedrun serve` in a subprocess, and exchanges raw WebSocket frames with it."""

import json

from websockets.sync.client import connect

GYM_ACTION = {"location": "gym", "strategy": "cooperate"}
RESPONSE_TIMEOUT_SECONDS = 30


def start_server(process_runner, *flags, env=None):
    """Return the process of a server that listens on a free loopback port, with its URL in the attribute `url`."""
    server = process_runner.start("serve", "--port", 0, *flags, env=env)
    server.url = server.stdout.readline().strip()
    assert server.url.startswith("http://127.0.0.1:"), server.wait_for_exit().stderr_text
    return server


def connect_websocket(server_url, path="/ws", **options):
    return connect(f"ws{server_url.removeprefix('http')}{path}", proxy=None, **options)


def exchange_frame(websocket, frame):
    """Send `frame`, encoded as JSON if it is a dict, and return the decoded response."""
    websocket.send(json.dumps(frame) if isinstance(frame, dict) else frame)
    return json.loads(websocket.recv(RESPONSE_TIMEOUT_SECONDS))
