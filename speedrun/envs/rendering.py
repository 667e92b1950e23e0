"""The render modes. A frame shows only what the controlled seats observe."""

from typing import Any, Literal, get_args

from speedrun.engine.state import Array
from speedrun.envs.core import BatchEnv, SeatSnapshot
from speedrun.errors import SpeedRunError
from speedrun.infra.terminal import escape_control_characters
from speedrun.infra.validation import require_extra
from speedrun.observations.full_prompt import describe_step

RenderMode = Literal["ansi", "human", "rgb_array"]
type Frame = str | Array

RENDER_MODES = list(get_args(RenderMode))
RENDER_METADATA = {"render_modes": RENDER_MODES, "render_fps": 1}


def validate_render_mode(mode: object) -> str | None:
    """Return `mode` as a plain string, or None.

    Raises:
        SpeedRunError: `mode` is neither None nor one of `RENDER_MODES`.
    """
    if mode not in (None, *RENDER_MODES):
        raise SpeedRunError(f"render_mode must be None, 'ansi', 'human' or 'rgb_array', not {mode!r}")
    return str(mode) if mode else None


def render_frames(env: BatchEnv[Any], mode: str | None) -> tuple[Frame, ...] | None:
    """Return one frame per episode: text for "ansi", or an image for "rgb_array".

    The mode "human" prints the frames and returns None. The mode None renders nothing.
    """
    if mode == "ansi":
        return tuple("\n\n".join(describe_step(seat.observation) for seat in seats) for seats in env.get_snapshots())
    if mode == "rgb_array":
        require_extra("rl", "render_mode='rgb_array'", "PIL")
        from speedrun.envs.frame_drawing import draw_frame

        return tuple(map(draw_frame, env.get_snapshots()))
    if mode == "human":
        for seats in env.get_snapshots():
            print(*map(_format_seat, seats), sep="\n\n", end="\n\n", flush=True)
    return None


def render_frame(env: BatchEnv[Any], mode: str | None) -> Frame | None:
    """Call `render_frames` for a batch of one episode, and return its frame or None."""
    frames = render_frames(env, mode)
    return frames[0] if frames else None


def _format_seat(seat: SeatSnapshot) -> str:
    observation = seat.observation
    step_line, *lines = describe_step(observation).split("\n")
    if observation.step > observation.horizon:
        step_line = "The episode has ended."
    heading = f"Episode {observation.episode}, seat {observation.seat}"
    if observation.step > 1:
        heading += f": reward {seat.reward:.2f}, total {observation.total_reward:.2f}"
    return "\n".join(map(escape_control_characters, [heading, step_line, *lines]))
