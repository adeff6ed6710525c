"""A Python function over the IR goes through the same engine as a model."""

import pytest

from preheat.dtypes import DType
from preheat.engine import CpuBackend, Engine, IrFunction
from preheat.errors import InvalidArgument
from preheat.plan import Declaration
from tests.support.models import assert_close, noise


def engine_for(name, function):
    x, y, z = (Declaration(name, DType.FLOAT32, ("rows", 3)) for name in "xyz")
    return Engine(IrFunction(name, function, [x, y], [z], {"rows": 2}), CpuBackend(1))


def test_one_stored_plan_serves_every_length_and_every_start(builds):
    for rows in (1, 5, 70):
        x, y = noise(rows, 3), noise(rows, 3, seed=1)
        engine = engine_for("product", lambda x, y: [x * y])
        assert_close(engine.run({"x": x, "y": y}), [x * y])
    assert len(builds) == 1
    assert_close(engine_for("sum", lambda x, y: [x + y]).run({"x": x, "y": y}), [x + y])


def test_axes_that_share_a_name_must_be_equal():
    with pytest.raises(InvalidArgument, match="differ in their 'rows'"):
        engine_for("sum", lambda x, y: [x + y]).run({"x": noise(2, 3), "y": noise(4, 3)})
