"""Extracts the code blocks, links and headings of Markdown pages."""

import re
import shlex
from typing import NamedTuple

from markdown_it import MarkdownIt

from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
_DIRECTIVE_PATTERN = re.compile(r"<!-- (file|not run|output)(?:: (.+))? -->\n?")


class CodeBlock(NamedTuple):
    language: str
    code: str
    file_name: str | None
    is_runnable: bool
    is_output: bool


def parse_page(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def list_code_blocks(page):
    """Return the fenced blocks of `page`, each with the directive of the comment that precedes it."""
    blocks = []
    directive = {}
    for token in parse_page(page):
        if token.type == "fence":
            flags = {"is_runnable": "not run" not in directive, "is_output": "output" in directive}
            blocks.append(CodeBlock(token.info, token.content, directive.get("file"), **flags))
        match = _DIRECTIVE_PATTERN.fullmatch(token.content) if token.type == "html_block" else None
        directive = {match[1]: match[2]} if match else {}
    return blocks


def split_commands(code):
    """Return the arguments of each command in a shell block, without comments and variable assignments."""
    commands = [shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines()]
    for arguments in commands:
        while arguments and re.match(r"[A-Z_]+=", arguments[0]):
            del arguments[0]
    return [arguments for arguments in commands if arguments]


def list_inline_tokens(page):
    return [child for token in parse_page(page) for child in token.children or ()]


def list_link_targets(page):
    tokens = list_inline_tokens(page)
    return [token.attrs.get("href") or token.attrs["src"] for token in tokens if token.type in ("link_open", "image")]


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    tokens = parse_page(page)
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
