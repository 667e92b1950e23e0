"""A counter-based random number generator.

Each sample is a pure function of a stream's key, the step, the seat and a draw index. There is no generator state, so
no sample depends on which other samples were drawn before it.
"""

import hashlib
import secrets

import numpy as np

from speedrun.constants import Split
from speedrun.engine.state import Array
from speedrun.infra.jit import jit_inline

type RngKey = np.uint64

# The constants of SplitMix64.
_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_MIX_MULTIPLIER_1 = np.uint64(0xBF58476D1CE4E5B9)
_MIX_MULTIPLIER_2 = np.uint64(0x94D049BB133111EB)


def generate_seed() -> int:
    """Return an unpredictable 128-bit seed."""
    return secrets.randbits(128)


def derive_stream_keys(seed: int, split: Split, episodes: range, seat_count: int) -> Array:
    """Derive the keys of each episode's random streams.

    SHAKE-256 is one-way, so a key reveals neither the seed nor any other key.

    Returns:
        Keys indexed by [episode, stream]. Stream 0 is the world's, and stream `1 + seat` is that seat's.
    """
    label_template = f"speedrun/{seed}/{split}/%d".encode()
    stream_count = 1 + seat_count
    digest_size = 8 * stream_count
    shake_256 = hashlib.shake_256  # Avoids an attribute lookup per episode.
    digests = b"".join([shake_256(label_template % episode).digest(digest_size) for episode in episodes])
    return np.frombuffer(digests, "<u8").astype(np.uint64).reshape(len(episodes), stream_count)


@jit_inline
def _mix_bits(bits: np.uint64) -> np.uint64:
    # `np.multiply` wraps around silently, whereas `*` warns about the overflow in interpreted code.
    bits = np.multiply(bits ^ (bits >> np.uint64(30)), _MIX_MULTIPLIER_1)
    bits = np.multiply(bits ^ (bits >> np.uint64(27)), _MIX_MULTIPLIER_2)
    return np.uint64(bits ^ (bits >> np.uint64(31)))


@jit_inline
def sample_bits(key: RngKey, step: int, seat: int, draw_index: int) -> np.uint64:
    """Return 64 random bits, which can also serve as the key of another stream.

    Args:
        key: The key of the stream.
        step: The step, or any other non-negative counter.
        seat: A seat index below 256.
        draw_index: A number below 256 that distinguishes the draws of one step and seat.
    """
    counter = np.uint64(((step * 256 + seat) * 256) + draw_index)
    return _mix_bits(key ^ _mix_bits(np.multiply(counter, _GOLDEN_GAMMA)))


@jit_inline
def sample_uniform(key: RngKey, step: int, seat: int, draw_index: int) -> float:
    """Return a uniform sample from [0, 1). The parameters are those of `sample_bits`."""
    return float(np.int64(sample_bits(key, step, seat, draw_index) >> np.uint64(11))) / 2.0**53


@jit_inline
def sample_integer(low: int, high: int, uniform_sample: float) -> int:
    """Map a uniform sample from [0, 1) to an integer from `low` to `high`, both inclusive."""
    return low + int(uniform_sample * (high - low + 1))


@jit_inline
def sample_categorical(weights: Array | tuple[float, ...], uniform_sample: float) -> int:
    """Map a uniform sample from [0, 1) to an index, with probability proportional to its entry in `weights`.

    An index with weight 0 is never returned, even after rounding.
    """
    total_weight = 0.0
    for index in range(len(weights)):
        total_weight += weights[index]
    threshold = uniform_sample * total_weight  # This is below `total_weight` even after rounding.
    sampled_index = 0
    cumulative_weight = 0.0
    for index in range(len(weights) - 1):
        cumulative_weight += weights[index]
        sampled_index += int(threshold >= cumulative_weight)
    return sampled_index
