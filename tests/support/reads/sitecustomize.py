"""Logs to $READS each setting that Tokenglass reads, with its value. Copying or listing them all is not reading."""

import json
import os
import sys

from tokenglass.configs.schema import SPECS, Settings

# Code in these files copies or lists every setting. "<string>" holds the methods that `dataclass` generates.
WHOLESALE_READERS = ("schema.py", "dataclasses.py", "<string>")
logged_reads = set()


def log_once(name, value):
    if (name, value) in logged_reads:
        return
    logged_reads.add((name, value))
    with open(os.environ["READS"], "a") as log:
        log.write(json.dumps([name, value]) + "\n")


def get_and_log(self, name):
    value = object.__getattribute__(self, name)
    if name in SPECS:
        caller_file = sys._getframe(1).f_code.co_filename
        if not caller_file.endswith(WHOLESALE_READERS):
            log_once(name, value)
    return value


Settings.__getattribute__ = get_and_log
