# What the build, the tests and the linters need. Each group is looked for once, and got if missing.
VENV ?= build/venv

$(DEPS)/%.ok: tools/get-packages.sh tools/get-llhttp.sh
	@CC=$(call quote,$(CC) $(CPPFLAGS)) tools/get-packages.sh $* $(DEPS)
	@touch $@

# Unpacks every library that the build needs, installed or not, for a machine with no network.
.PHONY: deps
deps:
	tools/unpack-packages.sh $(DEPS) libuv1-dev libcjson-dev libpcre2-dev libutf8proc-dev \
	    libcurl4-openssl-dev libssl-dev
	tools/get-llhttp.sh $(DEPS) --unpack

# Unpacked, since installing Prometheus would start it. Newer releases package promtool apart.
$(DEPS)/promtool.ok: | $(DEPS)/build.ok
	$(call say,unpack,promtool) command -v promtool >/dev/null || \
	    tools/unpack-packages.sh $(DEPS)/promtool promtool 2>/dev/null || \
	    tools/unpack-packages.sh $(DEPS)/promtool prometheus || echo "Tests that need it will be skipped."
	@touch $@

# Without root, pip may have come as a wheel, which can install itself.
$(VENV)/bin/pip: | $(DEPS)/python.ok
	$(call say,venv,$(VENV)) if wheel=$$(ls $(DEPS)/share/pip-*.whl 2>/dev/null); then \
	    python3 -m venv --without-pip $(VENV) && \
	    $(VENV)/bin/python $$wheel/pip install --quiet --no-index $$wheel; \
	else python3 -m venv $(VENV); fi

# Installs tests/requirements/NAME.txt, one at a time since pip takes no lock of its own. Few of
# the modules are ever imported, so none is compiled ahead.
$(VENV)/%.ok: tests/requirements/%.txt | $(VENV)/bin/pip
	$(call say,pip,$<) flock $(VENV) $(VENV)/bin/pip install --quiet --no-compile --requirement $<
	@touch $@
