"""Logs to $READS each setting that Tokenglass reads, with its value. Copying or listing them all is not reading."""

import json
import os
import sys

from tokenglass.configs.schema import SPECS, Settings

WHOLESALE = ("schema.py", "dataclasses.py", "<string>")
seen = set()


def logged(self, name):
    value = object.__getattribute__(self, name)
    if name in SPECS and not sys._getframe(1).f_code.co_filename.endswith(WHOLESALE) and (name, value) not in seen:
        seen.add((name, value))
        with open(os.environ["READS"], "a") as log:
            log.write(json.dumps([name, value]) + "\n")
    return value


Settings.__getattribute__ = logged
