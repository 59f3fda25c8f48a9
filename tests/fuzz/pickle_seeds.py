"""Fills a folder with small checkpoints in each of PyTorch's layouts."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))

from torch_files import Storage, legacy, parameter, tensor, zipped

shared = Storage("HalfStorage", bytes(range(24)))
TENSORS = {
    "a": tensor(shared, 0, [2, 3], [3, 1]),
    "b": parameter(tensor(shared, 6, [3, 2], [1, 3])),
    "c": tensor(Storage("ByteStorage", b"\1"), 0, [], []),
}
SEEDS = [legacy(TENSORS), legacy(TENSORS, 4), zipped(TENSORS), zipped(TENSORS, 4, wide=True)]

for index, seed in enumerate(SEEDS):
    Path(sys.argv[1], f"seed-{index}").write_bytes(seed)
