"""A reranker's and an embedder's ONNX folders in sentence-transformers, against their float models.

python benchmarks/sentence_models.py pairs TEXT > pairs.json     queries and passages, to calibrate on
python benchmarks/sentence_models.py judge OTHER_TEXT            reads the folders reranker/ and embedder/

Judging needs sentence-transformers[onnx], whose Optimum wants transformers 4, so it has an environment of its own.
"""

import argparse
import json
from pathlib import Path

import numpy as np

RERANKER, EMBEDDER = "cross-encoder/ms-marco-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2"
QUERIES, PASSAGES = 40, 6


def pairs_in(text: Path) -> list[tuple[str, str]]:
    """A query is some words from a paragraph. Its passages are that paragraph and the next ones."""
    paragraphs = [line.strip()[:600] for line in text.read_text().splitlines() if len(line) > 300]
    starts = np.linspace(0, len(paragraphs) - PASSAGES, QUERIES).astype(int)
    return [(" ".join(paragraphs[at].split()[12:20]), each) for at in starts for each in paragraphs[at : at + PASSAGES]]


def judge(pairs: list[tuple[str, str]]) -> None:
    from sentence_transformers import CrossEncoder, SentenceTransformer

    loaded = {"backend": "onnx", "model_kwargs": {"provider": "CPUExecutionProvider"}}
    found, expected = CrossEncoder("reranker", **loaded).predict(pairs), CrossEncoder(RERANKER).predict(pairs)
    best = [each.reshape(QUERIES, PASSAGES).argmax(1) for each in (found, expected)]
    gaps = np.abs(found - expected)
    print(
        f"Scores are {np.linalg.norm(gaps) / np.linalg.norm(expected):.2%} off, and at worst {gaps.max():.2f} in a "
        f"range of {np.ptp(expected):.1f}. {np.sum(best[0] == best[1])} of {QUERIES} queries keep their best passage."
    )
    texts = sorted({text for pair in pairs for text in pair})
    cosines = np.sum(
        SentenceTransformer("embedder", **loaded).encode(texts) * SentenceTransformer(EMBEDDER).encode(texts), 1
    )
    print(f"The cosine is {cosines.mean():.4f} on average over {len(texts)} texts, and at worst {cosines.min():.4f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("step", choices=("pairs", "judge"))
    parser.add_argument("text", type=Path)
    arguments = parser.parse_args()
    pairs = pairs_in(arguments.text)
    if arguments.step == "pairs":
        print(json.dumps([{"query": query, "passage": passage} for query, passage in pairs]))
    else:
        judge(pairs)


if __name__ == "__main__":
    main()
