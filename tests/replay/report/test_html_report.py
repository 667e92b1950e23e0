"""Tests the HTML report, mostly in an offline headless browser."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from actors import evaluate, simulate, tournament
from replay import LogError, read_episode, write_report
from speedrun import Action, Message, Promise, SpeedRunError
from tests.support.talk import FixedAgent, create_scenario

CHROMIUM_PATH = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
MARKUP_TEXT = "</script></svg><img src=x onerror=alert(1)><script>alert(2)</script><!-- {{7*7}} $\\frac$ 界"
CONTROL_SEQUENCES = "\x1b[2J\x1b]0;owned\x07\u202e"
SEAT_COUNT = 3


class HtmlInjectionAgent:
    agent_name = MARKUP_TEXT + CONTROL_SEQUENCES

    def act(self, _):
        return f"{MARKUP_TEXT}\n{CONTROL_SEQUENCES}"


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM_PATH:
        pytest.skip("needs chromium")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=OFFLINE_FLAGS) as chromium,
    ):
        yield chromium


@pytest.fixture
def open_report(browser, tmp_path):
    """Return a function that writes and opens a report. The test fails on any error, dialog or request of the page."""
    report_path = tmp_path / "report.html"
    unexpected_events = []

    def record_request(request):
        if not request.url.endswith(report_path.name):
            unexpected_events.append(request.url)

    with browser.new_context(offline=True) as context:

        def write_and_open(logs, **options):
            assessment = write_report(logs, report_path, **options)
            page = context.new_page()
            for event_name in ("pageerror", "console", "dialog"):
                page.on(event_name, unexpected_events.append)
            page.on("request", record_request)
            page.goto(report_path.as_uri())
            return page, assessment

        yield write_and_open
    assert unexpected_events == []


def record_injection_run(log_path):
    """Log a run with markup in the agent's name, in its replies and in the name of a card."""
    deck = {MARKUP_TEXT: {"location": "gym", "factor": 1, "weight": 1e6}}
    scenario = {"steps": 2, "cards": {"first_step": 1, "chance": 1, "deck": deck}}
    simulate(HtmlInjectionAgent, scenario=scenario, episodes=2, seed=1, log=log_path)


def assert_viewer_shows_row(page, row):
    location_box = page.locator(".location", has=page.locator("h3", has_text=row["location"]))
    assert any(move.startswith(f"Seat {row['seat']} ") for move in location_box.locator(".move").all_inner_texts())
    cells = page.locator("#seats tr").nth(1 + row["seat"]).locator("td").all_inner_texts()
    _seat, agent, motives, _remarks, tokens, _step_reward, _total_reward, *trust = cells
    assert (agent, tokens) == (row["agent"], str(row["tokens"]))
    assert f"{100 * max(row['weights']):.0f}" in motives
    next_seat = (row["seat"] + 1) % SEAT_COUNT
    assert trust[next_seat] == f"{100 * row['trust'][next_seat]:.0f}"


@pytest.mark.slow
def test_report_shows_metrics_and_viewer_steps_through_episode(open_report, log_path):
    evaluate(["heuristic", "random"], pools="hard,easy", without="tokens", episodes=5, seed=1, regret=0, log=log_path)
    page, assessment = open_report(log_path, episodes=[7], sample=6, regret=10)
    assert page.locator("figure svg").count() == 4
    assert page.locator("#episode option").count() == 7
    assert "random without tokens" in page.text_content("#scores svg")
    assert f"{assessment.results[0].mean:.2f} ±" in page.inner_text("#scores table")
    assert "The expected reward lost per decision" in page.inner_text("#scores .legend")
    link_targets = [link.get_attribute("href") for link in page.locator("nav a").all()]
    assert link_targets == [f"#{section.get_attribute('id')}" for section in page.locator("section").all()]

    rows = read_episode(log_path, 7)["rows"]
    assert page.is_disabled("#previous")
    for step in range(1, 21):
        assert page.inner_text("#heading").startswith(f"Step {step} of 20")
        if step in (1, 9, 20):
            for row in rows[SEAT_COUNT * (step - 1) : SEAT_COUNT * step]:
                assert_viewer_shows_row(page, row)
        if step % 2:
            page.click("#next")
        else:
            page.keyboard.press("ArrowRight")

    worst_decision = max((row.decision for row in assessment.costliest), key=lambda decision: decision.regret)
    page.locator("#high-regret button").first.click()
    assert page.inner_text("#episode option:checked").startswith(f"Episode {worst_decision.episode}:")
    assert page.inner_text("#heading").startswith(f"Step {worst_decision.step} ")
    assert f"regret of {worst_decision.regret:.2f}" in page.inner_text("#regret")


