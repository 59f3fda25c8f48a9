"""Hosts and daemons for the checks of deploy/, inside the namespaces that make gives each check."""

import http.client
import json
import shutil
import socket
import ssl
import subprocess
import time
from pathlib import Path

import pytest

from harness import ROOT, TIMEOUT_S, Reply

DEPLOY = ROOT / "deploy"
GATEWAY = "10.244.0.1"


def need(**packages):
    """Takes each program with Debian's package for it."""
    missing = {package for program, package in packages.items() if not shutil.which(program)}
    if missing:
        pytest.fail(f"first run: apt-get install {' '.join(sorted(missing))}", pytrace=False)


def run(*command, check=True, **options):
    command = [str(word) for word in command]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=TIMEOUT_S, check=False, **options
    )
    assert result.returncode == 0 or not check, f"{command}: {result.stdout}{result.stderr}"
    return result


def wait_for(condition, what):
    """As the harness's wait_until, but seldom enough for a condition that runs a program."""
    deadline = time.monotonic() + TIMEOUT_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.25)
    return value


def send(address, method, path, body=None, key=None, certificate=None, headers=None):
    """Returns the response, unread. With a certificate to trust, it goes by TLS."""
    if certificate:
        context = ssl.create_default_context(cafile=certificate)
        connection = http.client.HTTPSConnection(address, timeout=TIMEOUT_S, context=context)
    else:
        connection = http.client.HTTPConnection(address, timeout=TIMEOUT_S)
    headers = {"Content-Type": "application/json", "Connection": "close", **(headers or {})}
    if key:
        headers["Authorization"] = f"Bearer {key}"
    try:
        connection.request(method, path, None if body is None else json.dumps(body), headers)
        return connection.getresponse()
    except OSError:
        connection.close()
        raise


def call(*args, **options):
    """As `send`, but reads the reply. Its status is 0 if nothing answers."""
    try:
        with send(*args, **options) as response:
            return Reply(response.status, response.headers, response.read())
    except OSError as error:
        return Reply(0, {}, str(error).encode())


def streamed_tokens(lines):
    """Reads a stream of /generate, which must end well."""
    objects = [json.loads(line) for line in lines]
    assert objects[-1].get("finish_reason") == "length", objects[-1]
    return [token for item in objects for token in item["token_ids"]]


class Lab:
    """A bridge, on which this process is GATEWAY. Leaving its block ends what it started."""

    def __init__(self, folder):
        need(ip="iproute2", openssl="openssl")
        names = {name for _, name in socket.if_nameindex()}
        assert not run("ip", "-oneline", "address").stdout, f"run this through make, not on {names}"
        self.folder, self._processes, self._hosts = Path(folder), [], 0
        run("ip", "link", "set", "lo", "up")
        run("ip", "link", "add", "name", "lab", "up", "type", "bridge")
        run("ip", "address", "add", f"{GATEWAY}/24", "dev", "lab")
        run("mount", "--types", "tmpfs", "tmpfs", "/run")  # for the hosts' names

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in reversed(self._processes):
            process.terminate()
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def add_host(self):
        """Returns a new host's address, and the words that run a command on it."""
        self._hosts += 1
        name, address = f"host{self._hosts}", f"10.244.0.{self._hosts + 1}"
        run("ip", "netns", "add", name)
        run("ip", "link", "add", "name", name, "type", "veth", "peer", "eth0", "netns", name)
        run("ip", "link", "set", name, "master", "lab", "up")
        run("ip", "-netns", name, "address", "add", f"{address}/24", "dev", "eth0")
        for device in ["lo", "eth0"]:
            run("ip", "-netns", name, "link", "set", device, "up")
        return address, ["nsenter", f"--net=/run/netns/{name}"]

    def start(self, name, *command, **options):
        """Its output goes to NAME.log."""
        with (self.folder / f"{name}.log").open("ab") as log:
            process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                **options,
            )
        self._processes.append(process)
        return process

    def log(self, name):
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def make_certificate(self):
        """Returns a new certificate for localhost, and its key."""
        certificate, key = self.folder / "tls.crt", self.folder / "tls.key"
        options = "-x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext"
        names = "subjectAltName=DNS:localhost"
        run("openssl", "req", *options.split(), names, "-out", certificate, "-keyout", key)
        return certificate, key
