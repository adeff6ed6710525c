"""Outputs that are only a part of what was computed, which exercise slice pushdown."""

from tests.random_graphs import views
from tests.random_graphs.builder import each, fixed


def sliced(g, x):
    """`x`, or parts of it. Two parts may overlap, touch or lie apart."""
    if g.chance(0.65):
        return [x]
    parts = []
    for _ in range(g.random.choice([1, 1, 2])):
        y = x
        for step in g.random.choices([*STEPS, run, views.cut], k=g.random.choice([1, 1, 2])):
            y = step(g, y) or y
        parts.append(y)
    return parts


def run(g, x):
    if not x.rank:
        return None
    at = g.random.randrange(x.rank)
    longest = max(1, *x.shape[at])
    start = g.random.randrange(longest)
    bounds = g.random.choice([(start, g.random.randint(start + 1, longest)), (-1 - start, 2**62)])
    axis = each(lambda n: len(range(n)[slice(*bounds)]), x.shape[at])
    if 0 in axis[:-1]:
        return None
    operands = [g.constant([n]) for n in (*bounds, at)]
    return g.node("Slice", [x, *operands], shape=x.with_axis(at, axis))


def position(g, x):
    """Such as the first token, or the last."""
    if not x.rank or not (shortest := min(x.shape[at := g.random.randrange(x.rank)])):
        return None
    chosen = g.constant(g.random.choice([0, -1, g.random.randrange(-shortest, shortest)]))
    return g.node("Gather", [x, chosen], shape=(*x.shape[:at], *x.shape[at + 1 :]), axis=at)


def positions(g, x):
    if not x.rank or not (shortest := min(x.shape[at := g.random.randrange(x.rank)])):
        return None
    chosen = g.random.choices(range(-shortest, shortest), k=g.random.randint(1, 4))
    shape = x.with_axis(at, fixed(len(chosen)))
    return g.node("Gather", [x, g.constant(chosen)], shape=shape, axis=at)


STEPS = [run, position, positions]
