// The episode viewer of the HTML report. `viewer_data.py` serializes the episodes that it reads.
// Everything from a log enters the page as a text node, never as markup.
"use strict";

const MOTIVES = ["money", "health", "social"];
const LOCATIONS = ["office", "home", "gym", "social"];
const STEP_OFFSETS_BY_KEY = { ArrowLeft: -1, ArrowRight: 1 };
// The timeline's zero line divides its height into these percentages, as in `page.css`.
const POSITIVE_HEIGHT_PERCENT = 60;
const NEGATIVE_HEIGHT_PERCENT = 40;
const NEUTRAL_TRUST = 50;

const getElement = (id) => document.getElementById(id);
const episodes = JSON.parse(getElement("episodes").textContent);

function createElement(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

function formatSigned(value) {
  return (value < 0 ? "" : "+") + value.toFixed(2);
}

/** Returns the total reward of `seat` in the first `stepCount` steps. */
function sumRewards(episode, seat, stepCount = episode.steps.length) {
  return episode.steps.slice(0, stepCount).reduce((sum, step) => sum + step.moves[seat].reward, 0);
}

/** Returns one clickable bar per step, scaled so that the largest reward or loss fills its side of the zero line. */
function renderTimeline(episode, stepNumber) {
  const rewards = episode.steps.map((step) => step.moves[episode.seat].reward);
  const scales = rewards.map((reward) => Math.abs(reward) / (reward < 0 ? NEGATIVE_HEIGHT_PERCENT : POSITIVE_HEIGHT_PERCENT));
  const rewardPerPercent = Math.max(...scales, 1e-9);
  return rewards.map((reward, index) => {
    const bar = createElement("i", reward < 0 ? "negative" : "");
    bar.style.height = `${Math.abs(reward) / rewardPerPercent}%`;
    const column = createElement("div", index + 1 === stepNumber ? "current" : "", bar);
    column.title = `step ${index + 1}: reward ${formatSigned(reward)}`;
    column.dataset.step = index + 1;
    return column;
  });
}

function renderHeading(episode, step, stepNumber) {
  const parts = [
    createElement("b", "", `Step ${stepNumber} of ${episode.steps.length}`),
    createElement("span", `tag ${step.context}`, `context: ${step.context}`),
  ];
  if (step.card !== null) {
    parts.push(createElement("span", "tag card", `event card: ${step.card} (${step.card_real ? "real" : "rumour"})`));
  }
  return parts;
}

function renderMove(move, seat) {
  const seatLabel = createElement("b", "", `Seat ${seat} `);
  if (move.unplayable) return createElement("div", "move unplayable", seatLabel, `unplayable: ${move.unplayable}`);
  const element = createElement("div", `move ${move.strategy}`, seatLabel, `${move.strategy}s`);
  if (move.offer) element.append(`, offers ${move.offer}, pays ${move.paid}`);
  if (move.signal !== "none") element.append(createElement("q", "", move.signal));
  return element;
}

function renderLocations(step) {
  return LOCATIONS.map((location) => {
    const moves = step.moves.flatMap((move, seat) => (move.location === location ? [renderMove(move, seat)] : []));
    return createElement("div", "location", createElement("h3", "", location), ...moves);
  });
}

function renderRegret(seat, regret) {
  if (regret === null) return [];
  const comparison = regret.is_significant
    ? `The move of seat ${seat} has a regret of ${regret.estimate}.`
    : `The move of seat ${seat} is not measurably worse.`;
  return ["The planner (the built-in search agent) would play ", createElement("b", "", regret.best_action), `. ${comparison}`];
}

/** Returns a stacked bar of the motive weights. A narrow segment omits its name, and a very narrow one its number too. */
function renderMotives(weights) {
  const segments = weights.map((weight, index) => {
    const percent = Math.round(100 * weight);
    const segment = createElement("span", MOTIVES[index]);
    if (weight >= 0.3) segment.append(`${MOTIVES[index]} `);
    if (weight >= 0.1) segment.append(percent);
    segment.title = `${MOTIVES[index]} ${percent}%`;
    segment.style.width = `${100 * weight}%`;
    return segment;
  });
  return createElement("div", "motives", ...segments);
}

function renderTrustCell(trust, isOwnSeat) {
  if (isOwnSeat) return createElement("td", "trust", "·");
  const cell = createElement("td", "trust", trust);
  const color = trust < NEUTRAL_TRUST ? "194 78 0" : "0 114 178";
  cell.style.background = `rgb(${color} / ${Math.abs(trust - NEUTRAL_TRUST) * 0.7}%)`;
  return cell;
}

function renderSeatTable(episode, step, stepNumber) {
  const textHeaders = ["seat", "played by", "hidden motives", "remarks"];
  const numberHeaders = ["tokens", "step reward", "total reward", ...episode.seats.map((_, seat) => `trust in ${seat}`)];
  const header = createElement(
    "tr",
    "",
    ...textHeaders.map((name) => createElement("th", "", name)),
    ...numberHeaders.map((name) => createElement("th", "number", name)),
  );
  const rows = step.moves.map((move, seat) => {
    const { agent, weights } = episode.seats[seat];
    const remarks = Object.entries(move.penalties).map(([name, value]) => `${name} ${formatSigned(value)}`);
    if (move.locked_out) remarks.unshift("locked out");
    const textCells = [seat, agent, renderMotives(weights), remarks.join(", ")];
    const numberCells = [move.tokens, formatSigned(move.reward), sumRewards(episode, seat, stepNumber).toFixed(2)];
    return createElement(
      "tr",
      seat === episode.seat ? "evaluated" : "",
      ...textCells.map((content) => createElement("td", "", content)),
      ...numberCells.map((content) => createElement("td", "number", content)),
      ...move.trust.map((trust, otherSeat) => renderTrustCell(trust, otherSeat === seat)),
    );
  });
  return [header, ...rows];
}

function renderTalk(step) {
  const lines = step.moves.flatMap((move, seat) => move.talk.map((line) => `Seat ${seat} ${line}`));
  return lines.length ? [createElement("h3", "", "Talk before the move"), createElement("pre", "", lines.join("\n"))] : [];
}

function renderReplies(step) {
  return step.moves.flatMap((move, seat) =>
    move.reply === null ? [] : [createElement("h3", "", `Reply of seat ${seat}`), createElement("pre", "", move.reply)],
  );
}

/** Shows one step of an episode. `requestedStep` is counted from 1, and is clamped to the episode's length. */
function showStep(episodeIndex, requestedStep) {
  const episode = episodes[episodeIndex];
  const stepNumber = Math.min(Math.max(Number(requestedStep), 1), episode.steps.length);
  const step = episode.steps[stepNumber - 1];
  getElement("episode").value = episodeIndex;
  getElement("step").max = episode.steps.length;
  getElement("step").value = stepNumber;
  getElement("previous").disabled = stepNumber === 1;
  getElement("next").disabled = stepNumber === episode.steps.length;
  getElement("timeline").replaceChildren(...renderTimeline(episode, stepNumber));
  getElement("heading").replaceChildren(...renderHeading(episode, step, stepNumber));
  getElement("locations").replaceChildren(...renderLocations(step));
  getElement("regret").replaceChildren(...renderRegret(episode.seat, step.regret));
  getElement("regret").className = step.regret?.is_significant ? "significant" : "";
  getElement("seats").replaceChildren(...renderSeatTable(episode, step, stepNumber));
  getElement("replies").replaceChildren(...renderTalk(step), ...renderReplies(step));
}

const goToStep = (stepNumber) => showStep(getElement("episode").value, stepNumber);
const moveBySteps = (offset) => goToStep(getElement("step").valueAsNumber + offset);

episodes.forEach((episode, index) => {
  const reward = sumRewards(episode, episode.seat).toFixed(2);
  const title = `Episode ${episode.number}: ${episode.agent}, ${episode.pool}, reward ${reward} (${episode.selection_reason})`;
  getElement("episode").add(new Option(title, index));
});
getElement("episode").addEventListener("change", () => goToStep(1));
getElement("step").addEventListener("input", () => moveBySteps(0));
getElement("previous").addEventListener("click", () => moveBySteps(-1));
getElement("next").addEventListener("click", () => moveBySteps(1));
getElement("timeline").addEventListener("click", ({ target }) => {
  const column = target.closest("[data-step]");
  if (column) goToStep(column.dataset.step);
});
document.addEventListener("keydown", (event) => {
  const offset = STEP_OFFSETS_BY_KEY[event.key];
  // Alt with an arrow key navigates the browser's history, and the form controls handle the arrow keys themselves.
  if (offset && !event.altKey && !event.target.matches("input, select")) moveBySteps(offset);
});
for (const button of document.querySelectorAll("button[data-episode]")) {
  button.addEventListener("click", () => {
    showStep(button.dataset.episode, button.dataset.step);
    getElement("viewer").scrollIntoView();
  });
}
showStep(0, 1);
