"""Reads the project's Markdown pages."""

from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    str(path.relative_to(ROOT)) for folder in ("", "docs", "examples") for path in (ROOT / folder).glob("*.md")
)


def tokens_of(page):
    """Returns the page's block tokens. Those of type `inline` have the links and code spans as `children`."""
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text())


def code_blocks(page, *languages):
    """Returns the language and the text of each fenced block in one of these languages."""
    return [
        (token.info, token.content) for token in tokens_of(page) if token.type == "fence" and token.info in languages
    ]
