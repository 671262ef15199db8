"""Prints the logits after a prompt with images, as llama.cpp's own helper computes them.

    python helper_logits.py MODEL PROJECTOR IMAGE TEXT

Each <__media__> in TEXT stands for IMAGE.
"""

import ctypes
import json
import sys

from llama_cpp import llama_cpp as llama
from llama_cpp import mtmd_cpp as mtmd

MEDIA_MARKER = b"<__media__>"


def tokenize(projector, prompt, image_file):
    """Cuts the prompt into chunks of text and of images."""
    is_placeholder = False
    bitmap = mtmd.mtmd_helper_bitmap_init_from_file(projector, image_file, is_placeholder)
    image_count = prompt.count(MEDIA_MARKER)
    bitmaps = (ctypes.c_void_p * image_count)()
    for index in range(image_count):
        bitmaps[index] = bitmap

    text = mtmd.mtmd_input_text(prompt, len(prompt), add_special=False, parse_special=True)
    chunks = mtmd.mtmd_input_chunks_init()
    status = mtmd.mtmd_tokenize(projector, chunks, ctypes.byref(text), bitmaps, image_count)
    assert status == 0
    return chunks


def evaluate(projector, context, chunks):
    """Runs the chunks through the model, and keeps the logits of the last token."""
    start = 0
    sequence = 0
    batch_size = 512
    wants_last_logits = True
    end = llama.llama_pos()
    status = mtmd.mtmd_helper_eval_chunks(
        projector, context, chunks, start, sequence, batch_size, wants_last_logits, ctypes.byref(end)
    )
    assert status == 0


def main():
    model_file, projector_file, image_file, prompt = map(str.encode, sys.argv[1:])
    model = llama.llama_model_load_from_file(model_file, llama.llama_model_default_params())
    params = llama.llama_context_default_params()
    params.n_threads = 1
    params.n_threads_batch = 1
    context = llama.llama_init_from_model(model, params)
    projector = mtmd.mtmd_init_from_file(projector_file, model, mtmd.mtmd_context_params_default())

    chunks = tokenize(projector, prompt, image_file)
    evaluate(projector, context, chunks)
    vocabulary_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    logits = llama.llama_get_logits_ith(context, -1)[:vocabulary_size]
    print(json.dumps(logits))


if __name__ == "__main__":
    main()
