"""Hooks that apply to the doctests in src/ as well as to tests/."""

import doctest

import pytest

from tests.backend import OPTIONAL


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A test skips where it, or the code that it runs, needs an optional package that is absent."""
    try:
        return (yield)
    except (ImportError, doctest.UnexpectedException) as error:
        exception = error.exc_info[1] if isinstance(error, doctest.UnexpectedException) else error
        cause = exception.__cause__ or exception
        if isinstance(cause, ImportError) and cause.name in OPTIONAL:
            pytest.skip(f"{cause.name} is not installed")
        raise
