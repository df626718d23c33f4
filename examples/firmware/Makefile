# make run MODEL=kws.tflite
#   builds for the Cortex-M55 alone, and runs under qemu.
# make MODEL=kws.tflite NPU=ethos-u55-128 DRIVER=path/to/ethos-u-core-driver DRIVER_LIBRARY=x.a
#   builds for a board with an NPU, given Arm's driver as its CMake project builds it.

HERE := $(dir $(lastword $(MAKEFILE_LIST)))
TARGET := llvm -mtriple=thumbv8.1m.main-none-eabihf -mcpu=cortex-m55
FLAGS := -mcpu=cortex-m55 -mfloat-abi=hard -O2 -Wall -Werror -I. $(if $(NPU),-I$(DRIVER)/include)
SOURCES := $(addprefix $(HERE),startup.c main.c $(if $(NPU),npu.c))
TVM_EXT ?= tvm-ext

firmware.elf: $(SOURCES) model.a $(DRIVER_LIBRARY)
	arm-none-eabi-gcc $(FLAGS) -T $(HERE)link.ld -nostartfiles --specs=rdimon.specs \
	    -Wl,--gc-sections $^ -lm -o $@

model.a: $(MODEL)
	$(TVM_EXT) compile $< --standalone --target "$(TARGET)" $(if $(NPU),--backend "$(NPU)") -o $@

.PHONY: run
run: firmware.elf
	qemu-system-arm -M mps3-an547 -nographic -nic none -semihosting -kernel $<
