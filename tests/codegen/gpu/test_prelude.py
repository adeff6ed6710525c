"""A kernel's source carries the device functions that it calls, and no others."""

import re

from preheat.compiler.codegen.triton.prelude import prelude_for


def defined(body, is_amd=False):
    return re.findall(r"^def (\w+)", prelude_for(body, is_amd=is_amd), re.MULTILINE)


def test_callees_of_callees_come_too():
    assert defined("a, b = add_powers(a, b, x)") == ["add_powers", "subtract", "fold_max"]


def test_a_part_of_a_name_or_an_attribute_calls_nothing():
    assert defined("halved = np.subtract(twice_x, x)") == []


def test_docstrings_stay_behind():
    assert '"""' not in prelude_for("select_least(), subtract()", is_amd=True)


def test_amd_has_its_own_subtraction():
    assert "sub.rn" in prelude_for("subtract(a, b)", is_amd=False)
    assert "sub.rn" not in prelude_for("subtract(a, b)", is_amd=True)
    assert defined("subtract(a, b)", is_amd=True) == ["subtract"]
