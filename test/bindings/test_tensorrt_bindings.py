"""Every TensorRT name, enum member, keyword and overridden method in our code and our fake exists in the real 8.5."""

import ast
import importlib.util
import inspect
import re
import sys
from functools import reduce
from pathlib import Path

import pytest
import tensorrt as trt

from edgeyolo_core.backends import tensorrt
from edgeyolo_core.backends.tensorrt.bindings import get_tensorrt_logger
from fixtures.paths import FAKES_DIRECTORY

SOURCES = {path.name: path.read_text() for path in Path(tensorrt.__file__).parent.glob("*.py")}
# The bindings have no type stubs, so an object's class is looked up by the name of its variable or getter.
RECEIVER_CLASSES = {
    "builder": trt.Builder,
    "config": trt.IBuilderConfig,
    "network": trt.INetworkDefinition,
    "parser": trt.OnnxParser,
    "layer": trt.ILayer,
    "tensor": trt.ITensor,
    "get_input": trt.ITensor,
    "get_output": trt.ITensor,
    "timing_cache": trt.ITimingCache,
    "Runtime": trt.Runtime,
    "_runtime": trt.Runtime,
    "_engine": trt.ICudaEngine,
    "execution_context": trt.IExecutionContext,
}
# In these files, the variables of these names are not TensorRT objects.
OTHER_VARIABLES = {"fp16.py": {"tensor"}}
OWN_METHODS = {"__init__", "pop_errors"}


def get_parameter_lists(function):
    """Return, per overload in a pybind11 docstring, the parameters after `self` and whether each has a default."""
    docstring = function.__init__.__doc__ if isinstance(function, type) else function.__doc__
    signatures = re.findall(r"^(?:\d+\. )?\w+\(self: [\w.]+(.*)\) -> ", docstring, re.MULTILINE)
    return [{name: "=" in rest for name, rest in re.findall(r", (\w+): ([^,]*)", text)} for text in signatures]


def accepts_arguments(function, positional_count, keywords):
    def matches_overload(parameters):
        remaining = list(parameters)[positional_count:]
        required = {name for name in remaining if not parameters[name]}
        return positional_count <= len(parameters) and required <= set(keywords) <= set(remaining)

    return any(map(matches_overload, get_parameter_lists(function)))


def resolve_receiver(node, ignored_names):
    """Return the real module or class that the expression `node` refers to, or None."""
    node = node.func if isinstance(node, ast.Call) else node
    name = getattr(node, "id", None) or getattr(node, "attr", None)
    if name in ("trt", "_trt"):
        return trt
    if name in RECEIVER_CLASSES and name not in ignored_names:
        return RECEIVER_CLASSES[name]
    parent = resolve_receiver(node.value, ignored_names) if isinstance(node, ast.Attribute) else None
    member = getattr(parent, name, None) if parent else None
    return member if isinstance(member, type) else None


def check_source(source, ignored_names=()):
    """Return the TensorRT names that `source` uses, and the uses that the real bindings would reject."""
    names = set()
    problems = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and (owner := resolve_receiver(node.value, ignored_names)):
            names.add(node.attr)
            if not hasattr(owner, node.attr):
                problems.append(f"no attribute {node.attr}")
            elif isinstance(node.ctx, ast.Store) and not getattr(owner, node.attr).fset:
                problems.append(f"read-only {node.attr}")
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("hasattr", "getattr"):
            owner = resolve_receiver(node.args[0], ignored_names)
            if owner and not hasattr(owner, node.args[1].value):
                problems.append(f"no attribute {node.args[1].value}")
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr != "__init__":
            owner = resolve_receiver(node.func.value, ignored_names)
            function = getattr(owner, node.func.attr, None) if owner else None
            if function and not accepts_arguments(function, len(node.args), [keyword.arg for keyword in node.keywords]):
                problems.append(f"wrong arguments for {node.func.attr}")
        elif isinstance(node, ast.ClassDef) and node.bases and (base := resolve_receiver(node.bases[0], ())):
            for method in (item for item in node.body if isinstance(item, ast.FunctionDef)):
                if method.name not in OWN_METHODS:
                    names.add(method.name)
                    function = getattr(base, method.name, None)
                    if not (function and accepts_arguments(function, len(method.args.args) - 1, [])):
                        problems.append(f"wrong override {method.name}")
    return names, problems


