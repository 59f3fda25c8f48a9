"""Fills a folder with small safetensors files."""

import json
import struct
import sys
from pathlib import Path

for dtype, size in [("F16", 2), ("BF16", 2), ("F32", 4), ("I8", 1)]:
    header = {
        "__metadata__": {"format": "pt"},
        "a": {"dtype": dtype, "shape": [2, 3], "data_offsets": [0, 6 * size]},
        "b": {"dtype": dtype, "shape": [], "data_offsets": [6 * size, 7 * size]},
        "c": {"dtype": dtype, "shape": [0, 2**62], "data_offsets": [7 * size, 7 * size]},
    }
    text = json.dumps(header).encode()
    Path(sys.argv[1], dtype).write_bytes(struct.pack("<Q", len(text)) + text + bytes(7 * size))
