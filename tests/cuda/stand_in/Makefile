# Builds the stand-ins as $(OUT)/{plain,sanitized}/{libcuda.so.1,libcublas.so.13}.
# GENERATED is build.rs's OUT_DIR, and CUDA_INCLUDE the folder of NVIDIA's cuda.h.
kernels := $(abspath ../../../cuda)
headers := shim.h threads.h $(wildcard $(kernels)/*/*) $(GENERATED)/abi.h
modules := $(basename $(notdir $(wildcard $(GENERATED)/modules/*.cu)))

flags := -std=c++17 -O1 -g1 -march=native -ffp-contract=off -fno-strict-aliasing -fPIC
flags += -fvisibility=hidden -Wall -Wextra -Werror
# Fibers switch stacks behind the sanitizer's back, so it guards only the heap: GPU and shared memory.
$(OUT)/sanitized/%: sanitize := -fsanitize=address,bounds,alignment,signed-integer-overflow,float-cast-overflow,integer-divide-by-zero,shift \
	-fno-sanitize-recover=all --param asan-stack=0

.SECONDARY:

# The tester's own calls go through cudarc, which opens the link.
$(OUT)/%/libcuda.so.1: $(addprefix $(OUT)/%/,$(modules:=.o)) $(OUT)/driver.o $(OUT)/threads.o
	$(CXX) -shared -Wl,-soname,libcuda.so.1 $(sanitize) $^ -o $@
	ln -sf libcuda.so.1 $(@D)/libcuda.so

# The file has the name that is sought first. Its soname does not, so PyTorch can still load its own.
$(OUT)/%/libcublas.so.13: cublas.cc $(OUT)/%/libcuda.so.1 Makefile
	$(CXX) $(flags) $(sanitize) -isystem $(CUDA_INCLUDE) -shared -Wl,-soname,libcublas.so $< $(@D)/libcuda.so.1 -o $@

# Templates with the same name in two modules are the same, so one library can hold them all.
.SECONDEXPANSION:
$(foreach kind,plain sanitized,$(modules:%=$(OUT)/$(kind)/%.o)): %.o: $(GENERATED)/modules/$$(*F).cu $(headers) Makefile
	mkdir -p $(@D)
	$(CXX) $(flags) $(sanitize) -I$(kernels) -I$(GENERATED) -include shim.h -x c++ -c $< -o $@

$(OUT)/%.o: %.cc threads.h Makefile
	mkdir -p $(@D)
	$(CXX) $(flags) -O2 -isystem $(CUDA_INCLUDE) '-DMODULES="$(GENERATED)/modules"' -c $< -o $@
