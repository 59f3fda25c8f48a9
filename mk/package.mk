# Installing, and the packages. All three have one layout: the programs and the libraries that
# travel with them are in lib/stserve, and bin has relative links to them.
.PHONY: install dist deb matrix
PREFIX ?= /usr/local
VERSION := $(shell sed -n 's/^.define ST_VERSION "\(.*\)"/\1/p' base/version.h)
DIST_NAME := stserve-$(VERSION)-linux-$(shell uname -m)
install dist deb: export DEPS := $(DEPS)
INSTALLED := $(BUILD)/stserve $(BUILD)/stctl $(BUILD)/man/stserve.1 $(BUILD)/man/stctl.1

$(BUILD)/man/%.1: $(BUILD)/% packaging/%.1.end tools/man-page.sh
	@mkdir -p $(@D)
	$(call say,man,$@) tools/man-page.sh $< packaging/$*.1.end >$@

install: $(INSTALLED)
	$(call say,install,$(DESTDIR)$(PREFIX)) tools/install.sh $(BUILD) $(call quote,$(DESTDIR)$(PREFIX))

dist: $(INSTALLED)
	@rm -rf $(BUILD)/dist/$(DIST_NAME) && tools/install.sh $(BUILD) $(BUILD)/dist/$(DIST_NAME)
	$(call say,tar,$(BUILD)/dist/$(DIST_NAME).tar.gz) tar -C $(BUILD)/dist --owner=0 --group=0 \
	    --sort=name -czf $(BUILD)/dist/$(DIST_NAME).tar.gz $(DIST_NAME)
	@rm -rf $(BUILD)/dist/$(DIST_NAME)

deb: $(INSTALLED)
	@tools/make-deb.sh $(BUILD) $(VERSION)

# ROWS= names some of the rows that `tools/matrix.sh --list` prints.
matrix: $(DEPS)/build.ok
	+@DEPS=$(DEPS) tools/matrix.sh $(BUILD)/matrix $(ROWS)
