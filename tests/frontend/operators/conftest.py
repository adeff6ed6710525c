import pytest

from tests.support.models import run
from tests.support.operators import Case


@pytest.fixture(params=["fixed", "free", "folded"])
def outputs_of(request, provider):
    """Runs a case with fixed sizes, with free sizes, or with its inputs folded as constants.

    It is for graphs that tempt an optimiser into a wrong answer.
    """

    def compute(case):
        if request.param == "folded":
            case = Case(case.nodes, {}, case.constants | case.feeds(), case.opset, case.outputs)
        return run(case.model(symbolic=request.param == "free"), case.feeds(), provider)

    return compute
