"""Runs segments and host operators in order, and frees each value after its last use.

They become one generated Python function, whose locals are the values. For a small model, a loop
that passed values around would cost more than the kernels. Only numbers enter the source.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

Function: TypeAlias = Callable[..., Any]
Mark = TypeVar("Mark")


class Statement(NamedTuple):
    """How one function is called. Values have any names, and `None` is one that is left out."""

    reads: Sequence[Hashable]
    """Passed by position. A tuple of names is passed as a dict."""
    writes: Sequence[Hashable]
    gives_several: bool = True
    """Whether it returns a sequence. Results beyond `writes` are dropped."""
    blame: Callable[[Exception], Exception] | None = None
    """Gives the error to raise for one of `BLAMED`."""


BLAMED = (ValueError, LookupError, ArithmeticError, TypeError, AttributeError)


def straight_line(
    inputs: Sequence[Hashable],
    statements: Sequence[Statement],
    outputs: Sequence[Hashable],
    constants: Mapping[Any, object],
) -> Callable[[Sequence[Function], list[Any]], list[Any]]:
    """`run(functions, inputs)`, with a function for each statement. It empties `inputs`."""
    numbers: dict[Hashable, int] = defaultdict(lambda: len(numbers))

    def listed(names: Iterable[Hashable], blank: str = "None") -> str:
        return ", ".join(blank if name is None else spelled(name) for name in names)

    def spelled(name: Hashable) -> str:
        if isinstance(name, tuple):
            return "{" + ", ".join(f"name{numbers[x]}: value{numbers[x]}" for x in name) + "}"
        return f"value{numbers[name]}"

    lines = ["def run(functions, inputs):", f"[{listed(inputs)}] = inputs", "inputs.clear()"]
    for n, (statement, spent) in enumerate(
        zip(statements, _last_uses(inputs, statements, outputs), strict=True)
    ):
        targets = listed(statement.writes or [None], blank="_")
        result = f"functions[{n}]({listed(statement.reads)})"
        if statement.gives_several and statement.writes:
            # Not a starred target, which Python allows only after fewer than 256 others.
            targets, result = f"[{targets}]", f"{result}[:{len(statement.writes)}]"
        call = f"{targets} = {result}"
        handler = f"except BLAMED as error: raise statements[{n}].blame(error) from error"
        lines += [f"try: {call}", handler] if statement.blame else [call]
        if spent and n + 1 < len(statements):
            lines.append(f"del {listed(spent)}")
    lines.append(f"return [{listed(outputs)}]")
    scope: dict[str, object] = {"BLAMED": BLAMED, "statements": statements}
    scope |= {f"name{n}": name for name, n in numbers.items()}
    scope |= {f"value{n}": constants[name] for name, n in numbers.items() if name in constants}
    made: dict[str, Function] = {}  # Apart from its scope, to make no reference cycle.
    exec("\n  ".join(lines), scope, made)
    return made["run"]


def timed(
    function: Function, clock: Callable[[], Mark], record: Callable[[Mark, Mark], object]
) -> Function:
    """`function`, which now also records what `clock` gives before and after it."""

    def run(*operands: Any) -> Any:
        start = clock()
        result = function(*operands)
        record(start, clock())
        return result

    return run


def _last_uses(
    inputs: Sequence[Hashable], statements: Sequence[Statement], outputs: Sequence[Hashable]
) -> list[list[Hashable]]:
    """For each statement, the values that can be freed after it."""
    live = {*inputs, *(name for statement in statements for name in statement.writes)}
    live -= {None, *outputs}
    spent = []
    for statement in reversed(statements):
        spent.append(
            [x for x in dict.fromkeys(_flat([*statement.reads, *statement.writes])) if x in live]
        )
        live.difference_update(spent[-1])
    return spent[::-1]


def _flat(names: Iterable[Hashable]) -> Iterator[Hashable]:
    for name in names:
        yield from name if isinstance(name, tuple) else [name]
