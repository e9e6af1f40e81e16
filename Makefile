# Each target sets up what it needs. PYTHON must be 3.11 or later.
PYTHON ?= python3

# Tests and benchmarks start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test demo desk workers bench soak

test: .venv-test/ready
	.venv-test/bin/pytest --numprocesses=auto --dist=worksteal $(ARGS)

# With MODEL=provider:name, that model. Without, a local one, downloaded on first use.
demo: .venv-demo/ready
	@$(if $(MODEL),,.venv-demo/bin/python scripts/local_model.py --) .venv-demo/bin/python examples/demo.py

# The Django support desk, with a model chosen as for `demo`. See examples/support_desk/README.md.
desk: .venv-desk/ready
	@$(if $(MODEL),,.venv-desk/bin/python scripts/local_model.py --) .venv-desk/bin/python examples/support_desk/manage.py demo $(PORT)

# A chat with its turns on a Celery worker. It needs redis-server, and takes MODEL as `demo` does.
workers: .venv-workers/ready
	@$(if $(MODEL),,.venv-workers/bin/python scripts/local_model.py --) .venv-workers/bin/python examples/workers/run.py

bench: .venv-bench/ready
	.venv-bench/bin/python benchmarks/compare.py $(ARGS)

soak: .venv-test/ready
	.venv-test/bin/python benchmarks/soak.py $(ARGS)

.venv-test/ready: INSTALL = -e '.[test]'
.venv-demo/ready: INSTALL = -e '.[local-model]'
.venv-desk/ready: INSTALL = -e '.[django,celery,redis,prices,local-model]'
.venv-workers/ready: INSTALL = -e '.[flask,celery,redis,local-model]'
.venv-bench/ready: INSTALL = -e . -r benchmarks/requirements.txt
.venv-bench/ready: benchmarks/requirements.txt

# The compat mode puts the checkout on the path, where a type checker can find it too.
.venv-%/ready: setup.cfg pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --config-settings editable_mode=compat $(INSTALL)
	@touch $@
