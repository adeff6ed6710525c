"""One provider's options. As in ONNX Runtime all are text, so `1`, `"1"` and `True` are alike."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TypeVar

from preheat.errors import InvalidArgument

Meaning = TypeVar("Meaning")
_SWITCH = {"0": False, "1": True, "False": False, "True": True}


class OptionText:
    """Parses a provider's options by type. Each method gives `None` for a missing option."""

    def __init__(self, provider: str, given: Mapping[str, object]) -> None:
        self._provider = provider
        self._given = {key: str(value) for key, value in given.items()}
        self._read: set[str] = set()

    def one_of(self, key: str, meanings: Mapping[str, Meaning]) -> Meaning | None:
        if (text := self._text(key)) is None:
            return None
        for spelling, meaning in meanings.items():
            if spelling.lower() == text.lower():
                return meaning
        raise self._invalid(key, f"one of {', '.join(meanings)}")

    def switch(self, key: str) -> bool | None:
        return self.one_of(key, _SWITCH)

    def count(self, key: str) -> int | None:
        if (text := self._text(key)) is None:
            return None
        # Sizes are often worked out in floats, such as 1.5 * 2**30.
        if not (match := re.fullmatch(r"(\d{1,30})(\.\d*)?", text)):
            raise self._invalid(key, "a number that is 0 or more")
        return int(match[1])

    def names(self, key: str) -> set[str]:
        """Parses `a,b`."""
        return set(filter(None, map(str.strip, (self._text(key) or "").split(","))))

    def folder(self, key: str) -> Path | None:
        return Path(text) if (text := self._text(key)) else None

    def shapes(self, key: str) -> list[dict[str, tuple[int, ...]]]:
        """Parses `a:1x3,b:1`. A name's second mention belongs to the second set, and so on."""
        sets: list[dict[str, tuple[int, ...]]] = []
        mentions: Counter[str] = Counter()
        for part in filter(None, map(str.strip, (self._text(key) or "").split(","))):
            if not (match := re.fullmatch(r"(.+):(\d+(?:x\d+)*)", part)):
                raise self._invalid(key, "written as a:1x3x224x224,b:1x128")
            name = match[1]
            if mentions[name] == len(sets):
                sets.append({})
            sets[mentions[name]][name] = tuple(map(int, match[2].split("x")))
            mentions[name] += 1
        return sets

    def check_rest(self, without_effect: Collection[str], unsupported: Collection[str]) -> None:
        """Refuses unread options, unless they have no effect, or are unsupported but turned off."""
        for key, text in self._given.items():
            if key in unsupported and text.lower() not in ("", "0", "false"):
                raise InvalidArgument(
                    f"preheat cannot honour the {self._provider} option {key!r}. Leave it out."
                )
            if not any(key in known for known in (self._read, without_effect, unsupported)):
                raise InvalidArgument(
                    f"Unknown {self._provider} option {key!r}. "
                    f"preheat acts on {', '.join(sorted(self._read))}."
                )

    def _text(self, key: str) -> str | None:
        self._read.add(key)
        return self._given.get(key)

    def _invalid(self, key: str, expected: str) -> InvalidArgument:
        found = self._given[key]
        return InvalidArgument(
            f"{self._provider} option {key!r} must be {expected}, not {found!r}."
        )
