DATASET ?= ntu60
ROOT ?= data/$(DATASET)
OUT ?= shards/$(DATASET)
READER ?= av
IMAGE ?= jolo
TARGET ?= jolo
# Real files for the benchmarks; see docs/benchmarks.md.
DATA ?= $(or $(JOLO_TEST_DATA),$(wildcard ../shared/data))
# `make gpu-check VENV=` uses PYTHON's own packages and installs nothing.
VENV ?= .venv
PYTHON ?= $(if $(VENV),"$$(scripts/find-python.sh)",python3)
# 1 installs CuPy and PyTorch's CUDA build. Set it on a login node that has no GPU of its own.
CUDA ?= $(if $(wildcard /dev/nvidiactl /dev/dxg),1,0)
RUN := $(if $(VENV),$(VENV)/bin/python,$(PYTHON))
PEER := .venv-mmaction2

.PHONY: setup rebuild demo extract train test lint bench bench-jhmdb gpu-check docker docker-extract

setup: $(if $(VENV),$(VENV)/.installed)

# An environment is rebuilt if it has another Python version, or lacks CUDA and CUDA is 1.
INSTALLED := $(shell $(VENV)/bin/python --version 2>/dev/null) $(file < $(VENV)/.installed)
OUTDATED := $(if $(filter $(file < .python-version).%,$(INSTALLED)),,python)
OUTDATED += $(and $(filter 1,$(CUDA)),$(filter cuda=0,$(INSTALLED)))
INSTALL := $(RUN) -m pip install --quiet --constraint constraints.txt

$(VENV)/.installed: setup.cfg constraints.txt $(if $(strip $(OUTDATED)),rebuild)
	$(PYTHON) -m venv $(and $(filter rebuild,$^),$(wildcard $(VENV)/pyvenv.cfg),--clear) $(VENV)
ifneq ($(CUDA),1)
	$(INSTALL) --no-deps --retries 0 --timeout 20 --index-url https://download.pytorch.org/whl/cpu \
		torch torchvision || echo "PyTorch's CPU builds are unreachable; using PyPI's CUDA builds"
endif
	$(INSTALL) --editable '.[dev,onnx,pose,ray]' $(if $(filter 1,$(CUDA)),--editable '.[cuda]')
	echo cuda=$(CUDA) > $@

demo: setup
	$(RUN) cli.py demo $(ARGS)

extract: setup
	$(RUN) cli.py extract --dataset $(DATASET) --root "$(ROOT)" --out "$(OUT)" --reader $(READER) $(ARGS)

train: setup
	$(RUN) cli.py train $(ARGS)

test: setup
	$(RUN) -m pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: setup
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(if $(VENV),$(VENV)/bin/)lint-imports --no-logo

bench: setup $(PEER)/.installed
	$(RUN) -m benchmarks $(if $(DATA),--data "$(DATA)") --peer $(PEER)/bin/python $(ARGS)

bench-jhmdb: DATASET = jhmdb
bench-jhmdb: setup
	$(RUN) -m benchmarks.jhmdb "$(ROOT)" runs/bench-jhmdb

# mmaction2 gets its own environment, which sees ours so that both use the same PyTorch.
$(PEER)/.installed: benchmarks/mmaction2.txt $(VENV)/.installed
	$(RUN) -m venv --clear $(PEER)
	$(RUN) -c "import site; print(site.getsitepackages()[0])" \
		> "$$($(PEER)/bin/python -c 'import site; print(site.getsitepackages()[0])')/jolo.pth"
	$(PEER)/bin/python -m pip install --quiet --no-deps --requirement $<
	touch $@

gpu-check: setup
	JOLO_REQUIRE_GPU=1 $(RUN) -m pytest -m gpu tests/test_gpu.py tests/test_gpu_training.py
	$(RUN) -m benchmarks $(if $(DATA),--data "$(DATA)") \
		$(if $(wildcard $(PEER)/.installed),--peer $(PEER)/bin/python) gpu_training gpu_extraction gpu

docker:
	docker build --file docker/Dockerfile --target $(TARGET) --tag $(IMAGE) .

docker-extract: docker
	mkdir -p "$(OUT)"
	docker run --rm --init --gpus all --user "$$(id -u):$$(id -g)" \
		--volume "$$(realpath "$(ROOT)")":/data:ro --volume "$$(realpath "$(OUT)")":/out \
		$(IMAGE) extract --dataset $(DATASET) --root /data --out /out --reader $(READER) $(ARGS)
