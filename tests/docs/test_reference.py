"""The docs' links lead somewhere, and the reference leaves nothing out."""

import argparse
import dataclasses
import re
import shlex

import pytest
from transformers import PreTrainedConfig

import modeling_tattention
from modeling_tattention import ReservoirAttentionConfig, TAttentionConfig, WienerConfig
from modeling_tattention.cli.main import build_parser
from tests.docs.pages import PAGES, ROOT, for_each, prose_of, text_of
from tests.support.parsing import check_script

MANUAL = "\n".join(map(text_of, PAGES))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@for_each(PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = text_of(ROOT / "README.md")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in listed] == []


def test_scripts_accept_the_commands_in_the_prose():
    commands = {command for page in PAGES for command in re.findall(r"`python (scripts/[^`]*)`", prose_of(page))}
    assert commands
    for command in sorted(commands):
        check_script(*shlex.split(re.sub(r"\[.*?\]", "", command)))


@pytest.mark.parametrize("config", [TAttentionConfig, WienerConfig, ReservoirAttentionConfig])
def test_every_config_field_is_documented(config):
    stock = {field.name for field in dataclasses.fields(PreTrainedConfig)} | {"use_cache"}
    own = [field.name for field in dataclasses.fields(config) if field.name not in stock]
    assert [name for name in own if f"`{name}`" not in MANUAL and not name.endswith("_token_id")] == []


def test_every_public_name_is_documented():
    assert [name for name in modeling_tattention.__all__ if name not in MANUAL] == []


def test_every_flag_is_documented():
    def flags(parser):
        for action in parser._actions:
            yield from (flag for flag in action.option_strings if flag.startswith("--"))
            if isinstance(action, argparse._SubParsersAction):
                for command in action.choices.values():
                    yield from flags(command)

    every = set(flags(build_parser()))
    assert every - set(re.findall(r"--[\w-]+", MANUAL)) == set()
