"""The example configs, alone and with a --set flag for each kind of key."""

import sys
from pathlib import Path

FLAGS = [
    "",
    "cache.blocks=512",
    "slo=false",
    "slo.tpot_ms=1.5e1",
    "dtype=bf16",
    "workers[0].role=both",
    'workers=[{"devices": ["cuda:0", "cuda:1"], "pipeline_parallel": 2}]',
    'auth={"allowed_origins": ["*"], "allowed_hosts": "a", "api_key_file": "key"}',
    'chat_template_kwargs={"a": [1.0, null, "\\u0000"]}',
    'limits={"body_bytes": 1, "buffered_bytes": 2, "choices": 3}',
    "cluster.listen=:1",
]

if __name__ == "__main__":
    for example in (Path(__file__).parents[2] / "configs").glob("*.json"):
        for index, flag in enumerate(FLAGS):
            seed = example.read_bytes() + b"\0" + flag.encode()
            (Path(sys.argv[1]) / f"{example.stem}-{index}").write_bytes(seed)
