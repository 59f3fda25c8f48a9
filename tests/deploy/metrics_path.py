"""A real Prometheus on deploy/prometheus's config, and a stand-in for prometheus-adapter."""

import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlencode, urlsplit

import yaml

from lab import DEPLOY, call, wait_for

PROMETHEUS = "127.0.0.1:9090"
GROUP, VERSION = "external.metrics.k8s.io", "v1beta1"


def start_prometheus(lab, api):
    config = yaml.safe_load((DEPLOY / "prometheus/kubernetes.yaml").read_text())
    config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["kubernetes_sd_configs"][0]["kubeconfig_file"] = str(api.kubeconfig)
    (lab.folder / "prometheus.yaml").write_text(json.dumps(config))
    flags = [f"--web.listen-address={PROMETHEUS}", "--storage.tsdb.path=samples"]
    lab.start("prometheus", "prometheus", "--config.file=prometheus.yaml", *flags)
    wait_for(lambda: call(PROMETHEUS, "GET", "/-/ready").status == 200, "Prometheus")


def query(expression):
    reply = call(PROMETHEUS, "GET", f"/api/v1/query?{urlencode({'query': expression})}")
    assert reply.status == 200, (expression, reply.body)
    return [float(series["value"][1]) for series in reply.json()["data"]["result"]]


def external_metric(namespace, name, selector):
    rules = yaml.safe_load((DEPLOY / "prometheus/adapter.yaml").read_text())["rules"]["external"]
    (rule,) = [rule for rule in rules if rule["name"]["as"] == name]
    if not query(rule["seriesQuery"]):
        return []
    pairs = [("namespace", namespace), *(pair.split("=") for pair in selector.split(","))]
    matchers = ",".join(f'{label}="{value}"' for label, value in pairs)
    expression = rule["metricsQuery"].replace("<<.Series>>", rule["seriesQuery"].partition("{")[0])
    values = query(expression.replace("<<.LabelMatchers>>", matchers))
    return [{"metricName": name, "value": f"{round(value * 1000)}m"} for value in values]


class _Adapter(BaseHTTPRequestHandler):
    def do_GET(self):
        url, status = urlsplit(self.path), 200
        match url.path.split("/")[2:]:
            case [_, _]:
                body = {"kind": "APIResourceList", "apiVersion": "v1", "resources": []}
            case [_, _, "namespaces", namespace, name]:
                items = external_metric(namespace, name, parse_qs(url.query)["labelSelector"][0])
                body = {"kind": "ExternalMetricValueList", "apiVersion": f"{GROUP}/{VERSION}"}
                body["items"] = items
            case _:
                body, status = {}, 404
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


def start_adapter(api):
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Adapter)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(api.certificate, api.key)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    here = {"type": "ExternalName", "externalName": "localhost"}
    api.create(
        "/api/v1/namespaces/default/services", {"metadata": {"name": "adapter"}, "spec": here}
    )
    spec = {
        "group": GROUP,
        "version": VERSION,
        "service": {"namespace": "default", "name": "adapter", "port": server.server_port},
        "insecureSkipTLSVerify": True,
        "groupPriorityMinimum": 100,
        "versionPriority": 100,
    }
    registration = {"metadata": {"name": f"{VERSION}.{GROUP}"}, "spec": spec}
    api.create("/apis/apiregistration.k8s.io/v1/apiservices", registration)
