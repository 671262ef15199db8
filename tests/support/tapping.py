"""A tap in this process."""

import json
from contextlib import contextmanager
from functools import partial
from queue import Queue

from tokenglass.diagnostics.tap import recorder
from tokenglass.diagnostics.tap.capture import Capture
from tokenglass.diagnostics.tap.tap import Tap
from tokenglass.engine import Settings


@contextmanager
def tapped(url):
    """Runs a tap in front of `url`. It has `next()`, which waits for the summary of the next exchange."""
    finished = Queue()
    with Tap(Settings(url=url), port=0, listener=finished.put) as tap:
        tap.finished = finished
        tap.next = partial(finished.get, timeout=60)
        yield tap


def recorded(reply, request=None, url="http://127.0.0.1:1"):
    """The summary of an exchange, as the tap's recorder makes it. `reply` is one of support/apis.py."""
    capture = Capture(reply.path, [], [], limit=1 << 25, status=200)
    capture.add_request_bytes(json.dumps(request or reply.request).encode())
    for write in reply.wire():
        capture.add_response_bytes(write)
    return recorder.record_capture(capture, Settings(url=url))


def faults(summary):
    """The kind and the field of each finding."""
    return [(finding["kind"], finding["field"]) for finding in summary.findings]
