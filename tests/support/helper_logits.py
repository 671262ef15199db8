"""The logits after TEXT, where <__media__> is IMAGE, by llama.cpp's own helper: MODEL PROJECTOR IMAGE TEXT."""

import ctypes
import json
import sys

from llama_cpp import llama_cpp as llama
from llama_cpp import mtmd_cpp as mtmd

file, projector, image, prompt = map(str.encode, sys.argv[1:])
model = llama.llama_model_load_from_file(file, llama.llama_model_default_params())
params = llama.llama_context_default_params()
params.n_threads = params.n_threads_batch = 1
context = llama.llama_init_from_model(model, params)
eyes = mtmd.mtmd_init_from_file(projector, model, mtmd.mtmd_context_params_default())
bitmap, chunks = mtmd.mtmd_helper_bitmap_init_from_file(eyes, image, False), mtmd.mtmd_input_chunks_init()
text, count = mtmd.mtmd_input_text(prompt, len(prompt), False, True), prompt.count(b"<__media__>")
assert not mtmd.mtmd_tokenize(eyes, chunks, ctypes.byref(text), (ctypes.c_void_p * count)(*[bitmap] * count), count)
assert not mtmd.mtmd_helper_eval_chunks(eyes, context, chunks, 0, 0, 512, True, ctypes.byref(llama.llama_pos()))
size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
print(json.dumps(llama.llama_get_logits_ith(context, -1)[:size]))
