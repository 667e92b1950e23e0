"""Draws the `rgb_array` frame of an episode. Its size depends only on the numbers of seats and of controlled seats."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from speedrun.constants import LOCATIONS
from speedrun.engine.state import Array
from speedrun.envs.core import SeatSnapshot
from speedrun.infra.terminal import escape_control_characters
from speedrun.observations.observation import Observation

type Color = tuple[int, int, int]

BACKGROUND_COLOR = (255, 255, 255)
PANEL_COLOR = (238, 241, 245)
CARD_COLOR = (255, 243, 205)
TEXT_COLOR = (28, 32, 38)
LABEL_COLOR = (100, 108, 120)
# Blue and vermilion are distinguishable with every common color vision deficiency.
STRATEGY_COLORS = {"cooperate": (0, 114, 178), "defect": (213, 94, 0)}

# Sizes and horizontal positions are in pixels.
_WIDTH = 640
_MARGIN = 16
_ROW_HEIGHT = 22
_HEADER_HEIGHT = 64
_PANEL_GAP = 8
_MARKER_SIZE = 34
_MARKERS_PER_ROW = 4
_COLUMN_POSITIONS = {"seat": _MARGIN, "last move": 56, "signal": 196, "offer": 270, "paid": 318, "tokens": 362}
_TRUST_POSITION = 432
_MAX_TRUST_CELL_WIDTH = 48
_MIN_LABELED_CELL_WIDTH = 24
_VIDEO_BLOCK_SIZE = 16  # Video encoders need dimensions that are multiples of this.


def draw_frame(controlled_seats: Sequence[SeatSnapshot]) -> Array:
    """Return the frame of one episode as a `uint8` array with the shape [height, width, 3]."""
    observation = controlled_seats[0].observation
    seat_count = observation.scenario.seats
    panel_height = _ROW_HEIGHT + _PANEL_GAP + _MARKER_SIZE * math.ceil(seat_count / _MARKERS_PER_ROW)
    table_top = _HEADER_HEIGHT + panel_height + _MARGIN
    private_top = table_top + (seat_count + 1) * _ROW_HEIGHT + _MARGIN
    block_count = math.ceil((private_top + len(controlled_seats) * _ROW_HEIGHT + _PANEL_GAP) / _VIDEO_BLOCK_SIZE)
    image = Image.new("RGB", (_WIDTH, block_count * _VIDEO_BLOCK_SIZE), BACKGROUND_COLOR)
    canvas = ImageDraw.Draw(image)
    _draw_header(canvas, observation)
    _draw_locations(canvas, observation, panel_height)
    _draw_seat_table(canvas, observation, table_top)
    _draw_trust_matrix(canvas, observation, table_top)
    for index, seat in enumerate(controlled_seats):
        _draw_text(canvas, _MARGIN, private_top + (index + 0.5) * _ROW_HEIGHT, _format_private_state(seat), size=12)
    return np.array(image)


@functools.cache
def _load_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


def _draw_text(
    canvas: ImageDraw.ImageDraw,
    x: float,
    y: float,
    text: str,
    color: Color = TEXT_COLOR,
    size: int = 14,
    anchor: str = "lm",
) -> None:
    canvas.text((x, y), escape_control_characters(text), color, _load_font(size), anchor)


def _draw_header(canvas: ImageDraw.ImageDraw, observation: Observation) -> None:
    progress = f"step {observation.step}/{observation.horizon}, {observation.context}"
    title = f"Episode {observation.episode}, {'ended' if observation.step > observation.horizon else progress}"
    _draw_text(canvas, _MARGIN, 22, title, size=18)
    for index, (strategy, color) in enumerate(STRATEGY_COLORS.items()):
        _draw_text(canvas, _WIDTH - _MARGIN - 52 * (1 - index), 22, strategy, color, anchor="rm")
    if observation.headline:
        card = f"{observation.headline}, steps left {observation.card_steps_left}"
        _draw_text(canvas, _MARGIN, 46, card, LABEL_COLOR)


def _draw_locations(canvas: ImageDraw.ImageDraw, observation: Observation, panel_height: int) -> None:
    """Draw a panel per location, with a marker for each seat that chose it in the last step."""
    panel_width = (_WIDTH - 2 * _MARGIN + _PANEL_GAP) // len(LOCATIONS) - _PANEL_GAP
    card_location = observation.scenario.cards.deck[observation.card].location if observation.card else None
    for location_index, location in enumerate(LOCATIONS):
        left = _MARGIN + location_index * (panel_width + _PANEL_GAP)
        top = _HEADER_HEIGHT
        color = CARD_COLOR if location == card_location else PANEL_COLOR
        canvas.rounded_rectangle((left, top, left + panel_width, top + panel_height), 8, color)
        _draw_text(canvas, left + _PANEL_GAP, top + 13, location, LABEL_COLOR)
        visitors = [(seat, move) for seat, move in enumerate(observation.last) if move.location == location]
        for index, (seat, move) in enumerate(visitors):
            row, column = divmod(index, _MARKERS_PER_ROW)
            x = left + 5 + (column + 0.5) * _MARKER_SIZE
            y = top + _ROW_HEIGHT + 3 + (row + 0.5) * _MARKER_SIZE
            canvas.circle((x, y), _MARKER_SIZE / 2 - 3, STRATEGY_COLORS[move.strategy])
            _draw_text(canvas, x, y, str(seat), BACKGROUND_COLOR, 15, "mm")


def _draw_seat_table(canvas: ImageDraw.ImageDraw, observation: Observation, top: int) -> None:
    for label, x in _COLUMN_POSITIONS.items():
        _draw_text(canvas, x, top + _ROW_HEIGHT / 2, label, LABEL_COLOR)
    moves = observation.last
    for seat, tokens in enumerate(observation.tokens):
        cells: dict[str, object] = {"seat": seat, "tokens": tokens}
        if moves:
            move = moves[seat]
            cells["last move"] = f"{move.location}, {move.strategy}"
            cells |= {"signal": move.signal, "offer": move.offer, "paid": move.paid}
        for label, value in cells.items():
            _draw_text(canvas, _COLUMN_POSITIONS[label], top + (seat + 1.5) * _ROW_HEIGHT, str(value))


def _draw_trust_matrix(canvas: ImageDraw.ImageDraw, observation: Observation, top: int) -> None:
    """Draw a matrix whose row i and column j hold the trust of seat i in seat j."""
    seat_count = observation.scenario.seats
    cell_width = min((_WIDTH - _MARGIN - _TRUST_POSITION) // seat_count, _MAX_TRUST_CELL_WIDTH)
    _draw_text(canvas, _TRUST_POSITION, top + _ROW_HEIGHT / 2, f"% trust in seats 0 to {seat_count - 1}", LABEL_COLOR)
    for seat, trust_row in enumerate(observation.trust):
        for other_seat, trust in enumerate(trust_row):
            if other_seat == seat:
                continue
            x = _TRUST_POSITION + other_seat * cell_width
            y = top + (seat + 1) * _ROW_HEIGHT
            color = tuple(round(245 - trust * decrease) for decrease in (190, 70, 130))
            canvas.rectangle((x, y, x + cell_width - 2, y + _ROW_HEIGHT - 2), color)
            if cell_width >= _MIN_LABELED_CELL_WIDTH:
                _draw_text(canvas, x + cell_width / 2, y + _ROW_HEIGHT / 2, f"{100 * trust:.0f}", size=12, anchor="mm")


def _format_private_state(seat: SeatSnapshot) -> str:
    observation = seat.observation
    weights = observation.weights
    parts = [
        f"Seat {observation.seat}: reward {seat.reward:.2f}, total {observation.total_reward:.2f}",
        f"weights: money {weights.money:g}, health {weights.health:g}, social {weights.social_capital:g}",
    ]
    if observation.locked_out:
        parts.append("locked out")
    if observation.note:
        parts.append(f"note: {observation.note}")
    return ";  ".join(parts)
