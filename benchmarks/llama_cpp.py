"""llama.cpp's programs, as the rival and as the judge. They are slow, so every result is kept and made only once."""

import argparse
import json
import re
import resource
import subprocess
from collections.abc import Callable
from pathlib import Path

JUDGE = "llama-perplexity"
WINDOW = ("-c", "512", "-b", "512", "-t", "1")
CALIBRATION_WINDOWS = 32
JUDGED_WINDOWS = {"wikitext": 16, "code": 8}
TIMING_ROUNDS = 5
CODE_START = 20_000  # characters into Python's argparse.py, past its manual


def run(*command: object, statuses: tuple[int, ...] = (0,)) -> tuple[str, float]:
    """What a program printed, and the CPU seconds that it took."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run([str(word) for word in command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output = done.stdout.decode(errors="replace")
    if done.returncode not in statuses:
        raise RuntimeError(f"{command[0]} failed:\n{output[-2000:]}")
    return output, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def times(files: list[Path], prompt: int = 512, generated: int = 128) -> list[tuple[float, float]]:
    """Each file's seconds to read a prompt and to generate, on one thread. They take turns, and the best counts."""

    def timed(file: Path) -> list[float]:
        command = ["llama-bench", "-m", file, "-p", prompt, "-n", generated, "-t", 1, "-r", 1, "-o", "jsonl"]
        return [json.loads(line)["avg_ns"] / 1e9 for line in run(*command)[0].splitlines() if line.startswith("{")]

    rounds = [list(map(timed, files)) for _ in range(TIMING_ROUNDS)]
    return [tuple(map(min, zip(*each, strict=True))) for each in zip(*rounds, strict=True)]


class Bench:
    """One model's folder, which starts with only its F16.gguf."""

    def __init__(self, folder: Path, data: Path) -> None:
        self.folder, self.base = folder, folder / "F16.gguf"
        self.calibration = data / "wikitext2" / "calib.txt"
        self.texts = {"wikitext": data / "wikitext2" / "test.txt", "code": folder / "code.txt"}
        self.texts["code"].write_text(Path(argparse.__file__).read_text()[CODE_START:])

    def once(self, name: str, measure: Callable[[], float]) -> float:
        kept = self.folder / f"{name}.json"
        if not kept.exists():
            kept.write_text(json.dumps(measure()))
        return json.loads(kept.read_text())

    def file(self, name: str) -> Path:
        return self.folder / f"{name}.gguf"

    def preset(self, name: str, *options: str, kind: str = "") -> float:
        """Makes one of llama.cpp's presets, with an importance matrix. Returns the CPU seconds of both steps."""
        imatrix = self.file("imatrix")
        gather = ("llama-imatrix", "-m", self.base, "-f", self.calibration, "-o", imatrix, "--no-ppl", *WINDOW)
        seconds = self.once("imatrix.seconds", lambda: run(*gather, "--chunks", CALIBRATION_WINDOWS)[1])
        quantize = ("llama-quantize", "--imatrix", imatrix, *options, self.base, self.file(name), kind or name, 1)
        return seconds + self.once(f"{name}.seconds", lambda: run(*quantize)[1])

    def kl(self, name: str, text: str, build_9222: Path | None = None) -> float:
        """The mean KL of a file's predictions from the F16 file's. `build_9222` has the programs of another judge."""
        program, key = (build_9222 / JUDGE, f"{text}.9222") if build_9222 else (JUDGE, text)
        judge = (program, *WINDOW, "--kl-divergence-base", self.folder / f"{key}.kld")
        record = (*judge, "-m", self.base, "-f", self.texts[text], "--chunks", JUDGED_WINDOWS[text])

        def measure() -> float:
            self.once(f"{key}.seconds", lambda: run(*record)[1])
            output, _ = run(*judge, "-m", self.file(name), "--kl-divergence")
            return float(re.findall(r"Mean\s+KLD:\s+(\S+)", output)[0])

        return self.once(f"{name}.{key}", measure)
