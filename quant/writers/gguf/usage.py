"""The commands that run a GGUF file."""

import re
import shlex
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Literal

from ..writer import Usage

Task = Literal["generate", "embed", "rank"]

_PROGRAMS = {
    "generate": ("llama-cli", "llama-server"),
    "embed": ("llama-server --embeddings",),
    "rank": ("llama-server --reranking",),
}


def usage(parts: Sequence[str], projector: str | None, task: Task) -> list[Usage]:
    """Names start with `./` or a folder, so that none is taken for an option."""
    model = ["-m", parts[0], *(["--mmproj", projector] if projector else [])]
    llama_cpp = Usage("llama.cpp", "sh", "\n".join(f"{program} {shlex.join(model)}" for program in _PROGRAMS[task]))
    if task == "rank":  # ollama has no command for that
        return [llama_cpp]
    whole = parts[0] if len(parts) == 1 else "./merged.gguf"  # ollama reads no split file
    ollama = [shlex.join(["llama-gguf-split", "--merge", parts[0], whole])] if len(parts) > 1 else []
    name = "-".join(re.findall(r"[a-z0-9]+(?:\.[0-9][a-z0-9]*)*", PurePosixPath(parts[0]).stem.lower())) or "model"
    lines = [f"FROM {each}" for each in (whole, projector) if each]
    ollama += [
        f"printf '%s\\n' {shlex.join(lines)} > Modelfile",
        f"ollama create {name[:80]} -f Modelfile",
        f"ollama run {name[:80]}" + (" 'Some text'" if task == "embed" else ""),
    ]
    return [llama_cpp, Usage("ollama", "sh", "\n".join(ollama))]
