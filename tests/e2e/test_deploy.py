"""The alert rules, autoscalers and dashboard of deploy/ ask only for what a server exports.

tests/deploy has the checks that need Slurm, Kubernetes or nginx.
"""

import json
import re
import subprocess

import pytest
import yaml

from harness import ROOT

DEPLOY = ROOT / "deploy"
ALERTS = yaml.safe_load((DEPLOY / "prometheus/alerts.yaml").read_text())["groups"][0]["rules"]
ADAPTER = yaml.safe_load((DEPLOY / "prometheus/adapter.yaml").read_text())["rules"]["external"]
DASHBOARD = json.loads((DEPLOY / "grafana/stserve.json").read_text())
SELECTOR = re.compile(r"(stserve_\w+)(?:\{(.*?)\})?")
MATCHER = re.compile(r'(\w+)(=|!=|=~)"(.*?)"')
GROUPING = re.compile(r"(?:by|without|ignoring) \((.*?)\)")
SHOWN_LABEL = re.compile(r"\{\{ ?(?:\$labels\.)?(\w+) ?\}\}")
ADDED_BY_PROMETHEUS = {"job", "namespace"}


def queries():
    """Each expression, with the text that shows its labels."""
    for rule in ALERTS:
        if "stserve_" in rule["expr"]:
            yield rule["expr"], rule["annotations"]["summary"]
    for rule in ADAPTER:
        yield rule["seriesQuery"], ""
        yield rule["metricsQuery"].replace("<<.Series>>", rule["seriesQuery"].partition("{")[0]), ""
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            yield variable["query"], ""
    for panel in DASHBOARD["panels"]:
        for target in panel["targets"]:
            yield target["expr"], target.get("legendFormat", "")


@pytest.fixture(scope="module")
def exported(server):
    """For each metric, the values of each of its labels."""
    server.generate("one two three", max_tokens=4, ignore_eos=True)
    assert server.post("/generate", {"prompt": "one", "top_p": 2}).status == 400
    metrics = {}
    for name, labels in re.findall(r"^(\w+)\{(.*)\} ", server.get("/metrics").body.decode(), re.M):
        for label, _, value in MATCHER.findall(labels):
            metrics.setdefault(name, {}).setdefault(label, set()).add(value)
    return metrics


def check_matcher(exported, name, label, operator, value):
    if label == "code":  # these appear only as they happen
        documented = (ROOT / "docs/api.md").read_text()
        assert all(f"`{code}`" in documented for code in value.split("|"))
    assert label in exported[name]
    assert operator == "=~" or value in exported[name][label]


def test_every_metric_label_and_value_that_is_asked_for_is_exported(exported):
    for expression, text in queries():
        selectors, labels = SELECTOR.findall(expression), set()
        assert selectors, expression
        for name, matchers in selectors:
            assert name in exported, expression
            labels |= exported[name].keys()
            for matcher in MATCHER.findall(matchers):
                if matcher[0] not in ADDED_BY_PROMETHEUS:
                    check_matcher(exported, name, *matcher)
        grouped = re.findall(r"\w+", " ".join(GROUPING.findall(expression)))
        assert {*grouped, *SHOWN_LABEL.findall(text)} <= labels, expression


def test_the_autoscalers_ask_for_the_metrics_that_the_adapter_makes():
    template = (DEPLOY / "helm/stserve/templates/autoscalers.yaml").read_text()
    assert set(re.findall(r"stserve_\w+", template)) == {rule["name"]["as"] for rule in ADAPTER}


def test_promtool_accepts_the_rules_and_each_alert_has_its_cases(promtool):
    cases = ROOT / "tests/deploy/alerts_test.yaml"
    subprocess.run([promtool, "check", "rules", DEPLOY / "prometheus/alerts.yaml"], check=True)
    subprocess.run([promtool, "test", "rules", cases], check=True)
    raised = {
        case["alertname"]
        for test in yaml.safe_load(cases.read_text())["tests"]
        for case in test["alert_rule_test"]
        if case.get("exp_alerts")
    }
    assert raised == {rule["alert"] for rule in ALERTS}
