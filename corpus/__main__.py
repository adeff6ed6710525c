"""Build real ONNX models and their inputs. Cases that exist are kept."""

import argparse

from corpus.cases import CASES, fetch

parser = argparse.ArgumentParser(prog="python -m corpus", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(CASES)}")
names = parser.parse_args().names
if unknown := [name for name in names if name not in CASES]:
    parser.error(f"unknown case: {', '.join(unknown)}")
for name in names or CASES:
    print(fetch(name), flush=True)
