PYTHON ?= python3
VENV ?= .venv
LOWEST ?= .venv-lowest
ARM ?= .venv-arm
BIN := $(VENV)/bin
KMEANS := $(BIN)/kmeans-dask
PYTEST := pytest -n auto --maxprocesses 4 --dist worksteal
# Without bytecode, every process that the tests start compiles its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo data test test-lowest test-arm lint docs bench cluster pin

demo: data/photo.zarr data/disc-in-ring.zarr  ## Cluster a photo's pixels, then a disc in a ring
	$(KMEANS) run configs/photo.yaml
	$(KMEANS) run configs/disc-in-ring.yaml

data: $(patsubst %,data/%.zarr,eight-points digits photo moons disc-in-ring raster blobs)

test: $(VENV)/dev.installed $(BIN)/azurite-blob
	$(BIN)/$(PYTEST)

# Azure's emulator. Without npm, the tests that need it are skipped.
$(BIN)/azurite-blob: | $(VENV)/dev.installed
	! command -v npm || npm install --silent --global --prefix $(VENV) azurite@3.35.0

test-lowest: $(LOWEST)/lowest.txt  ## At the lowest versions that pyproject.toml allows. Needs uv
	uv pip install -q --python $(LOWEST) -c $< -e '.[dev]' pip
	SCIPY_ARRAY_API=1 $(LOWEST)/bin/$(PYTEST)  # The test tools of scikit-learn 1.6 need it.

# Only our own dependencies are held down. The test tools take any version that suits those.
$(LOWEST)/lowest.txt: pyproject.toml
	test -x $(LOWEST)/bin/python || uv venv -q --python $(PYTHON) $(LOWEST)
	rm -f $@
	uv pip compile -q $< --python $(LOWEST) --resolution lowest-direct --no-deps \
		$(patsubst %,--extra %,s3 gcs azure geo netcdf anndata delta iceberg sql onnx jobqueue ssh kubernetes) \
		--no-header --no-annotate -o $@

# The test that is left out starts a process, which would not be emulated.
test-arm: $(ARM)/installed  ## The backend's tests on emulated aarch64. Needs mmdebstrap and qemu-user
	PYTHONPATH=.:pipeline:$(ARM)/packages qemu-aarch64 -cpu neoverse-n1 -L $(ARM) \
		$(ARM)/usr/bin/python3 -m pytest -o faulthandler_timeout=0 tests/backends/test_cpu.py \
		-k "not another_type" $(ARGS)

$(ARM)/installed: requirements/dev.txt
	mmdebstrap --variant=extract --arch=arm64 --include=python3,libstdc++6 bookworm $(ARM)
	$(PYTHON) -m pip install -q --target $(ARM)/packages --python-version 3.11 --only-binary :all: \
		$(foreach tag,2014 _2_27 _2_28,--platform manylinux$(tag)_aarch64) \
		-c $< -r requirements/run.txt pytest hypothesis
	touch $@

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/run.installed  ## The reference, from the docstrings
	$(BIN)/python tests/manual/reference.py > docs/reference.md

ONLY_AVX2 := NUMBA_CPU_NAME=haswell \
	NUMBA_CPU_FEATURES=+64bit,+cmov,+sse4.2,+popcnt,+lzcnt,+bmi,+bmi2,+fma,+avx,+avx2 \
	OPENBLAS_CORETYPE=Haswell MKL_ENABLE_INSTRUCTIONS=AVX2 FAISS_SIMD_LEVEL=AVX2 \
	NPY_DISABLE_CPU_FEATURES=X86_V4,AVX512_ICL,AVX512_SPR
bench: $(VENV)/bench.installed  ## BENCH names one module of benchmarks/. AVX2=1 hides newer instructions
	$(if $(AVX2),$(ONLY_AVX2)) $(BIN)/python -m benchmarks.$(or $(BENCH),speed) $(ARGS)

cluster: $(VENV)/run.installed  ## A scheduler and two workers on loopback, until Ctrl-C
	trap 'kill $$scheduler' EXIT INT TERM; \
	$(BIN)/dask scheduler --host 127.0.0.1 --port 8786 --dashboard-address 127.0.0.1:8787 & \
	scheduler=$$!; \
	$(BIN)/dask worker tcp://127.0.0.1:8786 --host 127.0.0.1 --nworkers 2 --nthreads 1 \
		--no-dashboard --dashboard-address 127.0.0.1:0

PIN := uv pip compile -q pyproject.toml --universal --python-version 3.11 --no-header --no-annotate
pin:  ## Needs uv
	$(PIN) --extra dev --extra bench -o requirements/bench.txt
	$(PIN) --extra dev -c requirements/bench.txt -o requirements/dev.txt
	$(PIN) -c requirements/bench.txt -o requirements/run.txt

data/blobs.zarr: OPTIONS := --rows 20000000 --features 16 --clusters 50
data/%.zarr: | $(VENV)/run.installed
	$(KMEANS) generate $* $@ $(OPTIONS)

.PRECIOUS: $(VENV)/%.installed
$(VENV)/%.installed: requirements/%.txt pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-deps --no-compile -r $< -e .
	touch $@
