"""Choosing models by name, from the corpus or from a folder of cases."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

from corpus.cases import CASES, NETWORKS, fetch
from corpus.layout import MODEL

_ONLY_BY_FULL_NAME = ("-float16", "-fused")
"""`tools.export_models` writes these for GPUs."""


def find_cases(words: Sequence[str], root: Path | None) -> list[Path]:
    """Folders of `root`, or else of the corpus. A word is a whole name or a part of several.

    With no words, the corpus's quantised and tabular cases are left out.
    """
    if root is None:
        return [fetch(name) for name in _select(list(CASES), words)]
    if (root / MODEL).exists():
        return [root]
    names = sorted(model.parent.name for model in root.glob(f"*/{MODEL}"))
    if not names:
        sys.exit(f"No folder of {root} holds a {MODEL}.")
    return [root / name for name in _select(names, words)]


def _select(names: Sequence[str], words: Sequence[str]) -> list[str]:
    usual = [name for name in names if not name.endswith(_ONLY_BY_FULL_NAME)]
    chosen = []
    for word in words:
        if not (matches := [word] if word in names else [name for name in usual if word in name]):
            sys.exit(f"No model matches {word!r}. Choose from {', '.join(names)}.")
        chosen += matches
    default = [name for name in usual if name in NETWORKS or name not in CASES]
    return list(dict.fromkeys(chosen)) or default or usual
