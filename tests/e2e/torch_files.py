"""Writes PyTorch's two formats with the standard library, as torch.save does."""

import io
import pickle
import struct
import sys
import types
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from unittest import mock

LEGACY_MAGIC, LEGACY_VERSION = 0x1950A86A20F9469CFC6C, 1001
ELEMENT_BYTES = {"HalfStorage": 2, "BFloat16Storage": 2, "FloatStorage": 4, "ByteStorage": 1}
# pickle looks up what it names, so these stand in for PyTorch's modules while it runs.
MODULES = {name: types.ModuleType(name) for name in ["torch", "torch._utils"]}


def named(module, name):
    return vars(MODULES[module]).setdefault(name, type(name, (), {"__module__": module}))


@dataclass(eq=False)
class Storage:
    kind: str
    data: bytes

    def elements(self):
        return len(self.data) // ELEMENT_BYTES[self.kind]


@dataclass
class Call:
    function: object
    arguments: tuple

    def __reduce__(self):
        return self.function, self.arguments


def tensor(storage, offset, shape, strides):
    arguments = (storage, offset, tuple(shape), tuple(strides), False, OrderedDict())
    return Call(named("torch._utils", "_rebuild_tensor_v2"), arguments)


def parameter(data):
    return Call(named("torch._utils", "_rebuild_parameter"), (data, True, OrderedDict()))


def _pickle(tensors, protocol, id_suffix):
    keys, out = {}, io.BytesIO()

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            if not isinstance(value, Storage):
                return None
            key = keys.setdefault(value, str(len(keys)))
            return ("storage", named("torch", value.kind), key, "cpu", value.elements(), *id_suffix)

    state = OrderedDict(tensors)
    state._metadata = {"": {"version": 1}}
    with mock.patch.dict(sys.modules, MODULES):
        Pickler(out, protocol).dump(state)
    return out.getvalue(), keys


def zipped(tensors, protocol=2, compression=zipfile.ZIP_STORED, wide=False):
    """`wide` uses the 64-bit extension, as an archive of over 4 GiB must."""
    state, keys = _pickle(tensors, protocol, ())
    out = io.BytesIO()
    limit = mock.patch.object(zipfile, "ZIP64_LIMIT", 0 if wide else zipfile.ZIP64_LIMIT)
    with limit, zipfile.ZipFile(out, "w", compression) as archive:
        entries = {"data.pkl": state, "byteorder": "little", "version": "3\n"}
        entries |= {f"data/{key}": storage.data for storage, key in keys.items()}
        for name, content in entries.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), content, compression)
    return out.getvalue()


def legacy(tensors, protocol=2):
    state, keys = _pickle(tensors, protocol, (None,))
    machine = {"protocol_version": LEGACY_VERSION, "little_endian": True, "type_sizes": {"int": 4}}
    order = sorted(keys, key=keys.get)
    parts = [pickle.dumps(part, protocol) for part in [LEGACY_MAGIC, LEGACY_VERSION, machine]]
    parts += [state, pickle.dumps([keys[storage] for storage in order], protocol)]
    parts += [struct.pack("<Q", storage.elements()) + storage.data for storage in order]
    return b"".join(parts)
