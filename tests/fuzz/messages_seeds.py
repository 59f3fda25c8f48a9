"""Writes frames' contents into the folder named.

Each type, and the start of a sound submission, is followed by zeros of every length. One of those
is the shortest message of its type.
"""

import struct
import sys
from pathlib import Path

TYPES, LONGEST, SUBMIT = 16, 260, 5
ONE_TOKEN_PROMPT = bytes([SUBMIT]) + bytes(32) + struct.pack("<IiII", 1, 7, 1, 4)

for index, start in enumerate([*(bytes([kind]) for kind in range(TYPES)), ONE_TOKEN_PROMPT]):
    for zeros in range(LONGEST):
        (Path(sys.argv[1]) / f"seed-{index}-{zeros}").write_bytes(start + bytes(zeros))
