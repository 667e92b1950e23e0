"""Prints the number of joint steps per second of TextArena's three-player prisoner's dilemma, excluding start-up.

As in `negotiation`, a joint step is one message and one decision from each of three players.
"""

import random
import time

import textarena

GAME_COUNT = 300
ROUNDS_PER_GAME = 20
PLAYER_COUNT = 3


def main() -> None:
    """Time random play, including resets."""
    start_time = time.perf_counter()
    for seed in range(GAME_COUNT):
        env = textarena.make("ThreePlayerIPD-v0-raw", num_rounds=ROUNDS_PER_GAME, communication_turns=1)
        env.reset(num_players=PLAYER_COUNT, seed=seed)
        is_done = False
        while not is_done:
            player, _ = env.get_observation()
            others = [other for other in range(PLAYER_COUNT) if other != player]
            is_done, _ = env.step(" ".join(f"[{other} {random.choice(('cooperate', 'defect'))}]" for other in others))
        env.close()
    print(GAME_COUNT * ROUNDS_PER_GAME / (time.perf_counter() - start_time))


if __name__ == "__main__":
    main()
