# Runs what deploy/ holds under the real tools. They are too large for CI, and the checks need root
# for the network namespace that keeps each of them to itself.
DEPLOY_CHECKS := $(patsubst tests/deploy/check_%.py,check-%,$(wildcard tests/deploy/check_*.py))
KUBERNETES ?= $(DEPS)/kubernetes
DEPLOY_PREFIX = $(abspath $(BUILD))/deploy
.PHONY: check-deploy $(DEPLOY_CHECKS) deploy-prefix

check-deploy: $(DEPLOY_CHECKS)
check-helm: | $(KUBERNETES)/bin/kube-apiserver

$(DEPLOY_CHECKS): check-%: deploy-prefix $(VENV)/test.ok
	@[ "$$(id -u)" = 0 ] || { echo "make $@ needs root, to make network namespaces." >&2; exit 1; }
	ST_BUILD=$(DEPLOY_PREFIX)/bin PATH=$(call quote,$(abspath $(KUBERNETES)))/bin:$$PATH \
	    unshare --net --mount $(VENV)/bin/pytest -q tests/deploy/check_$*.py $(ARGS)

deploy-prefix: all
	@$(MAKE) install PREFIX=$(DEPLOY_PREFIX) DESTDIR=

# Debian's Prometheus is built without discovery for Kubernetes.
$(KUBERNETES)/bin/kube-apiserver:
	@command -v micromamba >/dev/null || { echo "Install micromamba, or set KUBERNETES to a folder" \
	    "whose bin/ has etcd, helm, kube-apiserver, kube-controller-manager and prometheus." >&2; exit 1; }
	micromamba create --quiet --yes --prefix $(abspath $(KUBERNETES)) --override-channels \
	    --channel conda-forge kubernetes-server kubernetes-helm etcd prometheus
