"""Checks what import-linter cannot: that no source file names one of our modules in a string."""

import ast
import re

from fixtures.paths import ROOT

# These import lazily by name, and declare the same imports under TYPE_CHECKING.
LAZY_IMPORTERS = {"edgeyolo_core/__init__.py", "edgeyolo_ros/cli.py"}


def test_source_names_modules_in_strings_only_in_declared_lazy_importers():
    files = {
        path.relative_to(ROOT).as_posix()
        for path in ROOT.glob("edgeyolo_*/**/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and re.match(r"edgeyolo_(core|ros)\.", str(node.value))
    }
    assert files == LAZY_IMPORTERS
