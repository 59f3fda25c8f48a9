# Installing, and the packages. All three have one layout: the programs and the libraries that
# travel with them are in lib/stserve, and bin has relative links to them.
.PHONY: install uninstall dist deb matrix
PREFIX ?= /usr/local
VERSION := $(shell sed -n 's/^.define ST_VERSION "\(.*\)"/\1/p' base/version.h)
DIST_NAME := stserve-$(VERSION)-linux-$(shell uname -m)
TARGET = $(call quote,$(DESTDIR)$(PREFIX))

# Unlike the packages, this copy stays here, so it keeps using the cuBLASLt and NCCL that were found.
install: all
	@echo install $(TARGET)
	@tools/install.sh $(BUILD) $(TARGET) $(if $(CUDA_RPATH),$(CUDA_LINKS)/lib*)

uninstall:
	cd $(TARGET) && rm -rf bin/stserve bin/stctl lib/stserve share/doc/stserve \
	    share/man/man1/stserve.1 share/man/man1/stctl.1 share/bash-completion/completions/stctl

dist: all
	@rm -rf $(BUILD)/dist/$(DIST_NAME) && tools/install.sh $(BUILD) $(BUILD)/dist/$(DIST_NAME)
	$(call say,tar,$(BUILD)/dist/$(DIST_NAME).tar.gz) tar -C $(BUILD)/dist --owner=0 --group=0 \
	    --sort=name -czf $(BUILD)/dist/$(DIST_NAME).tar.gz $(DIST_NAME)
	@rm -rf $(BUILD)/dist/$(DIST_NAME)

deb: all
	@tools/make-deb.sh $(BUILD) $(VERSION)

# ROWS= names some of the rows that `tools/matrix.sh --list` prints; CARDS=all widens them.
matrix: $(DEPS)/build.ok
	+@tools/matrix.sh $(BUILD)/matrix $(ROWS)
