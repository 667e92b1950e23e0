"""Prints the number of ticks per second of Ray actors that do no work.

A tick is one call to a dealer, followed by one call to each of three agents. Ray probes cloud metadata addresses when
it starts, so this script exits unless loopback is the only network interface.
"""

import os
import socket
import tempfile
import time
from pathlib import Path

TICK_COUNT = 2000
WARM_UP_TICK_COUNT = 200


class EchoActor:
    """The class of the dealer and of the agents."""

    def echo(self, value: int) -> int:
        """Return `value`."""
        return value


def main() -> None:
    """Start a local Ray instance and time the ticks."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit("run this in a network namespace that has only loopback, as benchmarks/network.py does")

    with tempfile.TemporaryDirectory() as home_directory:
        Path(home_directory, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ.update(HOME=home_directory, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        import ray

        actor_class = ray.remote(num_cpus=0)(EchoActor)
        ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=home_directory, logging_level="ERROR")
        dealer, *agents = (actor_class.remote() for _ in range(4))

        def run_tick(tick: int) -> None:
            deal = ray.get(dealer.echo.remote(tick))
            ray.get([agent.echo.remote(deal) for agent in agents])

        for tick in range(WARM_UP_TICK_COUNT):
            run_tick(tick)
        start_time = time.perf_counter()
        for tick in range(TICK_COUNT):
            run_tick(tick)
        print(TICK_COUNT / (time.perf_counter() - start_time))
        ray.shutdown()


if __name__ == "__main__":
    main()
