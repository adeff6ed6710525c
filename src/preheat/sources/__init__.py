"""Where a model's bytes come from: a file and its external data, a bundle, or the Hub."""

from preheat.sources.source import (
    BUNDLE_SUFFIX,
    ModelSource,
    TrustedBundle,
    external_files,
    is_bundle_name,
)

__all__ = ["BUNDLE_SUFFIX", "ModelSource", "TrustedBundle", "external_files", "is_bundle_name"]
