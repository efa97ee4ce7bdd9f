"""The pages' links, and the paths that they name, lead somewhere."""

import re
from itertools import pairwise

import pytest

from tests.docs.pages import PAGES, ROOT, tokens_of

FOLDERS = "llm_rl|reward_models|tests|docs|examples|benchmarks|launch|recipes|requirements|\\.ci|\\.github"
PATH = re.compile(rf"(?<![\w./-])(?:{FOLDERS})/[\w./-]*")
MODULE = re.compile(r"-m ((?:llm_rl|benchmarks|tests)\.[\w.]+)")
ONLY_WHEN_INSTALLED = ("llm_rl/launch/", "llm_rl/recipes/")


def inline_tokens(page):
    return [child for token in tokens_of(page) for child in token.children or ()]


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = [text.content for opening, text in pairwise(tokens_of(page)) if opening.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    """Returns each link's file and anchor."""
    targets = [token.attrs.get("href") or token.attrs.get("src") for token in inline_tokens(page)]
    parts = [target.partition("#") for target in targets if target and "://" not in target]
    return [(((ROOT / page).parent / name).resolve() if name else ROOT / page, anchor) for name, _, anchor in parts]


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    links = relative_links(page)
    assert [path for path, _ in links if not path.exists()] == []
    assert [(path, anchor) for path, anchor in links if anchor and anchor not in anchors_of(path)] == []


@pytest.mark.parametrize("page", [page for page in PAGES if page != "CHANGELOG.md"])  # it may name former paths
def test_named_paths_exist(page):
    tokens = [*tokens_of(page), *inline_tokens(page)]
    code = "\n".join(token.content for token in tokens if token.type in ("fence", "code_inline"))
    paths = PATH.findall(code) + [f"{module.replace('.', '/')}.py" for module in MODULE.findall(code)]
    assert [path for path in paths if not (ROOT / path).exists() and path not in ONLY_WHEN_INSTALLED] == []


@pytest.mark.parametrize(("index", "folder"), [("README.md", "docs/*.md"), ("examples/README.md", "examples/*.*")])
def test_every_page_and_example_is_listed(index, folder):
    listed = {path for path, _ in relative_links(index)} | {ROOT / index}
    assert set(ROOT.glob(folder)) - listed == set()
