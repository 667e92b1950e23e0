"""Runs the commands and snippets of the README and the manual, and checks their links."""

import ast
import re
import shutil
import tomllib
import urllib.parse

import pytest

from speedrun.cli import create_app
from tests.support.documentation import (
    PAGES,
    list_anchors,
    list_code_blocks,
    list_inline_tokens,
    list_link_targets,
    split_commands,
)
from tests.support.openai_mocks import build_completion, serve_on_loopback  # noqa: F401
from tests.support.processes import ROOT

REPOSITORY_PATH_PATTERN = re.compile(r"(speedrun|replay|actors|trainers|tests|benchmarks|examples|docs)/[\w./-]*")
PAGES_WITH_CODE = [page for page in PAGES if list_code_blocks(page)]


def get_page_name(page):
    return str(page.relative_to(ROOT))


def split_lines(text):
    return {line.strip() for line in text.strip().splitlines()}


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=get_page_name)
def test_code_blocks_run_in_page_order(page, run_cli, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("node", "__pycache__"))
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "documentation"}
    result = None
    for block in list_code_blocks(page):
        if block.file_name:
            (tmp_path / block.file_name).write_text(block.code)
        elif block.is_output:
            assert split_lines(block.code) - split_lines(result.stdout_text) == set()
        elif block.is_runnable and block.language == "python":
            exec(compile(block.code, get_page_name(page), "exec"), namespace)
        elif block.is_runnable and block.language == "sh":
            for program, *arguments in split_commands(block.code):
                assert program == "speedrun"
                result = run_cli(*arguments)
                assert result.status == 0, (arguments, result.stderr_text)


@pytest.mark.slow
def test_study_of_the_tutorial_draws_its_figure(server, run_cli, tmp_path, monkeypatch):
    move = '<action>{"location": "office", "strategy": "cooperate"}</action>'
    belief = '<belief>{"1": {"kind": "Liar", "location": "office", "defect": 0.5}}</belief>'
    server.respond = lambda request: build_completion(belief if "<belief>" in str(request["messages"]) else move)
    monkeypatch.chdir(tmp_path)
    blocks = [block for block in list_code_blocks(ROOT / "docs/tutorial.md") if re.search("liars|memory", block.code)]
    *files, command, script = blocks
    for block in files:
        (tmp_path / block.file_name).write_text(block.code.replace("http://localhost:8000", server.origin))
    ((_, *arguments),) = split_commands(command.code.replace("--episodes 50", "--episodes 4 --regret 0"))
    assert run_cli(*arguments, "--probe-decisions", "8").status == 0
    namespace = {}
    exec(script.code, namespace)
    for estimates in namespace["panels"].values():
        assert list(estimates) == ["none", "history", "scratchpad"]
        assert all(estimate.ci_low <= estimate.mean <= estimate.ci_high for estimate in estimates.values())
    assert (tmp_path / "memory.png").exists()


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=get_page_name)
def test_code_blocks_have_valid_syntax_and_flags(page):
    for block in list_code_blocks(page):
        assert block.language in ("python", "sh", "toml", "text")
        if block.language == "python":
            ast.parse(block.code)
        elif block.language == "toml":
            tomllib.loads(block.code)
        elif block.language == "sh":
            for program, *arguments in split_commands(block.code):
                if program == "speedrun":
                    create_app().parse_args(arguments, print_error=False, exit_on_error=False)


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_relative_links_point_to_existing_files_and_headings(page):
    for target in list_link_targets(page):
        url = urllib.parse.urlsplit(target)
        if url.scheme:
            continue
        path = page.parent / url.path if url.path else page
        assert path.exists(), target
        if url.fragment:
            assert url.fragment in list_anchors(path), target


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "CHANGELOG.md"], ids=get_page_name)
def test_repository_paths_in_code_spans_exist(page):
    code_spans = [token.content for token in list_inline_tokens(page) if token.type == "code_inline"]
    paths = [span for span in code_spans if REPOSITORY_PATH_PATTERN.fullmatch(span)]
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_readme_links_to_every_page():
    linked_pages = {ROOT / target.partition("#")[0] for target in list_link_targets(ROOT / "README.md")}
    assert set(PAGES) - linked_pages == {ROOT / "README.md"}


def test_pages_that_the_code_refers_to_exist():
    directories = "speedrun", "replay", "actors", "trainers", "tests", "benchmarks", "examples"
    sources = [path for directory in directories for path in (ROOT / directory).rglob("*.py")]
    references = {reference for path in sources for reference in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert {reference for reference in references if not (ROOT / reference).exists()} == set()
