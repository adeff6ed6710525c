"""What the error flags of a plan mean.

A kernel cannot raise. It sets a word and goes on with a harmless value, and the call raises later.
Each word has a site, which is text that names the node to blame.
"""

from __future__ import annotations

from preheat.errors import DivisionByZero, InvalidArgument

_DIVISOR = "the divisor of "


def divisor_site(node: str) -> str:
    """The site of a check that an integer divisor is not zero. Other sites check indices."""
    return _DIVISOR + node


def error_at(site: str) -> InvalidArgument:
    if site.startswith(_DIVISOR):
        return DivisionByZero(f"Integer division by zero: {site} holds a 0.")
    return InvalidArgument(f"An index is out of range in {site}.")
