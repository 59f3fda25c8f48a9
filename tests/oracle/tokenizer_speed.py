"""Times our tokenizer beside `tokenizers`, in processor time, on this project's docs and code.

usage: tokenizer_speed.py FOLDER...   (each holds a tokenizer.json; `make build/tests/probe` first)
"""

import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))
os.environ["TOKENIZERS_PARALLELISM"] = "false"

from tokenizers import Tokenizer

from harness import ROOT
from probe import probe

ROUNDS = 3


def compare(folder, kind, text):
    ours = [probe("time", folder, text)[0] for _ in range(ROUNDS)]
    reference, seconds = Tokenizer.from_file(f"{folder}/tokenizer.json"), []
    for _ in range(ROUNDS):
        start = time.process_time()
        (encoded,) = reference.encode_batch_fast([text], add_special_tokens=False)
        seconds.append(time.process_time() - start)
    assert len(encoded) == ours[0]["tokens"]
    megabytes = len(text.encode()) / 1e6
    print(
        f"{Path(folder).name:24} {kind:8}"
        f" {megabytes / min(run['encode_s'] for run in ours):6.1f} MB/s,"
        f" tokenizers {megabytes / min(seconds):4.1f} MB/s;"
        f" loads in {min(run['load_s'] for run in ours):.2f} s to {ours[0]['bytes'] / 1e6:.0f} MB"
    )


if __name__ == "__main__":
    for folder in sys.argv[1:] or sys.exit(__doc__):
        for kind, pattern in [("English", "docs/*.md"), ("code", "[!b]*/*.c")]:
            compare(folder, kind, "".join(path.read_text() for path in sorted(ROOT.glob(pattern))))
