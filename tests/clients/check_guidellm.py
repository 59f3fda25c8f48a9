"""Has guidellm load a server of its own through each of OpenAI's routes.

Usage: make check-guidellm ARGS=MODEL_FOLDER
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import Server

REQUESTS, OUTPUT_TOKENS = 12, 16
# guidellm stops collecting after one silent poll, so on a busy machine it can miss its last result.
SETTINGS = {"HF_HUB_OFFLINE": "1", "GUIDELLM__MP_POLL_INTERVAL": "2"}


def run(server, model, route, folder):
    options = {
        "--backend": f"kind=openai_http,target={server.url},request_format={route}",
        "--profile": "kind=concurrent,streams=4",
        "--constraint": f"kind=max_requests,count={REQUESTS}",
        "--tokenizer": f"kind=huggingface_auto,model={model}",
        "--data": f"kind=synthetic_text,prompt_tokens=32,output_tokens={OUTPUT_TOKENS}",
        "--output": f"kind=json,path={folder}/report.json",
    }
    command = [Path(sys.executable).parent / "guidellm", "run", "--disable-progress"]
    command += [word for option in options.items() for word in option]
    subprocess.run(command, check=True, cwd=folder, env=os.environ | SETTINGS)
    [benchmark] = json.loads(Path(folder, "report.json").read_text())["benchmarks"]
    return benchmark["metrics"]


def main(model):
    with Server(model) as server, tempfile.TemporaryDirectory() as folder:
        for route in "/v1/chat/completions", "/v1/completions":
            metrics = run(server, model, route, folder)
            totals = metrics["request_totals"]
            print(route, totals)
            assert (totals["successful"], totals["total"]) == (REQUESTS, REQUESTS)
            assert metrics["output_token_count"]["successful"]["mean"] == OUTPUT_TOKENS


if __name__ == "__main__":
    main(str(Path(sys.argv[1]).resolve())) if len(sys.argv) == 2 else sys.exit(__doc__)
