"""Rules for the suite itself."""

import re

from tests.support.paths import ROOT


def test_no_module_imports_a_test_module():
    """What tests share belongs in tests/support/."""
    pattern = re.compile(r"(?m)^\s*(from|import) tests\b.*[. ]test_\w+")
    modules = (ROOT / "tests").rglob("*.py")
    assert [path for path in modules if pattern.search(path.read_text("utf-8"))] == []


def test_the_tests_that_run_on_windows_exist():
    """They run last in CI, and only where Wine can be installed."""
    script = (ROOT / ".ci" / "windows").read_text("utf-8")
    named = re.findall(r"(tests/[\w/]+\.py)(?:::(\w+))?", script)
    assert len(named) == script.count("tests/")
    for file, function in named:
        assert (f"def {function}(" if function else "def test_") in (ROOT / file).read_text("utf-8")
