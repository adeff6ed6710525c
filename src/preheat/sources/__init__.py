"""The bytes that a model comes as: a file and its external data, or a bundle."""

from preheat.sources.source import (
    BUNDLE_SUFFIX,
    Source,
    TrustedBundle,
    external_files,
    is_bundle_name,
)

__all__ = ["BUNDLE_SUFFIX", "Source", "TrustedBundle", "external_files", "is_bundle_name"]
