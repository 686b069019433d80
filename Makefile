PYTHON ?= python3
BIN := .venv/bin
SOURCE := lm_human_preference_details
EXTRAS := benchmark,dev,gym,label,lora,openrlbenchmark,quantise,xlsx

.PHONY: install demo benchmark test test-browser test-firefox test-slow test-gpu lint

install: .venv/installed-benchmark

demo: .venv/installed
	$(BIN)/python $(SOURCE)/train_both_accelerate.py --preset demo

benchmark: .venv/installed-benchmark
	$(BIN)/python benchmark/launch.py --presets mini

test: lint
	$(BIN)/pytest -n 2 --dist worksteal

# These two need chromium or firefox-esr on PATH, and fail without it.
test-browser: .venv/installed-dev
	REQUIRE_BROWSER=1 $(BIN)/pytest -m slow tests/extras/test_label_page.py tests/extras/test_label_path.py tests/extras/test_gym_page.py

test-firefox: .venv/installed-dev
	REQUIRE_BROWSER=1 $(BIN)/pytest -m slow tests/extras/test_label_firefox.py

test-slow: .venv/installed-dev
	OMP_NUM_THREADS=$$(getconf _NPROCESSORS_ONLN) $(BIN)/pytest -m slow

test-gpu: .venv/installed-dev
	$(BIN)/python tests/on_gpu.py

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy $(SOURCE) benchmark

# Poetry turns its lock file into constraints, and pip installs. Unlike `poetry install`,
# that keeps a CPU-only build of torch if pip has one, and then fetches no CUDA package.
.venv/constraints.txt: pyproject.toml poetry.lock
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info[:2] <= (3, 14) or sys.exit("The locked torch needs Python 3.11 to 3.14. Name one, as in: make PYTHON=python3.14")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PYTHON) -m venv .venv/poetry
	.venv/poetry/bin/pip install -q poetry==2.5.3 poetry-plugin-export
	.venv/poetry/bin/poetry export -q -f constraints.txt --without-hashes --all-extras -o $@

.venv/installed: .venv/constraints.txt
	$(BIN)/python -m pip install -q -c $< -e .
	touch $@

.venv/installed-benchmark: .venv/constraints.txt
	$(BIN)/python -m pip install -q -c $< -e '.[benchmark]'
	touch $@ .venv/installed

.venv/installed-dev: .venv/constraints.txt
	$(BIN)/python -m pip install -q -c $< -e '.[$(EXTRAS)]'
	touch $@ .venv/installed .venv/installed-benchmark
