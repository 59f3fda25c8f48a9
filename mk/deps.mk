# What the build, the tests and the linters need. Each group is looked for once, and got if missing.
VENV ?= build/venv

$(DEPS)/%.ok: tools/get-packages.sh tools/get-llhttp.sh
	@CC=$(call quote,$(CC) $(CPPFLAGS)) tools/get-packages.sh $* $(DEPS)
	@touch $@

$(VENV)/bin/pip: | $(DEPS)/python.ok
	$(call say,venv,$(VENV)) python3 -m venv $(VENV)

# Installs tests/requirements/NAME.txt, one at a time since pip takes no lock of its own.
$(VENV)/%.ok: tests/requirements/%.txt | $(VENV)/bin/pip
	$(call say,pip,$<) flock $(VENV) $(VENV)/bin/pip install --quiet --requirement $<
	@touch $@
