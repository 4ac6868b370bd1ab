"""Checks the manual's links, paths and commands."""

import argparse
import re
import shlex
from importlib import import_module

import pytest

from edgeyolo_ros.cli import NODES, VERBS
from fixtures.manual import PAGES
from fixtures.paths import ROOT

EACH_PAGE = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def list_anchors(page):
    titles = re.findall("^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@EACH_PAGE
def test_page_links_and_paths_exist(page):
    text = page.read_text()
    links = [(page.parent / (file or page.name), to) for file, to in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", text)]
    paths = re.findall(r"`((?:config|scripts|requirements|benchmarks|test|training|\.github)/[\w./]+)`", text)
    if page.name == "architecture.md":
        paths += re.findall(r"`([\w/]+\.py)`", text)
    roots = (ROOT, ROOT / "edgeyolo_core", ROOT / "edgeyolo_ros")
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []
    assert [(file.name, to) for file, to in links if not file.exists() or (to and to not in list_anchors(file))] == []


def test_readme_links_every_page():
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name}) |" not in PAGES[0].read_text()] == []


def test_documented_commands_parse_and_cover_every_verb():
    pytest.importorskip("torch")
    blocks = "".join(block for page in PAGES for block in re.findall("```sh\n(.*?)```", page.read_text(), re.S))
    commands = re.findall(
        r"(?:\bedgeyolo|ros2 run edgeyolo_ros|-m edgeyolo_ros) ([a-z]+)(.*)", blocks.replace("\\\n", "")
    )
    for verb, arguments in commands:
        if verb in VERBS and '"' not in arguments:
            parser = argparse.ArgumentParser(verb)
            import_module(f"edgeyolo_ros.verbs.{verb}").add_arguments(parser)
            parser.parse_intermixed_args(shlex.split(arguments, comments=True))
    assert set(VERBS) <= {verb for verb, _ in commands} <= {*VERBS, *NODES}
