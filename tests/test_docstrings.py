"""Checks that everything public is documented, and runs the examples in its docstring."""

import doctest
import inspect
import re

import polars as pl
import pytest

import polars_calib as calib


def public_methods(owner):
    inherited = dir(ValueError) if issubclass(owner, ValueError) else []
    for name, method in inspect.getmembers(owner, inspect.isroutine):
        if not name.startswith("_") and name not in inherited:
            yield f"{owner.__name__}.{name}", method


def public_callables(module):
    for name in module.__all__:
        member = getattr(module, name)
        if inspect.ismodule(member):
            yield from public_callables(member)
            continue
        yield name, member
        if inspect.isclass(member):
            yield from public_methods(member)


PUBLIC = dict(public_callables(calib))
for_each_public_name = pytest.mark.parametrize("name", PUBLIC)


def sections_of(member):
    """From each heading of a NumPy-style docstring to the text below it. An inherited docstring does not count."""
    _, *pieces = re.split(r"^(\w+)\n-{3,}\n", inspect.cleandoc(member.__doc__ or ""), flags=re.M)
    return dict(zip(pieces[::2], pieces[1::2], strict=True))


def described_in(section):
    """The names of the entries that have an indented description. One entry may list several."""
    entries = re.findall(r"^(\S.*)\n {4}\S", section, flags=re.M)
    return [name.lstrip("*") for entry in entries for name in entry.split(", ")]


def parameters_of(member):
    if inspect.isclass(member) and issubclass(member, Exception):
        return set()
    return set(inspect.signature(member).parameters) - {"self"}


def test_the_search_finds_methods_of_every_kind():
    expected = {"Calib.rake", "CalibExpr.brier", "Fit.shares", "Partitions.scan_parquet", "Uniform", "forecasts"}
    assert expected <= set(PUBLIC)


@for_each_public_name
def test_every_parameter_is_described(name):
    sections = sections_of(PUBLIC[name])
    parameters = parameters_of(PUBLIC[name])
    if "Attributes" in sections:  # a result, which users read but do not construct
        assert parameters <= set(described_in(sections["Attributes"]))
    else:
        assert sorted(described_in(sections.get("Parameters", ""))) == sorted(parameters)


@pytest.mark.parametrize("name", [name for name, member in PUBLIC.items() if inspect.isroutine(member)])
def test_results_and_errors_are_described(name):
    sections = sections_of(PUBLIC[name])
    assert described_in(sections.get("Raises", ""))
    if inspect.signature(PUBLIC[name]).return_annotation is not None:
        assert described_in(sections.get("Returns", ""))


@for_each_public_name
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = sections_of(PUBLIC[name]).get("Examples", "")
    examples = doctest.DocTestParser().get_doctest(text, {"pl": pl, "calib": calib}, name, None, 0)
    result = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(examples)
    assert result.attempted, "There is no example."
    assert not result.failed
