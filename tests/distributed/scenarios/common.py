"""Every rank can work out any rank's input, and so what a collective should give."""

import contextlib
import re

import numpy as np

from preheat.plan import CollectiveKind


def values(rank, count, dtype, seed=0, whole=False):
    """Sums of the whole ones are exact, in any order."""
    random = np.random.default_rng([rank, count, seed])
    drawn = random.integers(-30, 30, count) if whole else random.standard_normal(count)
    return drawn.astype(dtype.numpy)


def expected(kind, rank, inputs):
    if kind is CollectiveKind.ALL_GATHER:
        return np.concatenate(inputs)
    total = sum((x.astype(np.float32) for x in inputs[1:]), inputs[0].astype(np.float32))
    total = total.astype(inputs[0].dtype)
    return total if kind is CollectiveKind.ALL_REDUCE else np.split(total, len(inputs))[rank]


def case(comm, kind, length, dtype, **options):
    """This rank's input, and the result that it should get."""
    count = length * (comm.size if kind is CollectiveKind.REDUCE_SCATTER else 1)
    inputs = [values(rank, count, dtype, **options) for rank in range(comm.size)]
    return inputs[comm.rank], expected(kind, comm.rank, inputs)


def method(comm, kind):
    return getattr(comm, kind.name.lower())


def assert_same_bits(found, wanted, what=""):
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), what
    assert found.tobytes() == wanted.tobytes(), f"{what}: {found} is not {wanted}"


@contextlib.contextmanager
def raises(kind, pattern):
    """As pytest's, which each rank would take a while to import."""
    try:
        yield
    except kind as error:
        message = str(error)
    else:
        message = None
    assert message is not None, f"no {kind.__name__} was raised"
    assert re.search(pattern, message, re.DOTALL), message
