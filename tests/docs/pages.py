"""Extracts code blocks, commands, tables and links from the Markdown pages."""

import re
import shlex
from functools import cache
from typing import NamedTuple

from markdown_it import MarkdownIt

from gradchord.coordinator.cli import app
from tests.support.processes import ROOT

README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
SUBCOMMANDS = {command.name or command.callback.__name__ for command in app.registered_commands}

COMMAND_PATTERN = re.compile(
    r"(?:^|\$\(|&& |^sudo -iu \w+ |^docker compose exec \w+ |^docker run .*?:\S+ |^kubectl .* -- )"
    r"(?:[A-Z_]+=\S+ )*(?:\S*bin/)?(gradchord|python3? -m coordinator|celery) ([^|&>)]*)"
)


class Command(NamedTuple):
    program: str
    """`celery` or `coordinator`."""
    arguments: list[str]

    def __str__(self):
        return shlex.join([self.program, *self.arguments])


@cache
def parse_tokens(page):
    """Includes the inline tokens of paragraphs, headings and table cells."""
    parsed = MarkdownIt().enable("table").parse(page.read_text())
    return [token for parent in parsed for token in (parent, *(parent.children or ()))]


def list_code_blocks(page, *languages):
    return [
        token.content for token in parse_tokens(page) if token.type == "fence" and token.info in languages
    ]


def list_code_spans(page):
    return select_code_spans(parse_tokens(page))


def select_code_spans(tokens):
    return [token.content for token in tokens if token.type == "code_inline"]


def get_file_name(block):
    """The name in a first line such as `# mine.py`, or None."""
    return (match := re.match(r"# ([\w-]+\.\w+)\n", block)) and match[1]


def list_table_rows(page, first_header):
    """Each row as its first cell's code spans and its other cells' text, from tables with `first_header`."""
    rows, cells, is_selected = [], [], False
    for token in parse_tokens(page):
        if token.type == "tr_open":
            cells = []
        elif token.type == "inline":
            cells.append(token)
        elif token.type == "thead_close":
            is_selected = cells[0].content == first_header
        elif token.type == "table_close":
            is_selected = False
        elif token.type == "tr_close" and is_selected:
            rows.append((select_code_spans(cells[0].children), [cell.content for cell in cells[1:]]))
    return rows


def list_shell_lines(page):
    """Joins continuation lines: those after a backslash, and a synopsis's indented `[OPTION]` lines."""
    text = "\n".join(list_code_blocks(page, "sh", ""))
    return [line.strip() for line in re.sub(r"\\\n|\n +(?=\[)", " ", text).splitlines()]


def extract_commands(lines):
    """Expands a synopsis to all of its `[OPTIONS]`, with 1 for each N."""
    commands = []
    for line in lines:
        for program, argument_text in COMMAND_PATTERN.findall(re.sub(r"(^|\s)#.*", "", line)):
            arguments = shlex.split(re.sub(r"(?<!\S)\[([^]]*)](\.\.\.)?", r"\1", argument_text))
            program = "celery" if program == "celery" else "coordinator"
            commands.append(Command(program, ["1" if value == "N" else value for value in arguments]))
    return commands


def list_block_commands(page):
    return extract_commands(list_shell_lines(page))


def list_inline_commands(page):
    """Commands in code spans, where `up --lan` abbreviates `gradchord up --lan`."""
    abbreviation = re.compile(rf"({'|'.join(SUBCOMMANDS)}) (\S+ )?--")
    return extract_commands(
        f"gradchord {span}" if abbreviation.match(span) else span for span in list_code_spans(page)
    )


def list_links(page):
    return [
        token.attrs["href" if token.type == "link_open" else "src"]
        for token in parse_tokens(page)
        if token.type in ("link_open", "image")
    ]


def get_anchors(page):
    """The anchors that GitHub generates from the headings."""
    tokens = parse_tokens(page)
    headings = [tokens[index + 1] for index, token in enumerate(tokens) if token.type == "heading_open"]
    texts = ("".join(part.content for part in heading.children).lower() for heading in headings)
    return {re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in texts}
