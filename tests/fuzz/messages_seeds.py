"""Writes frames' contents into the folder named.

Each type, and the start of a sound submission, application, handshake and address, is followed by
zeros of every length. One of those is the shortest message of its type.
"""

import struct
import sys
from pathlib import Path

TYPES, LONGEST, SUBMIT = 16, 260, 5
APPLY, RELAY = 2, 12
ONE_TOKEN_PROMPT = bytes([SUBMIT]) + bytes(32) + struct.pack("<IiII", 1, 7, 1, 4)
ONE_RANK_WORKER = struct.pack("<BIcI17x5I", APPLY, 1, b"w", 0, 1, 1, 1, 0, 1)
STARTS = [
    *(bytes([kind]) for kind in range(TYPES)),
    ONE_TOKEN_PROMPT,
    bytes([RELAY]) + ONE_TOKEN_PROMPT,
    ONE_RANK_WORKER,
    b"stserve\0\1",
    b"[fd00::1]:7000",
]

for index, start in enumerate(STARTS):
    for zeros in range(LONGEST):
        (Path(sys.argv[1]) / f"seed-{index}-{zeros}").write_bytes(start + bytes(zeros))
