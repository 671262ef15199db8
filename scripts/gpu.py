"""Checks a backend on generated models, times it against a bare loop, and prints the row for docs/offload.md.

`make gpu` builds for the machine's GPU, and then runs this. Other arguments go to pytest.
"""

import argparse
import os
import platform
import statistics
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from pairs import interleaved, temporary_home

from tokenglass.engine import Engine, EngineError, Settings
from tokenglass.engine.worker.handles import jobs

TESTS = Path(__file__).parents[1] / "tests"
sys.path.insert(0, str(TESTS))
from support import rpc, small  # noqa: E402

PAIRS = 9
MOST_REPLY_TOKENS = 128
REPLY_SECONDS = 1.5  # a slow device gets a shorter reply
FEWEST_REPLY_TOKENS = 4


class Outcomes:
    """A plugin for pytest that notes which checks ran and which failed."""

    def __init__(self):
        self.passed = {}

    def pytest_runtest_logreport(self, report):
        name = report.nodeid.partition("::test_")[2].partition("[")[0].replace("_", " ")
        self.passed[name] = self.passed.get(name, True) and report.passed

    def __str__(self):
        failed = [name for name, passed in self.passed.items() if not passed]
        count = f"{len(self.passed) - len(failed)} of {len(self.passed)}"
        return f"{count}; failed: {', '.join(failed)}" if failed else count


def speed(model, our_server, bare_server):
    """Decoding with everything recorded, as a share of a bare llama_decode loop on the same tokens."""
    from bare_loop import BareLoop  # which loads llama.cpp, and so must wait for a worker to show that it loads

    from tokenglass.engine.native import hardware

    bare = BareLoop(model, hardware.offload_devices(Settings(rpc=bare_server)))
    with Engine(model=model, rpc=our_server, seed=1, ignore_eos=True, stop_loops=False, draft="off") as engine:
        rate = engine.chat("Hello", max_tokens=FEWEST_REPLY_TOKENS).tokens_per_second
        tokens = int(min(MOST_REPLY_TOKENS, max(FEWEST_REPLY_TOKENS, rate * REPLY_SECONDS)))
        reply = engine.chat("Hello", max_tokens=tokens)
        bare.decode_rate(reply.prompt.ids, reply.ids)  # a device compiles its kernels on first use
        pairs = interleaved(
            PAIRS,
            lambda _: engine.chat("Hello", max_tokens=tokens).tokens_per_second,
            lambda _: bare.decode_rate(reply.prompt.ids, reply.ids),
        )
    bare.close()
    ratio = statistics.median(ours / theirs for ours, theirs in pairs)
    return f"{ratio:.2f} of {statistics.median(theirs for _, theirs in pairs):,.0f} tokens/s"


def devices_in_use(model, server):
    """Those that a model goes to by default. A worker is asked, since an RPC server takes one client at a time."""
    with Engine(model=model, rpc=server) as engine:
        offered = engine.call(jobs.devices, server)["devices"]
        used = {memory.device for memory in engine.load().memory[1:]}
    return [device for device in offered if device["name"] in used]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loopback", action="store_true", help="check the RPC backend, on servers of this machine")
    options, for_pytest = parser.parse_known_args()
    with ExitStack() as stack:
        stack.enter_context(temporary_home())
        servers = [stack.enter_context(rpc.server())[0] if options.loopback else None for _ in range(2)]
        model = small.write(Path(os.environ["TOKENGLASS_HOME"], "small.gguf"))
        devices = devices_in_use(model, servers[0])
        if not devices:
            sys.exit("This build finds no GPU: see `tokenglass devices`. ARGS=--loopback checks RPC instead.")
        if options.loopback:
            os.environ["GPU_CHECK_RPC"] = servers[0]
        outcomes = Outcomes()
        status = pytest.main([str(TESTS / "gpu"), "--timeout", "300", *for_pytest], plugins=[outcomes])
        try:
            timing = speed(model, *servers)
        except EngineError as error:
            print(f"It could not be timed: {error}")
            timing = "failed"
            status = status or 1

    backends = ", ".join(dict.fromkeys(device["backend"] for device in devices))
    names = "The CPU, over loopback" if options.loopback else ", ".join(device["description"] for device in devices)
    print("\n| Backend | Device | System | Checks passed | Decode, against the bare loop |\n|---|---|---|---|---|")
    print(f"| {backends} | {names} | {platform.system()} {platform.machine()} | {outcomes} | {timing} |")
    sys.exit(status)


if __name__ == "__main__":
    try:
        main()
    except EngineError as failure:
        sys.exit(str(failure))