@pytest.fixture
def fake_tensorrt(monkeypatch):
    """The fake of the same version, imported under another name."""
    monkeypatch.setenv("FAKE_TENSORRT", trt.__version__)
    monkeypatch.syspath_prepend(str(FAKES_DIRECTORY / "nvidia"))
    spec = importlib.util.spec_from_file_location("fake_tensorrt", FAKES_DIRECTORY / "nvidia/tensorrt/__init__.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    return module


def list_public_members(fake_class):
    return [name for name in getattr(fake_class, "__members__", vars(fake_class)) if not name.startswith("_")]


def list_fake_classes(fake_tensorrt):
    """Return each class of the fake, with its path in the module."""
    classes = [([name], item) for name, item in vars(fake_tensorrt).items() if isinstance(item, type)]
    return [*classes, (["ILogger", "Severity"], fake_tensorrt.ILogger.Severity)]


@pytest.mark.parametrize("file_name", sorted(SOURCES))
def test_backend_source_matches_real_bindings(file_name):
    assert check_source(SOURCES[file_name], OTHER_VARIABLES.get(file_name, ()))[1] == []


def test_source_check_covers_every_method_of_fake_that_backend_calls(fake_tensorrt):
    """Fails when a variable is missing from `RECEIVER_CLASSES`."""
    checked = set().union(*(check_source(text, OTHER_VARIABLES.get(name, ()))[0] for name, text in SOURCES.items()))
    members = {name for _, item in list_fake_classes(fake_tensorrt) for name in list_public_members(item)}
    used = members.intersection(re.findall(r"\.(\w+)", "".join(SOURCES.values())))
    assert len(used) > 40
    # These two are ONNX's.
    assert used - checked <= {"FLOAT", "UINT8"}


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("trt.BuilderFlag.FP64", "no attribute FP64"),
        ("hasattr(trt.BuilderFlag, 'FP61')", "no attribute FP61"),
        ("self._engine.get_tensor_size(name)", "no attribute get_tensor_size"),
        ("network.num_layers = 1", "read-only num_layers"),
        ("config.set_timing_cache(cache, ignore=False)", "wrong arguments for set_timing_cache"),
        ("config.set_timing_cache(cache)", "wrong arguments for set_timing_cache"),
        ("trt.OnnxParser(network)", "wrong arguments for OnnxParser"),
        ("class P(trt.IProfiler):\n def report_time(self, name, ms): pass", "wrong override report_time"),
        ("class L(trt.ILogger):\n def log(self, message): pass", "wrong override log"),
    ],
)
def test_source_check_reports_invalid_use(source, problem):
    assert check_source(source)[1] == [problem]


def test_fake_has_only_real_names_and_parameters(fake_tensorrt):
    problems = []
    for path, fake_class in list_fake_classes(fake_tensorrt):
        real_class = reduce(getattr, path, trt)
        for name in list_public_members(fake_class):
            member = getattr(fake_class, name)
            if not hasattr(real_class, name):
                problems.append((*path, name))
            elif inspect.isfunction(member):
                keywords = list(inspect.signature(member).parameters)[1:]
                overloads = get_parameter_lists(getattr(real_class, name))
                if not any(list(parameters)[: len(keywords)] == keywords for parameters in overloads):
                    problems.append((*path, name, keywords, overloads))
    assert not problems, str(problems)


def test_fake_enum_values_match_where_backend_uses_numbers(fake_tensorrt):
    for path in (["ILogger", "Severity"], ["NetworkDefinitionCreationFlag"]):
        members = reduce(getattr, path, fake_tensorrt).__members__
        assert members == {name: int(getattr(reduce(getattr, path, trt), name)) for name in members}


def test_logger_receives_message_through_real_base_class():
    logger = get_tensorrt_logger(trt)
    trt.ILogger.log(logger, trt.ILogger.Severity.ERROR, "engine is corrupt")
    assert logger.pop_errors() == "engine is corrupt"
