"""Tests the render modes of the environments."""

import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from pettingzoo.utils import parallel_to_aec

from speedrun import Action, SpeedRunError, parallel_env
from tests.support.environments import ENV_ID, ENV_KINDS, VECTOR_SIZE, create_env, play_step

# PettingZoo's tests import its own games in a way that it has deprecated.
with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    from pettingzoo.test import render_test

COOPERATION_COLOR = (0, 114, 178)
DEFECTION_COLOR = (213, 94, 0)


def test_render_checks_of_gymnasium_and_pettingzoo_pass():
    # Stable-Baselines3's make_vec_env passes this mode by default.
    check_env(gymnasium.make(ENV_ID, render_mode="rgb_array"))
    render_test(lambda render_mode: parallel_to_aec(parallel_env(render_mode=render_mode)))


def test_frame_shows_each_seat_at_its_location_in_the_color_of_its_strategy():
    env = parallel_env(render_mode="rgb_array")
    env.reset(seed=1)
    actions = Action("home", "cooperate"), Action("social", "defect"), Action("social", "cooperate")
    env.step(dict(zip(env.agents, actions, strict=True)))
    panels = np.split(env.render()[64:128], 4, axis=1)
    marker_colors = [
        [color for color in (COOPERATION_COLOR, DEFECTION_COLOR) if (panel == color).all(axis=-1).sum() > 300]
        for panel in panels
    ]
    assert marker_colors == [[], [COOPERATION_COLOR], [], [COOPERATION_COLOR, DEFECTION_COLOR]]


@pytest.mark.parametrize("seat_count", [2, 16])
def test_frames_of_an_episode_differ_and_have_one_shape_that_video_encoders_accept(seat_count):
    cards = {"first_step": 2, "chance": 1, "deck": {"Café\x1b[2J": {"location": "gym", "factor": 2}}}
    scenario = {"seats": seat_count, "steps": 2, "cards": cards}
    env = gymnasium.make(ENV_ID, render_mode="rgb_array_list", scenario=scenario)
    env.reset(seed=1)
    play_step(env, 1)
    play_step(env, 2)
    frames = np.stack(env.render())
    assert frames.dtype == np.uint8
    assert len({frame.tobytes() for frame in frames}) == 3
    assert [size % 16 for size in frames.shape[1:3]] == [0, 0]


@pytest.mark.parametrize("render_mode", ["rgb_array", "ansi"])
def test_vector_frames_equal_single_frames_and_do_not_reveal_the_pool(render_mode):
    vector_env = create_env("vector", render_mode=render_mode, pool="easy")
    vector_env.reset(seed=3)
    single_env = create_env("single", render_mode=render_mode, pool="hard")
    frames = vector_env.render()
    assert isinstance(frames, tuple)
    assert len(frames) == VECTOR_SIZE
    for episode, frame in enumerate(frames):
        single_env.reset(seed=3, options={"episode": episode})
        assert np.array_equal(frame, single_env.render())


@pytest.mark.parametrize("kind", ENV_KINDS)
def test_human_mode_prints_each_reset_and_step(kind, capsys):
    env = create_env(kind, render_mode="human", scenario={"steps": 1})
    env.reset(seed=1)
    assert capsys.readouterr().out.startswith("Episode 0, seat 0\nStep 1/1")
    _, rewards = play_step(env, 1)
    output = capsys.readouterr().out
    assert output.startswith(
        f"Episode 0, seat 0: reward {rewards[0]:.2f}, total {rewards[0]:.2f}\nThe episode has ended"
    )
    assert env.render() is None
    assert capsys.readouterr().out == output


def test_unknown_render_mode_is_rejected():
    with pytest.raises(SpeedRunError, match="'rgb_array', not 'rgb'"):
        parallel_env(render_mode="rgb")
