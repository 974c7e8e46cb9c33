"""Gives a GGUF file's logits, in a process of its own: llama.cpp aborts on a file that it cannot run.

python llama_worker.py FILE THREADS MOST_TOKENS

It first writes the size of the vocabulary as a line. Then, for each line of JSON with tokens that it reads, it writes
their logits as float32, one token after another.
"""

import ctypes
import json
import os
import sys

_TOKENS_AT_ONCE = 256


def main(path: str, threads: int, most_tokens: int) -> None:
    out = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing which llama.cpp prints gets among the logits
    import llama_cpp as llama

    llama.llama_backend_init()
    placing = llama.llama_model_default_params()
    placing.n_gpu_layers = 0
    if not (model := llama.llama_model_load_from_file(os.fsencode(path), placing)):
        sys.exit(1)
    settings = llama.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = max(most_tokens, _TOKENS_AT_ONCE), threads, threads
    settings.n_batch = settings.n_ubatch = _TOKENS_AT_ONCE
    if not (context := llama.llama_init_from_model(model, settings)):
        sys.exit(1)
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    batch = llama.llama_batch_init(_TOKENS_AT_ONCE, 0, 1)
    out.write(b"%d\n" % vocabulary)
    out.flush()
    for tokens in map(json.loads, sys.stdin):
        llama.llama_memory_clear(llama.llama_get_memory(context), True)
        for start in range(0, len(tokens), _TOKENS_AT_ONCE):
            part = tokens[start : start + _TOKENS_AT_ONCE]
            batch.n_tokens = len(part)
            for index, token in enumerate(part):
                batch.token[index], batch.pos[index], batch.logits[index] = token, start + index, True
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
            if llama.llama_decode(context, batch):
                sys.exit(1)
            for index in range(len(part)):
                out.write(ctypes.string_at(llama.llama_get_logits_ith(context, index), 4 * vocabulary))
        out.flush()


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
