"""The limit that speed.py measures against: llama.cpp with nothing around it."""

import ctypes
import time

import llama_cpp

from tokenglass.engine.native import hardware  # which also keeps llama.cpp's log off the screen
from tokenglass.engine.system.machine import usable_cores


def default_sampler_chain():
    """Builds the chain that llama.cpp samples with by default, under a fixed seed."""
    min_keep = 1
    seed = 1
    samplers = (
        llama_cpp.llama_sampler_init_top_k(40),
        llama_cpp.llama_sampler_init_top_p(0.95, min_keep),
        llama_cpp.llama_sampler_init_min_p(0.05, min_keep),
        llama_cpp.llama_sampler_init_temp(0.8),
        llama_cpp.llama_sampler_init_dist(seed),
    )
    chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
    for sampler in samplers:
        llama_cpp.llama_sampler_chain_add(chain, sampler)
    return chain


class BareLoop:
    """Calls llama_decode in a loop, with llama.cpp's defaults and no sampler, text or record.

    The rates are measured on the very tokens that Tokenglass ran.
    """

    def __init__(self, path, devices=()):
        model_params = llama_cpp.llama_model_default_params()
        device_array = hardware.device_array(devices)
        if devices:
            model_params.devices = ctypes.cast(device_array, ctypes.c_void_p)
        self.model = llama_cpp.llama_model_load_from_file(path.encode(), model_params)
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = 4096
        params.n_threads = usable_cores()
        params.n_threads_batch = usable_cores()
        self.context = llama_cpp.llama_init_from_model(self.model, params)

    def close(self):
        llama_cpp.llama_free(self.context)
        llama_cpp.llama_model_free(self.model)

    def _clear_cache(self):
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), True)

    def _decode(self, tokens):
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        status = llama_cpp.llama_decode(self.context, llama_cpp.llama_batch_get_one(array, len(tokens)))
        assert status == 0
        llama_cpp.llama_synchronize(self.context)

    def prefill_rate(self, prompt_ids):
        """The tokens per second of a prefill into an empty cache."""
        self._clear_cache()
        start = time.perf_counter()
        self._decode(prompt_ids)
        return len(prompt_ids) / (time.perf_counter() - start)

    def decode_rate(self, prompt_ids, reply_ids):
        """The tokens per second of a reply, after its prompt has been prefilled."""
        self._clear_cache()
        self._decode(prompt_ids)
        decoded_ids = reply_ids[:-1]  # a reply's last token is sampled, but never decoded
        start = time.perf_counter()
        for token in decoded_ids:
            self._decode([token])
        return len(decoded_ids) / (time.perf_counter() - start)

    def sampling_ms(self, count):
        """The mean time that llama.cpp's default chain takes to draw a token, over `count` tokens."""
        chain = default_sampler_chain()
        self._clear_cache()
        seconds = 0
        token = 1
        for _ in range(count):
            self._decode([token])
            start = time.perf_counter()
            token = llama_cpp.llama_sampler_sample(chain, self.context, -1)
            seconds += time.perf_counter() - start
        return 1000 * seconds / count
