"""deploy/slurm under a real Slurm, whose two nodes are network namespaces."""

import json
import os
import re
import signal
import socket
from pathlib import Path

import pytest

from harness import PATIENT, STSERVE, is_running
from lab import DEPLOY, GATEWAY, call, need, run, send, streamed_tokens, wait_for

FRONT = "127.0.0.1:8000"
REQUEST = {"prompt": "one two three " * 40, "max_tokens": 40, "ignore_eos": True, "seed": 1}
SETTINGS = """
ClusterName=lab
SlurmctldHost={hostname}({gateway})
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/slurmd-%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=a NodeAddr={gateway} CPUs=16 Gres=gpu:4
NodeName=b NodeAddr={second} CPUs=16 Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture(scope="module", autouse=True)
def slurm(lab):
    need(munged="munge", slurmctld="slurmctld", slurmd="slurmd", sbatch="slurm-client")
    folder, (second, on_second) = lab.folder, lab.add_host()
    hostname = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(
        SETTINGS.format(folder=folder, hostname=hostname, gateway=GATEWAY, second=second)
    )
    # Slurm hands out GPUs by their files, so any character devices can stand for them.
    for index, device in enumerate(["null", "zero", "full", "urandom"]):
        (folder / f"gpu{index}").symlink_to(f"/dev/{device}")
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
    run("mungekey", "--create", "--keyfile", folder / "munge.key")
    names = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
    files = [f"--{option}={folder}/munge.{suffix}" for option, suffix in names.items()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        lab.start("munged", "munged", "--foreground", "--force", *files)
        wait_for((folder / "munge.socket").exists, "munged")
        lab.start("slurmctld", "slurmctld", "-D")
        lab.start("slurmd-a", "slurmd", "-D", "-N", "a")
        lab.start("slurmd-b", *on_second, "slurmd", "-D", "-N", "b")
        wait_for(lambda: run("sinfo", "-ho", "%D %T", check=False).stdout == "2 idle\n", "nodes")
        yield


class Job:
    def __init__(self, folder, options, arguments, env):
        self.folder = folder
        command = ["sbatch", "--parsable", *options.split(), DEPLOY / "slurm/stserve.sbatch"]
        env = {**os.environ, "STSERVE": str(STSERVE), **env}
        self.id = run(*command, *arguments, cwd=folder, env=env).stdout.strip()

    def log(self):
        path = self.folder / f"stserve-{self.id}.log"
        return path.read_text() if path.exists() else ""

    def exit_status(self):
        """None while it runs."""
        facts = dict(re.findall(r"(\w+)=(\S+)", run("scontrol", "show", "job", self.id).stdout))
        running = facts["JobState"] in ("PENDING", "RUNNING", "COMPLETING")
        return None if running else facts["ExitCode"].partition(":")[0]

    def wait(self):
        status = int(wait_for(self.exit_status, "the job to end"))
        assert not list(self.folder.glob("*.secret.*"))
        return status

    def wait_for_workers(self, count):
        def ready():
            assert self.exit_status() is None
            reply = call(FRONT, "GET", "/admin/status")
            listed = reply.json()["workers"] if reply.status == 200 else []
            return [worker["state"] for worker in listed] == ["ready"] * count and listed

        return wait_for(ready, f"{count} workers")


@pytest.fixture
def submit(tmp_path, model):
    """Submits from a folder, and with a config, whose names a shell would misread."""
    folder, name, jobs = tmp_path / "a b $(false) 'c\"", "my config; $HOME *.json", []
    folder.mkdir()

    def submit(options, *arguments, config=None, env=None):
        (folder / name).write_text(json.dumps({"model": str(model), **PATIENT, **(config or {})}))
        jobs.append(Job(folder, options, [name, *arguments], env or {}))
        return jobs[-1]

    yield submit
    for job in jobs:
        run("scancel", job.id)
        wait_for(job.exit_status, "the job to end")
        print(job.log())


def check_serves(alone):
    expected = alone.generate(**REQUEST)["token_ids"]

    def handed_off():
        reply = call(FRONT, "POST", "/generate", REQUEST).json()
        assert reply["token_ids"] == expected
        return reply["workers"]["prefill"] != reply["workers"]["decode"]

    wait_for(handed_off, "a request to use both pools")
    assert call(FRONT, "GET", "/admin/status").json()["migration"]["blocks"] > 0


def test_one_node_serves_and_drains_on_the_signal_of_the_time_limit(submit, alone):
    job = submit("--nodelist a --ntasks-per-node 3", "1")
    workers = job.wait_for_workers(3)
    assert sorted(worker["role"] for worker in workers) == ["decode", "decode", "prefill"]
    (secret,) = job.folder.glob("*.secret.*")
    assert secret.stat().st_mode & 0o777 == 0o600
    check_serves(alone)

    long = {**REQUEST, "max_tokens": 3500}
    with send(FRONT, "POST", "/generate", {**long, "stream": True}) as stream:
        run("scancel", "--batch", "--signal=TERM", job.id)
        assert streamed_tokens(stream) == alone.generate(**long)["token_ids"]
    assert job.wait() == 0
    assert not any(is_running(pid) for worker in workers for pid in worker["pids"])


def test_two_nodes_serve_and_a_plain_cancel_leaves_nothing(submit, alone):
    job = submit("--nodes 2 --ntasks-per-node 1", "1")
    workers = job.wait_for_workers(2)
    assert len({tuple(worker["hosts"]) for worker in workers}) == 2
    check_serves(alone)
    run("scancel", job.id)
    job.wait()
    assert not any(is_running(pid) for worker in workers for pid in worker["pids"])


def test_the_job_goes_on_without_a_task_that_is_killed(submit, alone):
    job = submit("--nodelist a --ntasks-per-node 3", "1")
    (rank,) = next(w["pids"] for w in job.wait_for_workers(3) if w["name"] == "decode-2")
    task = re.search(r"PPid:\s+(\d+)", Path(f"/proc/{rank}/status").read_text())[1]
    os.kill(int(task), signal.SIGKILL)
    wait_for(lambda: "task 2: Killed" in job.log(), "Slurm to notice")
    check_serves(alone)
    assert job.exit_status() is None


def test_a_worker_may_span_tasks(submit):
    flags = ["--hosts", "2", "--pipeline-parallel", "2"]
    job = submit("--nodes 2", "2", *flags)
    assert [len(worker["devices"]) for worker in job.wait_for_workers(2)] == [2, 2]
    assert call(FRONT, "POST", "/generate", REQUEST).status == 200
    assert "workers default to the CPU" in job.log()


def test_each_worker_sees_its_nodes_gpus_and_is_told_its_own(submit, tmp_path):
    recorder = tmp_path / "recorder"
    recorder.write_text(
        f'#!/bin/sh\n[ "$1" = worker ] || exec {STSERVE} "$@"\n'
        'echo "on $SLURMD_NODENAME sees $CUDA_VISIBLE_DEVICES: $*"\n'
    )
    recorder.chmod(0o755)
    job = submit("--nodes 2 --gpus-per-node 4", "1", env={"STSERVE": str(recorder)})
    job.wait()
    assert "to the CPU" not in job.log()
    pattern = r"on (\w) sees (\S+): worker --role (\w+) .*--device cuda --devices (\S+)"
    assert sorted(re.findall(pattern, job.log())) == [
        ("a", "0,1,2,3", "decode", "2,3"),
        ("a", "0,1,2,3", "prefill", "0,1"),
        ("b", "0,1,2,3", "decode", "0,1"),
        ("b", "0,1,2,3", "decode", "2,3"),
    ]


@pytest.mark.parametrize(
    ("options", "arguments", "changes", "message"),
    [
        ("", [], {}, "give it a config file and the number"),
        ("", ["x[$(false)]"], {}, 'is "x[$(false)]"; use a whole number'),
        ("", ["02"], {}, "2 prefill tasks of 2 leave a pool empty"),
        ("--gpus 2", ["1"], {}, "ask for GPUs with --gpus-per-node"),
        ("--gres gpu:3", ["1"], {}, "2 tasks cannot divide a node's 3 GPUs"),
        ("", ["1"], {"env": {"STSERVE": "absent"}}, "absent was not found"),
        ("--nodes 2", ["1"], {"env": {"CLUSTER_HOST": "localhost"}}, "other nodes cannot reach"),
        ("", ["1"], {"config": {"modle": 1}}, "modle"),
        ("", ["1"], {"config": {"model": "./absent"}}, "absent"),
        ("", ["1", "--tensor-parallel", "3"], {}, "use 1, 2 or 4"),
    ],
)
def test_a_mistake_fails_the_job_and_is_named(submit, options, arguments, changes, message):
    job = submit(options, *arguments, **changes)
    assert job.wait() != 0
    assert message in job.log()
