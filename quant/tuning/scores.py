"""Keeps every measurement on disk, so that another budget reuses it and an interrupted run resumes."""

import json
import os
import warnings
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..execution.ranks import gathered, rank
from ..plans.specs import InputSpec, WeightSpec

FORMAT = "quantplan-scores/3"


@dataclass(frozen=True)
class LayerScores:
    reached: bool  # by the data
    damages: dict[str, float]  # by the keys below. A setting's damage is the sum of its weight's and its input's.
    needs_trial: bool = False  # its gradient does not tell, so its scores are, or are to be, scaled by trials


def weight_key(spec: WeightSpec, balance: float) -> str:
    return f"weight {spec}" + (f", balance {balance}" if balance else "")


def input_key(spec: InputSpec) -> str:
    return f"input {spec}, {spec.observer}, {spec.balance}"


def kernel_key(block: int) -> str:
    return f"input rounded by the kernel, in blocks of {block}"


class Scores:
    """Lines of JSON, each after its checksum, in a file named after all that they depend on. Rank 0 owns the file."""

    def __init__(self, folder: Path | None, subject: str) -> None:
        self._path = folder / f"{subject}.jsonl" if folder is not None and rank() == 0 else None
        self.layers: dict[str, LayerScores] = {}
        self.plans: dict[str, float] = {}  # the damage of whole plans, by a digest of each
        self.metric = self.why = ""
        for entry in gathered(self._read)[0]:
            self._take(entry)

    def add(self, layers: dict[str, LayerScores]) -> None:
        self._write({"layers": {name: asdict(scores) for name, scores in layers.items()}})

    def add_plan(self, key: str, damage: float) -> None:
        self._write({"plans": {key: damage}})

    def set_metric(self, name: str, why: str) -> None:
        self._write({"metric": [name, why]})

    def _take(self, entry: dict[str, Any]) -> None:
        for name, given in entry.get("layers", {}).items():
            earlier = self.layers[name].damages if name in self.layers else {}
            self.layers[name] = LayerScores(**given | {"damages": earlier | given["damages"]})
        self.plans |= entry.get("plans", {})
        self.metric, self.why = entry.get("metric", (self.metric, self.why))

    def _write(self, entry: dict[str, Any]) -> None:
        self._take(entry)
        if self._path is None:
            return
        text = json.dumps(entry).encode()
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with open(self._path, "ab") as file:
                file.write(b"\n%08x %b" % (zlib.crc32(text), text))  # the break comes first, after any torn line
        except OSError as error:
            warnings.warn(f"Cannot keep the scores in {self._path.parent}: {error.strerror}.", stacklevel=2)
            self._path = None

    def _read(self) -> list[dict[str, Any]]:
        """What a torn or edited line held is measured again."""
        if not (self._path and os.path.isfile(self._path) and os.access(self._path, os.R_OK)):
            return []
        lines = (line.partition(b" ") for line in self._path.read_bytes().splitlines())
        return [json.loads(text) for checksum, _, text in lines if text and checksum == b"%08x" % zlib.crc32(text)]
