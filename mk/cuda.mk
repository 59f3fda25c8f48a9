# The CUDA back end, or what stands in for it. Only the static runtime is linked: ranks load the
# driver, cuBLASLt and NCCL at run time, so the same binary starts on a machine with none of them.
ifndef NVCC
NVCC := $(firstword $(if $(CUDA_HOME),$(CUDA_HOME)/bin/nvcc) $(shell command -v nvcc) \
    $(wildcard /usr/local/cuda/bin/nvcc))
endif

ifneq ($(CUDA),0)
LOCAL_ARCH := $(sort $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
    | tr -d . | grep -x '[0-9]*'))
CUDA ?= $(if $(NVCC)$(LOCAL_ARCH),1,0)
endif

ifeq ($(CUDA),1)
CUDA_ARCH ?= $(or $(LOCAL_ARCH),80 90)
CUDA_ROOT := $(or $(CUDA_HOME),$(abspath $(dir $(realpath $(shell command -v $(NVCC))))..))
# conda's toolkits keep their headers and libraries under targets/.
CUDA_FOLDERS := $(wildcard $(CUDA_ROOT)/targets/$(shell uname -m)-linux) $(CUDA_ROOT)
NCCL_HEADER := $(firstword $(wildcard $(addsuffix /include/nccl.h,$(NCCL_HOME) $(CUDA_FOLDERS) /usr \
    /usr/local /usr/local/nccl $(CONDA_PREFIX) \
    $(addsuffix /lib/python3*/site-packages/nvidia/nccl,$(VIRTUAL_ENV) $(CONDA_PREFIX) ~/.local))))
# nccl.h is linked into a folder of its own, since its neighbours may be another toolkit's headers.
CUDA_INCLUDES := $(addprefix -isystem ,$(BUILD)/nccl \
    $(filter-out /usr/include,$(firstword $(CUDA_FOLDERS))/include))
CUDA_LIBS := $(addprefix -L,$(wildcard $(CUDA_FOLDERS:=/lib64) $(firstword $(CUDA_FOLDERS))/lib)) \
    -lcudart_static -lstdc++ -lrt
CUDA_SOURCES := $(filter-out %/absent.c,$(call find,kernels/cuda,-name '*.cu' -o -name '*.c'))
else
CUDA_SOURCES := kernels/cuda/absent.c
endif
EXTRA_kernels := $(patsubst %,$(BUILD)/obj/%.o,$(basename $(CUDA_SOURCES)))

# Machine code for each card, and the newest one's PTX for cards that come later.
comma := ,
ARCHS = $(shell printf '%s\n' $(patsubst sm_%,%,$(subst $(comma), ,$(CUDA_ARCH))) | tr -d . | sort -nu)
GENCODE = $(foreach arch,$(ARCHS),-gencode arch=compute_$(arch),code=sm_$(arch)) \
    -gencode arch=compute_$(lastword $(ARCHS)),code=compute_$(lastword $(ARCHS))
$(BUILD)/obj/kernels/cuda/sm90/%.o: private GENCODE = -gencode arch=compute_90a,code=sm_90a

# Implicit 16-bit arithmetic is switched off: which overloads exist varies with toolkit and card.
NVCCFLAGS ?= -O3 -lineinfo
COMPILE_CUDA = $(NVCC) -std=c++17 -I. $(CUDA_INCLUDES) -Xcompiler -Wall,-Wextra,-Wno-psabi $(NVCCFLAGS) \
    $(if $(filter 1,$(WERROR)),-Werror all-warnings -Xcompiler -Werror) \
    -D__CUDA_NO_HALF_OPERATORS__ -D__CUDA_NO_HALF2_OPERATORS__ -D__CUDA_NO_HALF_CONVERSIONS__ \
    -D__CUDA_NO_BFLOAT16_OPERATORS__ -D__CUDA_NO_BFLOAT162_OPERATORS__ \
    -D__CUDA_NO_BFLOAT16_CONVERSIONS__

$(BUILD)/flags/cuda: FORCE | $(DEPS)/build.ok
	@mkdir -p $(BUILD)/nccl && $(if $(NCCL_HEADER),ln -sf $(abspath $(NCCL_HEADER)) $(BUILD)/nccl/,:)
	@echo $(call quote,$(COMPILE_CUDA) $(GENCODE)) | cmp -s - $@ || \
	    tools/check-cuda.sh '$(NVCC)' '$(ARCHS)' $(CUDA_INCLUDES)
	@$(call record,$(COMPILE_CUDA) $(GENCODE))

$(BUILD)/obj/%.o: %.cu $(BUILD)/flags/cuda
	@mkdir -p $(@D)
	$(call say,nvcc,$<) $(COMPILE_CUDA) $(GENCODE) -MMD -MP -c -o $@ $<
