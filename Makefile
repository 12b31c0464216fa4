PYTHON ?= python3
STORES ?= redis mysql mariadb postgresql sqlite

.PHONY: demo test chaos bench

demo: .venv-demo/ready
	@.venv-demo/bin/python -m example $(ARGS)

test: .venv-tox/ready
	.venv-tox/bin/tox $(ARGS)

chaos: .venv-tox/ready
	.venv-tox/bin/tox -e chaos -- $(ARGS) $(STORES)

bench: .venv-tox/ready
	.venv-tox/bin/tox -e bench -- $(ARGS)

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable ".[postgres,web]"
	@touch $@

.venv-tox/ready:
	$(PYTHON) -m venv .venv-tox
	.venv-tox/bin/pip install --quiet "tox>=4"
	@touch $@
