"""The docs' links lead somewhere, and the reference is that of the code."""

import re
import shlex

import pytest

from modeling_tattention import ReservoirAttentionConfig, TAttentionConfig, WienerConfig
from tests.docs.pages import PAGES, ROOT, WRITTEN, assert_current, for_each, generator, prose_of, text_of
from tests.support.parsing import check_script


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@for_each(PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


@pytest.mark.parametrize("index", ["README.md", "mkdocs.yml"])
def test_every_page_is_listed(index):
    listed = text_of(ROOT / index)
    assert [name for page in PAGES[1:] if (name := page.relative_to(ROOT).as_posix()) not in listed] == []


def test_the_pages_that_the_source_names_exist():
    folders = "modeling_tattention", "configuration", "scripts", "tests"
    sources = [path for folder in folders for kind in ("py", "yaml") for path in ROOT.glob(f"{folder}/**/*.{kind}")]
    named = {name for path in sources for name in re.findall(r"\bdocs/[\w/-]+\.md", text_of(path))}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_scripts_accept_the_commands_in_the_prose():
    commands = {command for page in WRITTEN for command in re.findall(r"`python (scripts/[^`]*)`", prose_of(page))}
    assert commands
    for command in sorted(commands):
        check_script(*shlex.split(re.sub(r"\[.*?\]", "", command)))


def test_the_flags_in_the_prose_exist():
    known = set(re.findall(r"--[\w-]+", text_of(ROOT / "docs" / "reference" / "command.md"))) | {"--help"}
    spans = [span for page in WRITTEN for span in re.findall(r"`(--[^`]*)`", prose_of(page))]
    assert spans
    assert {flag for span in spans for flag in re.findall(r"--[\w-]+", span)} - known == set()


def test_the_reference_is_that_of_the_code():
    assert_current("reference")


@pytest.mark.parametrize("config", [TAttentionConfig, WienerConfig, ReservoirAttentionConfig])
def test_every_config_field_is_documented(config):
    assert generator("reference")["undocumented_fields"](config) == []
