"""Jobs for the worker. As a program, this waits for one that says nothing."""

import ctypes
import os
import time

import psutil

from tokenglass.engine import Engine
from tokenglass.engine.job import JobModule


def pid(lab):
    return os.getpid()


def read_null(lab):
    ctypes.cdll.ucrtbase.strlen(ctypes.c_void_p(8))


def abort(lab):
    ctypes.cdll.ucrtbase.abort()


def be_killed(lab):
    psutil.Process().kill()


def say_nothing(lab):
    lab.progress("Started")
    time.sleep(600)


if __name__ == "__main__":
    try:
        with Engine() as engine:
            engine.call(JobModule("windows_jobs").say_nothing, listener=lambda _: print(engine.pid, flush=True))
    except KeyboardInterrupt:
        print("interrupted")
