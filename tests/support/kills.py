"""Killing a writer, before each of its calls or at random times."""

import itertools
import os
import random
import shutil
import signal
import time
from pathlib import Path

from changes import (
    CHANGES,
    debris,
    fresh_copies,
    model_in,
    model_state,
    store_in,
    store_state,
    weights,
    write_again,
)
from disk_calls import CHANGING, become, before_call, single_threaded
from forks import Child, Died, forked, memory_folder

import pytree_nb as pt


def _act_until(number, change, folder, format):
    before_call(number, CHANGING, lambda _: os.kill(os.getpid(), signal.SIGKILL))
    change.act(folder, format)


def kill_at_each_call(name, format, system):
    """Gives the state after each kill, the state after a whole run, and the lasting debris."""
    change, states, left = CHANGES[name], [], set()
    become(system)
    single_threaded()
    with memory_folder() as parent:
        for number, folder in enumerate(fresh_copies(change, format, parent)):
            try:
                forked(_act_until, number, change, folder, format)
                return states, change.look(folder, format), sorted(left)
            except Died as death:
                assert death.signal == signal.SIGKILL
            states.append(change.look(folder, format))
            write_again(change, folder, format, states[-1])
            left.update(debris(folder))


def _write_for_ever(folder, format, in_store, size, first, receipts):
    for version in itertools.count(first):
        if in_store:
            store_in(folder, format, keep_last=2).save(weights(version, size), version)
        else:
            pt.save(weights(version, size), model_in(folder, format), overwrite=True)
        os.write(receipts, b".")


def kill_at_random(parent, format, in_store, system, count, size):
    """Kill a loop of saves `count` times. Gives what was lost, and how many kills left debris."""
    become(system)
    chance, folder = random.Random(f"{format} {in_store} {system}"), Path(parent, "kills")
    lost, cut_short, version = [], 0, 0
    for _ in range(count):
        reading, writing = os.pipe()
        child = Child(_write_for_ever, folder, format, in_store, size, version + 1, writing)
        os.close(writing)
        with open(reading, "rb", buffering=0) as receipts:
            start = time.perf_counter()
            first = receipts.read(1)
            time.sleep(chance.uniform(0, 1) * (time.perf_counter() - start))
            child.kill()
            try:
                child.result()
            except Died as death:
                assert death.signal == signal.SIGKILL
            promised = version + len(first + receipts.read())
        cut_short += bool(debris(folder))
        try:
            if in_store:
                steps = store_state(folder, format)
                version = max(steps)
                assert steps == {step: step for step in steps}
                assert version == 1 or version - 1 in steps, "retention took too much"
            else:
                version = model_state(folder, format)
            assert version in (promised, promised + 1), f"found {version}, promised {promised}"
        except Exception as error:
            lost.append(repr(error))
            shutil.rmtree(folder)
            version = 0
    return lost, cut_short
