"""Every test family in every scheme: how far the logits of a folder that transformers loads are from ours.

Run it from the checkout, as `python -m benchmarks.served_folders [FAMILY ...]`.
"""

import sys
import tempfile
from pathlib import Path

from tests.writers.served import MODELS, errors

SCHEMES = ("w4a16", "asymmetric", "mixed", "w8a8", "fp8", "fp8-block", "nvfp4", "nvfp4-w4a4", "mxfp4", "kv")


def error_of(family: str, scheme: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        try:
            return f"{errors(family, scheme, Path(folder))[0]:.0e}"
        except AttributeError:  # the model's own code looks for a weight that is packed
            return "does not load"
        except AssertionError as error:
            if "_scale" not in str(error):
                raise
            return "ignores scales"


def main() -> None:
    print(f"| Family | {' | '.join(SCHEMES)} |")
    for family in sys.argv[1:] or MODELS:
        print(f"| {family} | {' | '.join(error_of(family, scheme) for scheme in SCHEMES)} |", flush=True)


if __name__ == "__main__":
    main()