def test_report_shows_markup_and_control_characters_as_text(open_report, tmp_path):
    log_path = tmp_path / "<b>log.db"
    record_injection_run(log_path)
    page, _ = open_report(log_path)
    assert page.text_content("#replies pre") == f"{MARKUP_TEXT}\n\\x1b[2J\\x1b]0;owned\\x07\\u202e"
    assert MARKUP_TEXT in page.text_content("#scores table")
    assert MARKUP_TEXT in page.text_content("#heading")
    assert "</script>" in page.text_content("#scores svg")
    assert "<b>log.db" in page.text_content("header")
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)


@pytest.mark.parametrize("arguments", [("show",), ("eval", "--slices"), ("fork", "--step", 1, "--action", "best")])
def test_command_prints_markup_as_text_and_escapes_control_characters(run_command, log_path, arguments):
    record_injection_run(log_path)
    command, *flags = arguments
    output = run_command(command, log_path, *flags)
    assert MARKUP_TEXT in output
    assert not set("\x1b\x07\u202e") & set(output)


def test_run_without_finished_episode_does_not_change_pool_name_in_viewer(open_report, log_path):
    with pytest.raises(SpeedRunError, match="ZeroDivisionError"):
        simulate(lambda _: 1 / 0, split="test", log=log_path)
    simulate("hermit", episodes=2, log=log_path)
    page, assessment = open_report(log_path, regret=0)
    assert assessment.results[0].pool == "wild"
    assert "hermit, wild, reward" in page.inner_text("#episode option:checked")


def test_tournament_report_shows_ratings_and_all_seats(open_report, log_path):
    tournament(["hermit", "random"], episodes=1, scenario={"steps": 2, "seats": 16}, lineups=2, regret=0, log=log_path)
    page, _ = open_report(log_path, regret=0)
    assert "hermit" in page.text_content("#ratings svg")
    assert page.locator("#seats tr").count() == 17


@pytest.mark.slow
def test_report_of_large_log_has_bounded_size_and_omits_seed(run_command, log_path, tmp_path):
    seed = 987654321987654321
    long_reply = f"<think>{'x' * 200_000}</think>" + Action("gym", "cooperate").to_text()
    simulate(lambda _: long_reply, episodes=2, seed=seed, log=log_path)
    simulate(episodes=2000, batch=500, seed=seed, log=log_path)
    run_command("report", log_path, "--regret", 2, "--replay-limit", 1000)
    page = (tmp_path / "report.html").read_text()
    assert len(page) < 3_000_000
    assert str(seed) not in page
    assert "characters omitted" in page
    assert "2,002 episodes in" in page
    assert "Because of the replay limit, the other metrics use 1,002 episodes" in page


def test_failed_report_does_not_replace_existing_file(recorded_log_path, tmp_path):
    output_path = tmp_path / "report.html"
    output_path.write_text("earlier")
    with pytest.raises(LogError, match="no episode 6"):
        write_report(recorded_log_path, output_path, episodes=[6])
    with pytest.raises(SpeedRunError, match=r"end in \.html"):
        write_report(recorded_log_path, recorded_log_path)
    assert output_path.read_text() == "earlier"


def test_markup_in_a_message_is_shown_as_text(open_report, log_path):
    liar = FixedAgent(Message(MARKUP_TEXT, promise=Promise("home")))
    simulate(liar, scenario=create_scenario(), episodes=1, log=log_path)
    page, _ = open_report(log_path, regret=0)
    for section in ("#replies", "#lies"):
        assert "<img src=x onerror=alert(1)>" in page.inner_text(section)
        assert "promise home (broken)" in page.inner_text(section)
