import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from edgeyolo_core import UserError
from edgeyolo_core.common.yaml_io import parse_yaml


@pytest.mark.parametrize("text", ["a:\t[b,\tc]\t# d\n \n", "a:\t\n  - b\t\n  - c\t\n", "x: &x [b, c]\na: *x"])
def test_parse_yaml_accepts_tabs_between_tokens_and_aliases(text):
    assert parse_yaml(text, "f")["a"] == ["b", "c"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a:\n\tb: 1", "f, line 2: it is indented with a tab"),
        ("a:\n  b: 1\n  \tc: 1", "f, line 3: it is indented with a tab"),
        ("行人: é\n\t\nb: 1", "f, line 2: it is indented with a tab.* even in a blank line"),
        ("a:\n  -\tb", "f, line 2: it is indented with a tab.* after `-`"),
        ('a: "C:\\Users"', "write a Windows path in single quotes"),
        ('a: "C:\\my"', "write a Windows path in single quotes"),
        ('a: "\\UFFFFFFFF"', "f, line 1: found invalid Unicode character escape"),
        ('a: "\\0"', "gives a NUL character"),
        ('a: "\\ud800"', "invalid Unicode character escape"),
        ("a: \udce9", "f is not YAML"),
        ("a: \x1b", "f is not YAML"),
        ("a:\xa01\nb: 2", "no-break space"),
        ("[a]: b", "a key is a list"),
        ("a: &a [*a]", "an alias contains itself"),
        ("[" * 51 + "]" * 51, "nested over 50"),
        ("a: b\nc: [d", "f, line 2: .* Fix the YAML"),
        (f"a: &a {'[' * 30}{']' * 30}\nb: {'[' * 30}*a{']' * 30}", "nested over 50"),
        (f"a: &a {'x' * 50_000}\nb: [{'*a, ' * 100}]", "4 MB, with its aliases expanded"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_parse_yaml_rejects_invalid_document_and_names_cause(text, message):
    with pytest.raises(UserError, match=message):
        parse_yaml(text, "f")


STRINGS = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=8)


@given(st.recursive(STRINGS, lambda inner: st.lists(inner) | st.dictionaries(STRINGS, inner), max_leaves=10))
def test_parse_yaml_round_trips_safe_dump(value):
    assert parse_yaml(yaml.safe_dump(value), "f") == value
