import signal
import threading

import anyio
import pytest

from actors.infra.async_bridge import run_blocking


def test_interrupt_that_another_thread_receives_cancels_the_function():
    has_timed_out = False

    async def interrupt_own_thread():
        nonlocal has_timed_out
        await anyio.sleep(0.1)  # Lets the main thread start waiting.
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        await anyio.sleep(10)
        has_timed_out = True

    with pytest.raises(KeyboardInterrupt):
        run_blocking(interrupt_own_thread)
    assert not has_timed_out
