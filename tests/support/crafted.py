"""Checkpoints as a stranger could write them: any manifest at all, under a valid checksum."""

import json
import warnings
import zipfile
from pathlib import Path

import h5py
import numpy as np
from changes import SUFFIXES
from xxhash import xxh3_64_hexdigest as checksum

import pytree_nb as pt

_DATASET = "_pytree_manifest"


def compact(document):
    return json.dumps(document, separators=(",", ":"))


def manifest_of(path):
    if path.is_dir():
        attributes = json.loads((path / "zarr.json").read_text())["attributes"]
        return json.loads(attributes["pytree_nb_manifest"])
    with h5py.File(path) as file:
        return json.loads(file[_DATASET][:].tobytes())


def put_manifest(path, manifest):
    """`manifest` is a document, or its text."""
    text = manifest if isinstance(manifest, str) else compact(manifest)
    data = text.encode()
    if path.is_dir():
        held = {"pytree_nb_checksum": checksum(data), "pytree_nb_manifest": text}
        group = {"zarr_format": 3, "node_type": "group", "attributes": held}
        (path / "zarr.json").write_text(compact(group))
        return
    with h5py.File(path, "r+") as file:
        del file[_DATASET]
        dataset = file.create_dataset(_DATASET, data=np.frombuffer(data or b" ", np.uint8))
        dataset.attrs["checksum"] = np.bytes_(checksum(data))
        place = f"{dataset.id.get_offset():016x} {len(data):016x} {checksum(data)}"
        file.attrs.modify("pytree_nb", np.bytes_(f"pytree-nb manifest {place}"))


def crafted(folder, format="zarr", *, array=None, **parts):
    """A checkpoint of `{"w": arange(4)}`, with other `parts` or other fields for its `array`."""
    path = Path(folder, "crafted" + SUFFIXES[format])
    pt.save({"w": np.arange(4)}, path, overwrite=True)
    document = manifest_of(path)
    document["arrays"][0].update(array or {})
    put_manifest(path, {"about": document["about"]} | dict.fromkeys(parts) | document | parts)
    return path


def torch_zip(path, pickled, storages=()):
    """A file in the zip format of `torch.save`, with any bytes at all as its pickle."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("m/data.pkl", pickled)
        for key, data in dict(storages).items():
            archive.writestr(f"m/data/{key}", data)
    return path


def sealed(**values):
    """The text of one of a store's small files."""
    values = {"pytree_nb_store": 1, **values}
    return json.dumps(values | {"pytree_nb_checksum": checksum(compact(values).encode())})


def value(name, inner):
    return {"type": "value", "name": name, "value": inner}


def listed(*children, type="list"):
    return {"type": type, "children": list(children)}


def keyed(keys, children, type="dict", **more):
    return {"type": type, **more, "keys": list(keys), "children": list(children)}


def displayed(view):
    return repr(view), view._repr_html_()


def _opened(source):
    checkpoint = pt.open(source)
    return repr(checkpoint), checkpoint.metadata, [checkpoint[path] for path in checkpoint]


READS = {
    "open": _opened,
    "restore": pt.restore,
    "verify": pt.verify,
    "show": lambda source: displayed(pt.show(source)),
    "stats": lambda source: displayed(pt.stats(source)),
    "check": lambda source: displayed(pt.check(source)),
    "diff": lambda source: displayed(pt.diff(source, source)),
}


def refusals(source, reads=READS):
    """The message of each way of reading that raises a CheckpointError. Others pass through."""
    found = {}
    for name in reads:
        with warnings.catch_warnings(action="ignore"):
            try:
                READS[name](source)
            except pt.CheckpointError as error:
                found[name] = str(error)
    return found
