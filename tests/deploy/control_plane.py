"""A real Kubernetes control plane, and a stand-in for the one part that it lacks: a node."""

import base64
import contextlib
import json
import os
import re
import signal
from pathlib import Path

from harness import BUILD
from lab import GATEWAY, call, need, run, wait_for

API, TOKEN, NAMESPACE = "localhost:6443", "lab", "llm"
CONTROLLERS = "deployment,replicaset,endpointslice,horizontalpodautoscaling,disruption"


class ControlPlane:
    def __init__(self, lab):
        self.certificate, self.key = lab.make_certificate()
        self.kubeconfig = lab.folder / "kubeconfig"
        self._write_kubeconfig()
        (lab.folder / "tokens.csv").write_text(f"{TOKEN},admin,admin,system:masters\n")
        lab.start("etcd", "etcd", "--data-dir=etcd")
        server = {
            "etcd-servers": "http://localhost:2379",
            "bind-address": "127.0.0.1",
            "advertise-address": GATEWAY,
            "service-cluster-ip-range": "10.96.0.0/24",
            "tls-cert-file": self.certificate,
            "tls-private-key-file": self.key,
            "token-auth-file": "tokens.csv",
            "service-account-issuer": f"https://{API}",
            "service-account-key-file": self.key,
            "service-account-signing-key-file": self.key,
        }
        lab.start("apiserver", "kube-apiserver", *(f"--{k}={v}" for k, v in server.items()))
        wait_for(lambda: self._call("GET", "/readyz").status == 200, "kube-apiserver")
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.create("/api/v1/namespaces", {"metadata": {"name": NAMESPACE, "labels": labels}})
        self.create(self.path("serviceaccounts"), {"metadata": {"name": "default"}})
        manager = {
            "kubeconfig": self.kubeconfig,
            "controllers": CONTROLLERS,
            "leader-elect": "false",
            "secure-port": 0,
            "horizontal-pod-autoscaler-sync-period": "2s",
        }
        flags = (f"--{k}={v}" for k, v in manager.items())
        lab.start("controllers", "kube-controller-manager", *flags)

    def _write_kubeconfig(self):
        cluster = {"server": f"https://{API}", "certificate-authority": str(self.certificate)}
        context = {"cluster": "lab", "user": "lab", "namespace": NAMESPACE}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": {"token": TOKEN}}],
            "contexts": [{"name": "lab", "context": context}],
            "current-context": "lab",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))

    def _call(self, method, path, body=None, headers=None):
        return call(API, method, path, body, TOKEN, self.certificate, headers)

    def request(self, *args):
        reply = self._call(*args)
        assert 200 <= reply.status < 300, reply.body
        return reply.json()

    @staticmethod
    def path(rest, group=None):
        return f"/{f'apis/{group}' if group else 'api/v1'}/namespaces/{NAMESPACE}/{rest}"

    def get(self, rest, group=None):
        return self.request("GET", self.path(rest, group))

    def create(self, path, body):
        return self.request("POST", path, body)

    def patch(self, path, body):
        return self.request("PATCH", path, body, {"Content-Type": "application/merge-patch+json"})

    def secret(self, name):
        data = self.get(f"secrets/{name}")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}


