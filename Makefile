PYTHON ?= python3
# A known build of torch. Its CPU wheel is enough for everything here.
TORCH ?= torch==2.13.0
# Decodes sound and video in the tests. Each release fits few builds of torch, and this one fits that above.
TORCHCODEC ?= torchcodec==0.11.1
OLDER_DATASETS := 3.6 4.8
# `make test-older ON_OLDER=` runs the slow tests on those versions too.
ON_OLDER ?= not slow
UPSTREAM := datasets huggingface_hub fsspec pyarrow accelerate transformers lightning torchdata

BIN := .venv/bin
# Most of what is installed is never imported, and compiling all of it would take minutes.
INSTALL := -m pip install --no-compile --quiet --disable-pip-version-check
PYTEST := -m pytest -q --disable-plugin-autoload -p xdist -p pytest_timeout -n 2 --dist loadfile --no-loadscope-reorder
export HF_UPDATE_DOWNLOAD_COUNTS := 0
export HF_HUB_DISABLE_TELEMETRY := 1
export AWS_EC2_METADATA_DISABLED := true
# Or each process that a test starts would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-elastic test test-quick test-prereleases lint test-newest test-older benchmark notebooks
.PRECIOUS: .venv/with-% .venv-datasets-%/ready

demo: .venv/with-demo
	HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 $(BIN)/python examples/demo.py

demo-elastic: .venv/with-demo
	HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 $(BIN)/python examples/elastic.py

test: .venv/with-dev
	$(MAKE) --no-print-directory --jobs=3 lint $(OLDER_DATASETS:%=.venv-datasets-%/ready)
	$(MAKE) --no-print-directory test-newest test-older

test-quick: .venv/with-dev
	$(BIN)/python $(PYTEST) -m "not slow"

# This leaves the pre-releases in .venv.
test-prereleases: .venv/with-dev
	$(BIN)/python $(INSTALL) --upgrade --pre $(UPSTREAM)
	$(BIN)/python $(PYTEST)

lint: .venv/with-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-newest: .venv/with-dev
	$(BIN)/python $(PYTEST)

test-older: $(OLDER_DATASETS:%=.venv-datasets-%/ready)
	for version in $(OLDER_DATASETS); do .venv-datasets-$$version/bin/python $(PYTEST) tests/hf -m "$(ON_OLDER)" || exit 1; done

benchmark: .venv/with-benchmarks
	$(BIN)/python benchmarks/run.py $(SECTIONS)

# Stores the notebooks' outputs, and draws the pictures of the README and the manual.
notebooks: .venv/with-notebooks
	$(BIN)/python notebooks/refresh.py
	HF_HUB_OFFLINE=1 $(BIN)/python examples/draw_split.py docs/split.svg
	HF_HUB_OFFLINE=1 $(BIN)/python examples/draw_loss_curve.py docs/loss-curve.svg

.venv/with-%: pyproject.toml Makefile
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) $(TORCH)
	$(BIN)/python $(INSTALL) --editable '.[$*]'
	$(if $(filter dev,$*),$(BIN)/python $(INSTALL) --no-deps $(TORCHCODEC))
	touch $@

# These see the main environment behind their own, so only what must differ is installed again.
.venv-datasets-%/ready: .venv/with-dev
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/main.pth"
	$(@D)/bin/python $(INSTALL) --no-warn-conflicts 'datasets==$*.*' 'huggingface_hub<$(if $(filter 3.%,$*),1,2)'
	touch $@
