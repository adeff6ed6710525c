"""Spies on tuning searches, fakes their timings, and plants candidates in them."""

from dataclasses import dataclass

import preheat
from preheat.compiler import pipeline
from preheat.compiler.tuning.trials import StepTrials
from preheat.engine import Backend
from tests.support.models import CUDA, parse_model

EXHAUSTIVE = {"cudnn_conv_algo_search": "EXHAUSTIVE"}
NEGATE = parse_model("f (float[n, 40] x) => (float[n, 40] y) { y = Neg(x) }")


@dataclass(frozen=True)
class Planted:
    number: int


class Searches:
    """Notes what is timed and loaded. Kernels are still checked, but their times are made up."""

    def __init__(self, monkeypatch):
        self.timed, self.tasks, self.plans = [], [], []
        self.seconds_for = lambda choice: 1.0 if isinstance(choice, Planted) else 2.0
        self._monkeypatch = monkeypatch
        start = Backend.__init__

        def time(_trials, choice):
            self.timed.append(choice)
            return self.seconds_for(choice)

        def start_observed(backend, *arguments):
            start(backend, *arguments)
            backend.observe = self.tasks.append

        monkeypatch.setattr(StepTrials, "time", time)
        monkeypatch.setattr(Backend, "__init__", start_observed)
        for kind in Backend.__subclasses__():
            monkeypatch.setattr(kind, "load", self._noting(kind.load))

    def _noting(self, load):
        def load_and_note(backend, compiled):
            self.plans.append(compiled.plan)
            return load(backend, compiled)

        return load_and_note

    def plant(self, *alterations):
        """Every template's candidates become the rule's, and one for each of these.

        Each is a function from the safe default's `Emitted` to its own.
        """
        draft_for = pipeline.draft_for

        def plant_in(template):
            emit, safe = template.emit, template.safe_choice()
            choices = [*template.size_classes().choices, *map(Planted, range(len(alterations)))]
            template.candidates = lambda: choices
            template.shortlist = lambda sizes: choices
            template.emit = lambda x: (
                alterations[x.number](emit(safe)) if isinstance(x, Planted) else emit(x)
            )

        def planted_draft(*arguments):
            draft = draft_for(*arguments)
            for template in draft.templates:
                plant_in(template)
            return draft

        self._monkeypatch.setattr(pipeline, "draft_for", planted_draft)

    def uses_planted(self, **sizes):
        """Whether the plan that was loaded last does."""
        return any("Planted" in step.launch_for(sizes).summary for step in self.plans[-1].steps)


def unchanged(emitted):
    return emitted


def session_with(options, provider, model=NEGATE):
    exact = {"use_tf32": 0} if provider == CUDA else {}
    return preheat.InferenceSession(model, providers=[(provider, exact | options)])