class Pod:
    """Runs a pod's container as its spec says: as process 1 under its user, with its own address,
    its volumes at their paths and a read-only root. The image is this machine's /usr and the
    installed programs."""

    def __init__(self, node, manifest):
        self._node, self._spec = node, manifest["spec"]
        (self._container,) = self._spec["containers"]
        self.name, self.labels = manifest["metadata"]["name"], manifest["metadata"]["labels"]
        self.address, on_host = node.lab.add_host()
        self.terminating, self.was_ready = False, None
        env = self._environment()
        words = [*self._container["command"], *self._container["args"]]
        words = [re.sub(r"\$\((\w+)\)", lambda m: env.get(m[1], m[0]), word) for word in words]
        user = self._spec["securityContext"]
        switch = [f"--reuid={user['runAsUser']}", f"--regid={user['runAsGroup']}", "--clear-groups"]
        command = [*on_host, *self._sandbox(), "setpriv", *switch, *words]
        self.process = node.lab.start(self.name, *command, env=env)

    def _environment(self):
        fields = {"metadata.name": self.name, "status.podIP": self.address}
        env = {"PATH": "/opt/stserve/bin:/usr/bin"}
        for variable in self._container["env"]:
            source = variable.get("valueFrom", {})
            if "fieldRef" in source:
                env[variable["name"]] = fields[source["fieldRef"]["fieldPath"]]
            elif wanted := source.get("secretKeyRef"):
                secret = self._node.api.secret(wanted["name"])
                if wanted["key"] in secret or not wanted.get("optional"):
                    env[variable["name"]] = secret[wanted["key"]]
            else:
                env[variable["name"]] = variable["value"]
        return env

    def _make_volume(self, volume):
        if "persistentVolumeClaim" in volume:
            return self._node.lab.folder / volume["persistentVolumeClaim"]["claimName"]
        folder, files, mode = self._node.lab.folder / self.name / volume["name"], {}, 0o644
        if "configMap" in volume:
            files = self._node.api.get(f"configmaps/{volume['configMap']['name']}")["data"]
        elif source := volume.get("secret"):
            secret, mode = self._node.api.secret(source["secretName"]), source["defaultMode"]
            files = {item["path"]: secret[item["key"]] for item in source["items"]}
        (folder / "..data").mkdir(parents=True)
        folder.chmod(0o777)
        for name, text in files.items():
            (folder / name).symlink_to(f"..data/{name}")
            (folder / name).write_text(text)
            (folder / name).chmod(mode)
            os.chown(folder / name, 0, self._spec["securityContext"]["fsGroup"])
        return folder

    def _sandbox(self):
        words = ["bwrap", "--unshare-pid", "--as-pid-1", "--proc", "/proc", "--dev", "/dev"]
        for folder in ["/etc", "/opt", "/run", "/run/secrets"]:
            words += ["--dir", folder]
        for folder in ["/usr", "/lib", "/lib64"]:
            words += ["--ro-bind-try", folder, folder]
        words += ["--ro-bind", BUILD.parent, "/opt/stserve"]
        words += ["--ro-bind", self._node.hosts, "/etc/hosts"]
        volumes = {volume["name"]: volume for volume in self._spec["volumes"]}
        for mount in self._container["volumeMounts"]:
            source = self._make_volume(volumes[mount["name"]])
            words += ["--ro-bind" if mount.get("readOnly") else "--bind", source]
            words += [mount["mountPath"]]
        return [*words, "--remount-ro", "/"]

    def probe(self, kind):
        wanted = self._container[f"{kind}Probe"]["httpGet"]
        ports = {port["name"]: port["containerPort"] for port in self._container["ports"]}
        return call(f"{self.address}:{ports[wanted['port']]}", "GET", wanted["path"]).status == 200

    def signal(self, number):
        pid = self.process.pid
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
                os.kill(int(child), number)


class Node:
    """Does a kubelet's work each time that it is asked to, for the components in `admits`. A
    service's name resolves to its pod while Kubernetes calls that endpoint ready."""

    def __init__(self, lab, api):
        need(bwrap="bubblewrap")
        self.lab, self.api, self.pods, self.admits = lab, api, {}, set()
        self.hosts = lab.folder / "hosts"
        self.hosts.touch()
        api.create("/api/v1/nodes", {"metadata": {"name": "node"}})

    def running(self, component):
        pods = [pod for pod in self.pods.values() if not pod.terminating]
        return [pod for pod in pods if pod.labels["app.kubernetes.io/component"] == component]

    def endpoints(self):
        return {
            item["metadata"]["labels"]["kubernetes.io/service-name"]: endpoint["addresses"][0]
            for item in self.api.get("endpointslices", "discovery.k8s.io/v1")["items"]
            for endpoint in item["endpoints"] or []
            if endpoint["conditions"]["ready"]
        }

    def _start(self, manifest):
        name = manifest["metadata"]["name"]
        binding = {"metadata": {"name": name}, "target": {"name": "node"}}
        self.api.create(self.api.path(f"pods/{name}/binding"), binding)
        self.pods[name] = Pod(self, manifest)

    def _report(self, pod):
        assert pod.process.poll() is None, self.lab.log(pod.name)
        ready = pod.probe("readiness")
        if ready != pod.was_ready:
            conditions = [{"type": "Ready", "status": str(ready)}]
            status = {"phase": "Running", "podIP": pod.address, "conditions": conditions}
            self.api.patch(self.api.path(f"pods/{pod.name}/status"), {"status": status})
        pod.was_ready = ready

    def _terminate(self, pod):
        if not pod.terminating:
            pod.terminating = True
            pod.signal(signal.SIGTERM)
        if pod.process.poll() is not None:
            assert pod.process.returncode == 0, self.lab.log(pod.name)
            self.api.request("DELETE", self.api.path(f"pods/{pod.name}?gracePeriodSeconds=0"))
            del self.pods[pod.name]

    def sync(self):
        for manifest in self.api.get("pods")["items"]:
            metadata = manifest["metadata"]
            if pod := self.pods.get(metadata["name"]):
                (self._terminate if "deletionTimestamp" in metadata else self._report)(pod)
            elif metadata["labels"]["app.kubernetes.io/component"] in self.admits:
                self._start(manifest)
        self.hosts.write_text("".join(f"{at} {name}\n" for name, at in self.endpoints().items()))

    def wait_for(self, condition, what):
        return wait_for(lambda: self.sync() or condition(), what)

    def kill_all(self):
        for pod in self.pods.values():
            pod.signal(signal.SIGKILL)


def helm(lab, *args, values=None, check=True):
    """Runs helm with a home of its own. The values go in as JSON, which is also YAML."""
    env = {"PATH": os.environ["PATH"], "HOME": str(lab.folder)}
    env["KUBECONFIG"] = str(lab.folder / "kubeconfig")
    args = args if values is None else [*args, "--values", "-"]
    return run("helm", *args, env=env, check=check, input=json.dumps(values, ensure_ascii=False))
