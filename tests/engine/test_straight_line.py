"""The Python function that is generated to run a partitioned model's stages."""

import weakref

import numpy as np

from preheat.engine.straight_line import Statement, straight_line


def test_each_value_is_freed_after_its_last_use():
    values, alive = {}, []

    def make(name):
        def function(*_):
            alive.append({name for name, value in values.items() if value() is not None})
            values[name] = weakref.ref(result := np.zeros(1))
            return result

        return function

    reads = {"a": ["x"], "unread": ["a"], "b": [("a", "k")], "c": ["b", None]}
    statements = [Statement(inputs, [name], False) for name, inputs in reads.items()]
    inputs = [make("x")()]
    outputs = straight_line(["x"], statements, ["c", "k"], {"k": 7})([*map(make, reads)], inputs)
    assert alive[1:] == [{"x"}, {"a"}, {"a"}, {"b"}]
    assert outputs[0] is values["c"]()
    assert outputs[1] == 7


def test_a_statement_may_read_and_write_hundreds_of_values():
    """The forward pass of BERT-base saves more than 256 tensors."""
    before, after = ([f"{stem}{n}" for n in range(1000)] for stem in "xy")
    run = straight_line(before, [Statement(before, after)], after, {})
    assert run([lambda *given: (*given[::-1], "dropped")], [*range(1000)]) == [*range(1000)][::-1]
