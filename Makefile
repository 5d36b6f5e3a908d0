# Every target installs what it needs into a virtual environment in this folder.

PYTHON ?= $(shell for python in python3.11 python3.12 python3.13 python3; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	&& echo $$python && break; done)

INSTALL = .venv/bin/python -m pip install --quiet -c requirements/constraints.txt
# The test environments are large, and uv fills them several times faster than pip.
FAST_INSTALL = $(@D)/bin/uv pip install --quiet --python $(@D)/bin/python
INPUTS = pyproject.toml $(wildcard requirements/*.txt)
PYTEST = -m pytest -n 2 --dist loadfile --durations 10
# Two workers share the cores, and the tests' tensors are too small to gain from threads.
ONE_THREAD = OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
OLD_TESTS = tests/tensorflow tests/capture tests/notebook tests/report

# uv compiles nothing, so Python must keep what it compiles: the tests start many processes.
unexport PYTHONDONTWRITEBYTECODE

# The front end is built once, here, and not again by each install of the package.
export SKIP_JUPYTER_BUILDER = 1
NPM = PATH="$(CURDIR)/.venv-node/bin:$$PATH" npm --prefix labextension
FRONTEND = labextension/dist/package.json
EXTENSIONS = .venv/share/jupyter/labextensions

.PHONY: demo lab frontend test test-old benchmark lint format clean

demo: .venv/.demo
	@.venv/bin/python examples/run.py examples/triplet_loss.ipynb

lab: .venv/.lab $(FRONTEND)
	mkdir -p $(EXTENSIONS)
	rm -rf $(EXTENSIONS)/jupyter-gradscope
	cp -R labextension/dist $(EXTENSIONS)/jupyter-gradscope
	PATH="$(CURDIR)/.venv/bin:$$PATH" jupyter lab examples/tour.ipynb $(LAB_OPTIONS)

frontend: $(FRONTEND)

test: .venv/.test $(FRONTEND)
	$(ONE_THREAD) .venv/bin/python $(PYTEST)

# TensorFlow 2.19 and IPython 8, without PyTorch.
test-old: .venv-old/.test
	$(ONE_THREAD) .venv-old/bin/python $(PYTEST) -m "not slow" $(OLD_TESTS)

benchmark: .venv/.test
	.venv/bin/python -m benchmarks

lint: .venv/.test labextension/node_modules/typescript
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	$(NPM) run --silent lint

format: .venv/.test labextension/node_modules/typescript
	.venv/bin/ruff check --fix .
	.venv/bin/ruff format .
	$(NPM) run --silent format

clean:
	rm -rf .venv .venv-old .venv-node jupyter_gradscope/views/panel/static
	rm -rf labextension/node_modules labextension/lib labextension/dist

.venv/pyvenv.cfg .venv-old/pyvenv.cfg .venv-node/pyvenv.cfg:
	@test -n "$(PYTHON)" || { echo "Python 3.11 or newer is needed: make PYTHON=/path/to/python"; exit 1; }
	$(PYTHON) -m venv $(@D) || { rm -f $@; exit 1; }

.venv/.demo: $(INPUTS) | .venv/pyvenv.cfg
	$(INSTALL) -e ".[torch]"
	@touch $@

.venv/.lab: $(INPUTS) | .venv/pyvenv.cfg
	$(INSTALL) -e ".[torch,lab]"
	@touch $@ .venv/.demo

# PyTorch comes through pip, whose configuration may choose the build.
.venv/.test: $(INPUTS) | .venv/pyvenv.cfg
	$(INSTALL) --no-compile uv torch
	$(FAST_INSTALL) -c requirements/constraints.txt -e ".[torch,tensorflow,jax,lab]" \
		-r requirements/test.txt -r requirements/libraries.txt \
		-r requirements/browser.txt -r requirements/lint.txt
	@touch $@ .venv/.demo .venv/.lab

.venv-old/.test: $(INPUTS) | .venv-old/pyvenv.cfg
	.venv-old/bin/python -m pip install --quiet -c requirements/constraints.txt uv
	$(FAST_INSTALL) -c requirements/constraints-old.txt -e ".[tensorflow]" -r requirements/test.txt
	@touch $@

.venv-node/.tools: requirements/frontend.txt requirements/constraints.txt | .venv-node/pyvenv.cfg
	.venv-node/bin/python -m pip install --quiet -c requirements/constraints.txt -r $<
	@touch $@

# Named for a development package, since `pip install .` leaves only those that a build needs.
labextension/node_modules/typescript: labextension/package-lock.json | .venv-node/.tools
	$(NPM) ci --ignore-scripts
	@touch $@

$(FRONTEND): labextension/node_modules/typescript labextension/package.json \
		$(shell find labextension/src labextension/schema -type f)
	$(NPM) run --silent build
