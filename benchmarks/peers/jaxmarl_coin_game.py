"""Prints the number of joint steps per second of JaxMARL's coin_game on the CPU, at its best batch size.

Compilation is not timed. Each rollout runs in one compiled scan with actions sampled in advance. This is JaxMARL's
fastest mode, and avoids the call from Python that each step of a SpeedRun environment includes.
"""

import functools
import os
import time

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jaxmarl

BATCH_SIZES = (1024, 4096, 16384)
STEP_COUNT = 100
env = jaxmarl.make("coin_game")

# The random key, the environment's state and the observations.
type Carry = tuple[jax.Array, object, object]


@functools.partial(jax.jit, static_argnums=1)
def run_rollout(key: jax.Array, batch_size: int, actions: jax.Array) -> object:
    """Reset `batch_size` environments and play `actions`, which is indexed by [step, agent, environment]."""

    def play_step(carry: Carry, joint_action: jax.Array) -> tuple[Carry, object]:
        key, state, _ = carry
        key, step_key = jax.random.split(key)
        actions_by_agent = dict(zip(env.agents, joint_action, strict=True))
        step_keys = jax.random.split(step_key, batch_size)
        observations, state, rewards, *_ = jax.vmap(env.step)(step_keys, state, actions_by_agent)
        return (key, state, observations), rewards

    observations, state = jax.vmap(env.reset)(jax.random.split(key, batch_size))
    return jax.lax.scan(play_step, (key, state, observations), actions)


def measure_rate(batch_size: int) -> float:
    """Return the steps per second of the second rollout, because the first one compiles."""
    key = jax.random.PRNGKey(0)
    actions = jax.random.randint(key, (STEP_COUNT, len(env.agents), batch_size), 0, 5)
    jax.block_until_ready(run_rollout(key, batch_size, actions))
    start_time = time.perf_counter()
    jax.block_until_ready(run_rollout(key, batch_size, actions))
    return STEP_COUNT * batch_size / (time.perf_counter() - start_time)


if __name__ == "__main__":
    print(max(map(measure_rate, BATCH_SIZES)))
