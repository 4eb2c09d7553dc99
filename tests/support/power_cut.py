"""A model of a power cut, fed with the calls that a real change makes.

A write survives for certain only once its file was synced. A new, deleted or renamed name does
once a folder that it touches was synced. Of all else, any part may survive: we try none, all,
each one alone, all but each one, and some random parts. A rename survives whole or not at all.
"""

import os
import random
import shutil
from pathlib import Path

from changes import CHANGES, fresh_copies
from disk_calls import CHANGING, SYNCING, become, intercept
from forks import forked, memory_folder


class Recorder:
    """A disk is a dict from each node's number to its bytes, or to a dict of names and numbers.

    Attributes:
        events: `("sync", node or None for all)`, or `("change", edits)`. An edit is
            `(folder, name, node or None)`, `(file, offset, bytes)` or `(file, size, None)`.
    """

    def __init__(self, root):
        self.disk, self.events, self._nodes = {}, [], {}
        self._scan(Path(root))

    def _add(self, info, content):
        number = self._nodes[info.st_ino] = len(self.disk)
        self.disk[number] = content
        return number

    def _scan(self, path):
        if path.stat().st_ino in self._nodes:
            return self._nodes[path.stat().st_ino]
        number = self._add(path.stat(), {} if path.is_dir() else path.read_bytes())
        for child in path.iterdir() if path.is_dir() else ():
            self.disk[number][child.name] = self._scan(child)
        return number

    def _entry(self, path, dir_fd=None):
        """A path's folder, its name there, and the node that it leads to."""
        folder, name = os.path.split(os.fsdecode(path))
        inside = self._nodes[os.stat(folder or ".", dir_fd=dir_fd).st_ino]
        try:
            return inside, name, self._nodes[os.lstat(path, dir_fd=dir_fd).st_ino]
        except FileNotFoundError:
            return inside, name, None

    def __call__(self, name, function, args, options):
        if name not in CHANGING | SYNCING or name == "chmod":
            return function(*args, **options)
        if name in ("pwrite", "write", "ftruncate", "fsync", "syncfs"):
            return self._on_file(name, function, args)
        paths = (args[1], args[3]) if name == "renameat2" else args[:2]
        two = name in ("rename", "replace", "renameat2", "link")
        before = [self._entry(path, options.get("dir_fd")) for path in paths[: 1 + two]]
        result = function(*args, **options)
        (folder, entry, node), other = before[0], before[-1]
        if name in ("create", "mkdir"):
            if node is not None:
                return result
            edits = [(folder, entry, self._add(os.stat(args[0]), {} if name == "mkdir" else b""))]
        elif not two:
            edits = [(folder, entry, None)]
        elif name == "link":
            edits = [(*other[:2], node)]
        else:
            exchanged = name == "renameat2" and args[4] == 2
            edits = [(folder, entry, other[2] if exchanged else None), (*other[:2], node)]
        self.events.append(("change", edits))
        return result

    def _on_file(self, name, function, args):
        node = self._nodes[os.fstat(args[0]).st_ino]
        at = os.lseek(args[0], 0, os.SEEK_CUR) if name == "write" else args[-1]
        result = function(*args)
        if name in SYNCING:
            self.events.append(("sync", node if name == "fsync" else None))
        else:
            data = None if name == "ftruncate" else bytes(args[1])[:result]
            self.events.append(("change", [(node, at, data)]))
        return result


def _visible(disk, changes):
    """Each path with its bytes, or None for a folder. Readers never look in temporary folders."""
    disk = {n: dict(x) if isinstance(x, dict) else x for n, x in disk.items()}
    for node, at, value in (edit for edits in changes for edit in edits):
        if isinstance(disk[node], dict):
            disk[node][at] = value
        elif value is None:
            disk[node] = disk[node][:at].ljust(at, b"\0")
        else:
            disk[node] = disk[node][:at].ljust(at, b"\0") + value + disk[node][at + len(value) :]

    def walk(node, path):
        yield path, None if isinstance(disk[node], dict) else disk[node]
        for name, child in sorted(disk[node].items()) if isinstance(disk[node], dict) else ():
            hidden = name.startswith((".pytree-tmp", ".pytree-gone", ".pytree-lock", ".pytree-lck"))
            if child is not None and not hidden:
                yield from walk(child, f"{path}/{name}")

    return tuple(walk(0, "."))


def _cuts(disk, events):
    """The disks that a cut right after `events` may leave."""
    changes, unsure, chance = [], [], random.Random(len(events))
    for kind, what in events:
        if kind == "change":
            unsure.append(len(changes))
            changes.append(what)
        else:
            unsure = [i for i in unsure if what not in (None, *(e[0] for e in changes[i]))]
    every = set(unsure)
    losses = [set(), every, *({i} for i in unsure), *(every - {i} for i in unsure)]
    losses += [{i for i in unsure if chance.random() < 0.5} for _ in range(10)]
    return {_visible(disk, [x for i, x in enumerate(changes) if i not in lost]) for lost in losses}


def _record(change, folder, format):
    recorder = Recorder(folder)
    intercept(recorder)
    change.act(folder, format)
    return recorder.disk, recorder.events


class Trial:
    """One recorded change. `faults(events)` says what a power cut could do to it."""

    def __init__(self, change, format, parent):
        self._change, self._format, self._states = change, format, {}
        self._folder = next(fresh_copies(change, format, parent))
        self.disk, self.events = forked(_record, change, self._folder, format)
        replayed = _visible(self.disk, [what for kind, what in self.events if kind == "change"])
        assert replayed == _visible(Recorder(self._folder).disk, []), "a call went unseen"

    def _state(self, files):
        if files not in self._states:
            shutil.rmtree(self._folder)
            for path, data in files:
                path = Path(self._folder, path)
                path.mkdir() if data is None else path.write_bytes(data)
            try:
                self._states[files] = self._change.look(self._folder, self._format)
            except Exception as error:
                self._states[files] = repr(error)
        return self._states[files]

    def faults(self, events):
        # Whatever an earlier cut may leave, so may the one just before the next sync.
        for end in [i for i, (kind, _) in enumerate(events) if kind == "sync"]:
            for files in _cuts(self.disk, events[:end]):
                if self._state(files) not in self._change.states:
                    yield f"a cut before event {end} leaves {self._state(files)}"
        whole = _visible(self.disk, [what for kind, what in events if kind == "change"])
        for files in _cuts(self.disk, events):
            if self._state(files) != self._change.states[-1]:
                yield f"a cut after the call returned leaves {self._state(files)}"
            elif lost := {x for x in whole if ".pytree-old-" not in x[0]} - set(files):
                yield f"a cut after the call returned loses {min(path for path, _ in lost)}"


def faults_of(name, format, system):
    become(system)
    with memory_folder() as parent:
        trial = Trial(CHANGES[name], format, parent)
        return list(trial.faults(trial.events))


def faults_without_each_sync(name, format):
    """For each sync of a change, the first fault that leaving it out would allow, or None."""
    with memory_folder() as parent:
        trial = Trial(CHANGES[name], format, parent)
        events = trial.events
        syncs = [i for i, (kind, _) in enumerate(events) if kind == "sync"]
        return [next(trial.faults(events[:i] + events[i + 1 :]), None) for i in syncs]
