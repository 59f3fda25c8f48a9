"""Has schemathesis send a server of its own what /openapi.json describes, and what it forbids.

Usage: make check-schemathesis [ARGS='--max-examples 1000']

No reply may be a 5xx, and each must be as described. The admin routes go last, since they change
the workers.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from chat_model import THINKING, add_template
from harness import Server
from tiny_model import make_tiny_model

CHECKS = "not_a_server_error,content_type_conformance,response_schema_conformance"


def main(arguments):
    with tempfile.TemporaryDirectory() as name:
        model = add_template(make_tiny_model(name), THINKING)
        with Server(model, {"max_context": 512, "limits": {"choices": 8}}) as server:
            [(header, key)] = server.admin_headers().items()
            command = [Path(sys.executable).parent / "schemathesis", "run"]
            command += [f"{server.url}/openapi.json", "--checks", CHECKS, "--seed", "1"]
            command += ["--suppress-health-check", "all", "--request-timeout", "120", *arguments]
            for part in (
                ["--exclude-path-regex", "^/admin/"],
                ["--include-path-regex", "^/admin/", "--header", f"{header}: {key}"],
            ):
                subprocess.run([*command, *part], check=True, cwd=name)


if __name__ == "__main__":
    main(sys.argv[1:])
