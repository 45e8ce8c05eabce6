"""What ruff cannot check, since it does not know which names the package exports."""

import inspect

import pytest

import jaxreg

EXPORTS = [
    pytest.param(getattr(module, name), id=f"{module.__name__}.{name}")
    for module in (jaxreg, jaxreg.arrays, jaxreg.plot)
    for name in module.__all__
]
FUNCTIONS = [export for export in EXPORTS if inspect.isfunction(export.values[0])]
CLASSES = [export for export in EXPORTS if inspect.isclass(export.values[0])]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_function_docstring_has_all_sections(function):
    assert {"Args:", "Returns:", "Example:"} <= set(inspect.getdoc(function).splitlines())


@pytest.mark.parametrize("function", FUNCTIONS)
def test_return_type_is_named(function):
    assert str(inspect.signature(function).return_annotation) != "typing.Any"


@pytest.mark.parametrize("exported_class", CLASSES)
def test_class_docstring_has_an_example(exported_class):
    assert "Example:" in exported_class.__doc__
