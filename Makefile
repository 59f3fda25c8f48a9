# Objects mirror the source tree under $(BUILD); each folder becomes one archive.
BUILD ?= build
CUDA ?= 1
NVCC ?= nvcc
CFLAGS ?= -O2 -g
WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla -Werror
ST_CFLAGS = -std=c11 -D_GNU_SOURCE -I. -isystem build/deps/include -pthread -ffp-contract=off $(WARNINGS) $(SANITIZE) -MMD
NVCCFLAGS = -std=c++17 -O3 -lineinfo -I. -MMD -Werror all-warnings -Xcompiler -Wall,-Wextra \
    -D__CUDA_NO_HALF_OPERATORS__ -D__CUDA_NO_HALF2_OPERATORS__ -D__CUDA_NO_HALF_CONVERSIONS__ \
    -D__CUDA_NO_BFLOAT16_OPERATORS__ -D__CUDA_NO_BFLOAT162_OPERATORS__ -D__CUDA_NO_BFLOAT16_CONVERSIONS__
LIBS = -Lbuild/deps/lib -Wl,--as-needed -luv -l:libllhttp.a -lcjson -lpcre2-8 -lutf8proc -lcurl -lcrypto -lm -ldl

sources = $(filter-out %/main.c kernels/cuda/%,$(shell find $(1) -name '*.c'))
objects = $(patsubst %.c,$(BUILD)/obj/%.o,$(call sources,$(1)))
archives = $(patsubst %,$(BUILD)/lib/%.a,$(1))
ifeq ($(CUDA),1)
EXTRA_kernels = $(patsubst %.cu,$(BUILD)/obj/%.o,$(shell find kernels/cuda -name '*.cu'))
LIBS += -L/usr/local/cuda/lib64 -lcudart_static -lstdc++ -lrt
else
EXTRA_kernels = $(BUILD)/obj/kernels/cuda/absent.o
endif
USES_base = base
USES_wire = wire base
USES_scheduler = scheduler base
USES_models = models base
USES_kernels = kernels base
USES_engine = engine wire scheduler models kernels base
USES_server = server wire scheduler models base

all: $(BUILD)/stserve $(BUILD)/stctl
.SECONDARY:
.SECONDEXPANSION:
$(BUILD)/stserve: $(BUILD)/obj/server/main.o $(call archives,server $(USES_engine))
	$(CC) $(SANITIZE) -pthread -o $@ $^ $(LIBS)
$(BUILD)/stctl: $(BUILD)/obj/stctl/main.o $(call archives,stctl scheduler models base)
	$(CC) $(SANITIZE) -pthread -o $@ $^ $(LIBS)
$(BUILD)/tests/%: $$(call objects,tests/$$*) $$(call archives,$$(USES_$$*))
	@mkdir -p $(@D)
	$(CC) $(SANITIZE) -pthread -o $@ $^ -lcriterion $(LIBS)
$(BUILD)/lib/%.a: $$(call objects,$$*) $$(EXTRA_$$*)
	@mkdir -p $(@D)
	@rm -f $@ && $(AR) rcs $@ $^
$(BUILD)/obj/%.o: %.c
	@mkdir -p $(@D)
	$(CC) $(ST_CFLAGS) $(CFLAGS) -c -o $@ $<
$(BUILD)/obj/%.o: %.cu
	@mkdir -p $(@D)
	$(NVCC) $(NVCCFLAGS) -gencode arch=compute_90a,code=sm_90a -c -o $@ $<
-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
