"""The three tiers of tests: quick, integration and exhaustive. See docs/testing.md.

This pytest plugin gives each test the marker of exactly one tier, so that `-m` can choose one.
"""

from pathlib import Path

import pytest

TESTS = Path(__file__).parent
INTEGRATION_FOLDERS = {TESTS / "integration", TESTS / "training"}
"""All tests in these are integration tests. Training's need PyTorch, which `[test]` lacks."""


def in_integration(*values):
    """One slow case of a parametrised test, whose other cases stay in the quick tier."""
    return pytest.param(*values, marks=pytest.mark.integration)


def pytest_configure(config):
    """Without `-m`, pytest runs the quick tier, or with a path or `-k` the first two tiers."""
    option = config.option
    if not (option.markexpr or option.help):
        option.markexpr = "not exhaustive" if option.file_or_dir or option.keyword else "quick"


def pytest_ignore_collect(collection_path, config):
    """Spares the quick tier the import of PyTorch, Transformers and Ray."""
    if config.option.markexpr == "quick" and collection_path in INTEGRATION_FOLDERS:
        return True
    return None


@pytest.hookimpl(tryfirst=True)  # Before `-m` is applied.
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(_tier(item))
    items.sort(key=lambda item: not item.get_closest_marker("long"))


def _tier(item):
    marks = {mark.name for mark in item.iter_markers()}
    if "exhaustive" in marks:
        return "exhaustive"
    if marks & {"integration", "corpus"} or INTEGRATION_FOLDERS.intersection(item.path.parents):
        return "integration"
    return "quick"
