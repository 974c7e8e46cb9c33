"""One of AutoRound's GGUF files, with its tuning on. `gguf_chart` runs this in a Python that has auto-round.

python autoround_gguf.py MODEL TEXT WINDOWS TYPE OUTPUT
"""

import shutil
import sys
import tempfile
from pathlib import Path

from auto_round import AutoRound
from transformers import AutoTokenizer

LENGTH = 512


def main(model: str, text: str, windows: str, kind: str, output: str) -> None:
    ids = AutoTokenizer.from_pretrained(model)(Path(text).read_text(encoding="utf-8"), return_tensors="pt").input_ids
    samples = list(ids.split(LENGTH, 1)[: int(windows)])
    data = {"dataset": samples, "nsamples": len(samples), "seqlen": LENGTH}
    # Its makers advise the extended algorithm for every GGUF type but those of 3 bits.
    tuner = AutoRound(model, scheme=f"GGUF:{kind}", enable_alg_ext=not kind.startswith("Q3"), device_map="cpu", **data)
    with tempfile.TemporaryDirectory() as folder:
        tuner.quantize_and_save(folder, format=f"gguf:{kind.lower()}")
        [written] = Path(folder).rglob("*.gguf")
        shutil.move(written, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
