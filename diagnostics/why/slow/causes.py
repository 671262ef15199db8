"""The causes of slowness, by the names that `cause` has in the JSON. Each is written once, for any reply."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from tokenglass.configs import MIB, size
from tokenglass.diagnostics.bench.pace import PREFILL, Changes
from tokenglass.diagnostics.bench.tuner.knobs import USUAL_MICRO_BATCH, thread_counts
from tokenglass.diagnostics.why.slow.inquiry import Inquiry
from tokenglass.diagnostics.why.slow.rulings import (
    Blamed,
    Minor,
    RuledOut,
    Ruling,
    Suspected,
    by_trial,
    counted,
    strongest,
)
from tokenglass.diagnostics.why.slow.subject import CannotTry, SlowReply
from tokenglass.engine.errors import CannotLoad, OutOfMemory
from tokenglass.engine.system.builds import reinstall_command
from tokenglass.engine.system.gpus import gpus_present
from tokenglass.engine.system.load import free_cpus
from tokenglass.engine.system.machine import allowed_cpus, usable_cores

_LEAST_GAIN_BY_NOW = 1.3  # the two are not interleaved, and a shared machine has slow spells
_LEAST_BUILD_GAIN = 1.3  # the two runtimes differ in more than their build
_LEAST_PAGED_BYTES = MIB // 4  # for each step
_CROWDED_SHARE = 0.75  # with no more than this share of the threads on a free CPU, the load needs no trial
_THREAD_COUNTS_TRIED = 2
_LEAST_CPU_SHARE = 0.1  # of the model, for its part on the CPU to matter
_CPU_SLOWNESS = 1.5  # how many times as slow as the device the CPU must be
_POOR_ACCEPTANCE = 0.5  # of drafted tokens

# What is measured and not tried ranks as a trial with this gain. Paging slows all else, and a build is the last resort.
_MEASURED_RANK = 1.5
_PAGING_RANK = math.inf
_BUILD_RANK = 1.0


def contention(inquiry: Inquiry) -> Ruling:
    reply = inquiry.reply
    if not reply.is_on_this_machine:
        raise CannotTry("The load on the server's machine is not in sight.")
    load_then = reply.recording.done.other_load if reply.recording.done else None
    if inquiry.is_crowded:
        return _present_load(inquiry, load_then)
    if load_then is None:
        return RuledOut("Other programs leave it the CPUs that it can use now.")
    if not inquiry.crowds(load_then):
        return RuledOut("Other programs left it the CPUs that it can use, during the reply and now.")
    lead = f"During the reply, other programs kept {load_then:.1f} of {len(allowed_cpus())} CPUs busy."
    if not inquiry.gain_by_now.reaches(_LEAST_GAIN_BY_NOW):
        return Minor(f"{lead} Without them it is not clearly faster (×{inquiry.gain_by_now.ratio:.2f}).")
    sentence = f"{lead} Now that they do not, the same set-up is {inquiry.gain_by_now}."
    return Blamed(sentence, "Nothing needs to change: that load is gone.", inquiry.gain_by_now.ratio)


def _present_load(inquiry: Inquiry, load_then: float | None) -> Ruling:
    """It cannot be taken away, but fewer threads can step aside from it."""
    reply = inquiry.reply
    load = inquiry.load
    names = f" (most of all {load.busiest})" if load.busiest else ""
    lead = f"Other work keeps {load.cpus:.1f} of {len(allowed_cpus())} CPUs busy{names}."
    if load_then is None:
        came_later = inquiry.gain_by_now.ratio < 1 / _LEAST_GAIN_BY_NOW
    else:
        came_later = not inquiry.crowds(load_then)
    if came_later:
        return Minor(f"{lead} The reply was not crowded like this, but these trials are.")

    free = free_cpus(load.cpus)
    if 0 < free < (reply.threads or 0):
        changes = _thread_changes(reply, free)
        with suppress(CannotTry):
            trial = reply.try_changes(changes)
            ruling = by_trial(trial, lead, f"Stop it, or use {trial.change} while it runs.", changes)
            if isinstance(ruling, Blamed):
                return replace(ruling, rank=max(ruling.rank, _MEASURED_RANK))
    if free > _CROWDED_SHARE * inquiry.wanted_cpus or not reply.runs_on_cpu():
        return Suspected(f"{lead} No trial can take that away.", "Run this again when the machine is idle.")
    sentence = f"{lead} That leaves {free} for a model that would use {inquiry.wanted_cpus}. No trial can take it away."
    return Blamed(sentence, "Stop it, or lower its priority with `nice`.", _MEASURED_RANK)


def _thread_changes(reply: SlowReply, count: int) -> Changes:
    if reply.threads_batch == reply.threads:
        return {"threads": count}
    return {"threads": count, "threads_batch": None}


def threads(inquiry: Inquiry) -> Ruling:
    reply = inquiry.reply
    if not reply.threads or not reply.is_on_this_machine:
        raise CannotTry("The server's threads or its cores are not in sight.")
    cores = usable_cores()
    in_use = {reply.threads, reply.threads_batch or reply.threads}
    if max(in_use) > cores:
        counts = [cores]
    elif inquiry.is_crowded:
        raise CannotTry("Other load would decide the trial.")
    else:
        counts = [count for count in thread_counts()[:_THREAD_COUNTS_TRIED] if {count} != in_use]
    if not counts:
        return RuledOut("It has one thread, and this machine has one core for it.")

    verb = "runs" if reply.threads_are_known else "was given no number, and so probably runs"
    for_prompts = f", and {reply.threads_batch} for a prompt" if len(in_use) > 1 else ""
    lead = f"It {verb} {counted(reply.threads, 'thread')} on {counted(cores, 'core')}{for_prompts}."
    all_changes = [_thread_changes(reply, count) for count in counts]
    ruling = strongest([by_trial(reply.try_changes(changes), lead, changes=changes) for changes in all_changes])
    if isinstance(ruling, Blamed) and not reply.threads_are_known and reply.timer().stands_in:
        return Suspected(ruling.sentence, "With its command in --launch, this is tried on the server itself.")
    return ruling


def memory(inquiry: Inquiry) -> Ruling:
    inquiry.reply.log.doing("Looking for paging")
    paged = inquiry.reply.paged_bytes()
    if paged < _LEAST_PAGED_BYTES:
        return RuledOut("Decoding reads no weights from disk now.")
    sentence = f"The model does not stay in memory: each token reads {size(paged)} from disk."
    return Blamed(sentence, "Close other programs, or use a smaller file or context.", _PAGING_RANK)


def batch(inquiry: Inquiry) -> Ruling:
    reply = inquiry.reply
    if reply.ubatch is None:
        raise CannotTry("The server does not tell its micro-batch.")
    if reply.ubatch >= min(USUAL_MICRO_BATCH, reply.new_tokens or USUAL_MICRO_BATCH):
        return RuledOut(f"The micro-batch of {reply.ubatch} is the usual one, or holds the whole prompt.")
    changes = {"ubatch": USUAL_MICRO_BATCH}
    if reply.batch and reply.batch < USUAL_MICRO_BATCH:
        changes["batch"] = USUAL_MICRO_BATCH
    return by_trial(reply.try_changes(changes, (PREFILL,)), f"The micro-batch is {reply.ubatch}.", changes=changes)


def cache(inquiry: Inquiry) -> Ruling:
    reply = inquiry.reply
    reply.log.doing("Looking at the cache")
    miss = reply.cache_miss()
    if not miss:
        return RuledOut("Nothing shows that it prefilled what an earlier request had.")
    if miss.doubt:
        return Suspected(f"{miss.sentence} {miss.doubt}", "Send both again, and run this on the server's machine.")
    new_tokens = reply.new_tokens or 1
    spent = reply.speed.time
    if miss.tokens and spent.prefill_ms:
        spent.cache_miss_ms = round(spent.prefill_ms * min(1, miss.tokens / new_tokens), 3)
    most_gain = new_tokens / max(1, new_tokens - miss.tokens)  # no cache can serve the rest
    return by_trial(reply.run_trial(miss.rerun, most_gain), miss.sentence, miss.advice)


def offload(inquiry: Inquiry) -> Ruling:
    reply = inquiry.reply
    share = reply.device_share
    lead = "Its layers are not where they run best." if share is None else f"{share:.0%} of the model is on a device."
    rulings: list[Ruling] = []
    for changes in reply.placements():
        with suppress(CannotLoad, OutOfMemory):  # a placement that does not fit is no way out
            rulings.append(by_trial(reply.try_changes(changes), lead, changes=changes))
    if share and 1 - share >= _LEAST_CPU_SHARE and not any(isinstance(ruling, Blamed) for ruling in rulings):
        rulings.append(_part_left_on_cpu(reply, share))
    if rulings:
        return strongest(rulings)
    if share:
        return RuledOut(lead)
    if share is None:
        raise CannotTry("The server does not tell where its layers are.")
    if not reply.is_on_this_machine:
        raise CannotTry("None of the model is on a GPU. Whether the server's machine has one is not in sight.")
    if gpus_present():
        sentence = f"None of the model is on this machine's {' or '.join(gpus_present())} GPU."
        return Suspected(sentence, "See whether the build can use it: `tokenglass devices`, or the server's log.")
    return RuledOut("This machine shows no GPU, and no other device is in use.")


def _part_left_on_cpu(reply: SlowReply, device_share: float) -> Ruling:
    advice = "Use a smaller file, context or cache type, so that all of it fits on the device."
    profile = reply.profile()
    if not profile:
        return Blamed(
            f"The server says that only {device_share:.0%} of the model is on the GPU.", advice, _MEASURED_RANK
        )
    cpu_share = 1 - device_share
    cpu_time = profile.by_device.get("CPU", 0) / sum(profile.by_device.values())
    device_time = 1 - cpu_time
    sentence = f"{cpu_share:.0%} of the model is on the CPU, and takes {cpu_time:.0%} of the time."
    if cpu_time / cpu_share < _CPU_SLOWNESS * device_time / device_share:
        return RuledOut(sentence)
    return Blamed(sentence, advice, _MEASURED_RANK)


def draft(inquiry: Inquiry) -> Ruling:
    reply = inquiry.reply
    done = reply.recording.done
    lead = f"It accepted {done.accepted} of {done.drafted} drafted tokens." if done else "It drafts."
    try:
        reruns = reply.without_drafts()
    except CannotTry as reason:
        if done and done.accepted < _POOR_ACCEPTANCE * done.drafted:
            return Suspected(lead, str(reason))
        raise
    if not reruns:
        return RuledOut("Nothing was drafted.")
    return strongest([by_trial(reply.run_trial(rerun), lead, changes=rerun.changes) for rerun in reruns])


def build(inquiry: Inquiry) -> Ruling:
    reply = inquiry.reply
    if reply.device_share == 1:
        return RuledOut("The CPU does not run the model.")
    missing = reply.missing_instructions()
    if missing == []:
        return RuledOut("The build has this CPU's vector instructions.")
    lead = "The server itself is slow."
    advice = "Its log lists the vector instructions that it was built with, and --launch reads that. Try another build."
    if missing:
        lead = f"Its build lacks {' and '.join(missing)}, which this CPU has."
        advice = "Build it on this machine, or get a build for this CPU."
    if missing and not reply.recording.remote:
        return Suspected(lead, f"Build it on this machine, and compare: {reinstall_command()}")
    if inquiry.is_crowded:
        raise CannotTry("Other load would decide the trial.")
    ruling = by_trial(reply.run_trial(reply.with_another_build()), lead, advice, least=_LEAST_BUILD_GAIN)
    if isinstance(ruling, Blamed):
        return replace(ruling, rank=_BUILD_RANK)
    if isinstance(ruling, RuledOut) and missing:
        return Minor(f"{lead} {ruling.sentence}")
    if isinstance(ruling, RuledOut) and (reply.threads or 0) > usable_cores():
        raise CannotTry("Its threads, which are too many, slow any build.")
    return ruling


CAUSES: dict[str, Callable[[Inquiry], Ruling]] = {
    cause.__name__: cause for cause in (contention, threads, memory, batch, cache, offload, draft, build)
}
