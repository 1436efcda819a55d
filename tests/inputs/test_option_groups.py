"""Option groups expand to flat keywords in signatures, docstrings, errors and recorded calls."""

import inspect
import typing
from dataclasses import MISSING, dataclass

import pytest

import jaxsel
from jaxsel._inputs.option_groups import OptionGroup, declare_option, expand_option_groups
from jaxsel.cli.introspection import parse_docstring
from jaxsel.results.calibrated import Calibrated
from tests.survey.towns import CALIBRATED


@dataclass(frozen=True, kw_only=True)
class InnerOptions(OptionGroup):
    penalty: float = declare_option(0.0, "The penalty.")


@dataclass(frozen=True, kw_only=True)
class OuterOptions(OptionGroup):
    size: int = declare_option(MISSING, "The size.")
    inner: InnerOptions


@expand_option_groups
def return_options(data: str, *, options: OuterOptions, seed: int = 0) -> OuterOptions:
    """Return `options`.

    Args:
        data: The data.
        options: Replaced by its entries.
        seed: The seed.
    """
    return options


def test_function_receives_nested_groups():
    assert return_options("data", size=3, penalty=2) == OuterOptions(size=3, inner=InnerOptions(penalty=2))
    with pytest.raises(TypeError, match="size"):
        return_options("data")


def test_signature_and_docstring_list_the_keywords():
    assert str(inspect.signature(return_options)).startswith("(data: str, *, size: int, penalty: float = 0.0, seed:")
    actual = parse_docstring(return_options)[1]
    assert actual == {"data": "The data.", "size": "The size.", "penalty": "The penalty.", "seed": "The seed."}


@pytest.mark.parametrize(("penalty", "expected"), [(0, []), ([0, 0], []), ([0, 1], ["penalty"]), ("cv", ["penalty"])])
def test_list_non_default(penalty, expected):
    assert InnerOptions(penalty=penalty).list_non_default() == expected


@pytest.mark.parametrize("function", [jaxsel.calibrate, jaxsel.estimate, Calibrated.estimate])
def test_entry_point_documents_and_annotates_every_parameter(function):
    names = [name for name in inspect.signature(function).parameters if name != "self"]
    assert list(parse_docstring(function)[1]) == names
    assert list(typing.get_type_hints(function)) == [*names, "return"]


def test_call_record_and_unknown_keyword_error_use_the_keywords():
    call = jaxsel.estimate("RMT85 ~ P75", **CALIBRATED, ridge=0.1).call
    assert (call.given["ridge"], call.defaults["lonely"]) == (0.1, "error")
    with pytest.raises(jaxsel.InputError, match="'criterion'"):
        jaxsel.estimate("RMT85 ~ P75", **CALIBRATED, critrion="aic")
