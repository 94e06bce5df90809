# Images, manifests, and the tests of both. The Makefile includes this.
DEPLOY := .tools/deploy
DEPLOY_TOOLS := docker-compose=5.5.1 etcd=3.4.16 kubernetes-client=1.34.3 kubernetes-helm=4.2.0 \
	kubernetes-server=1.34.3
DEPLOY_PATH = PATH="$(CURDIR)/$(BIN):$(CURDIR)/$(DEPLOY)/conda/bin:$(CURDIR)/$(DEPLOY)/bin:$$PATH:$(CURDIR)/.tools/conda/bin"
# The stand-in base image is Debian 12, from where this machine gets its own packages.
DEBIAN_SOURCES ?= $(wildcard /etc/apt/sources.list.d/debian.sources)
BASE_PACKAGES := base-files,coreutils,dash,python3,python3-venv,libstdc++6
# Unpacked and not configured, which takes seconds where a bootstrap takes minutes.
UNPACK := mmdebstrap --quiet --variant=extract --format=tar --aptopt='Acquire::Retries "3"' \
	--aptopt='Acquire::Check-Valid-Until "false"' --aptopt='Acquire::Check-Date "false"'

.PHONY: test-deploy deploy-tools manifests

# It needs root, micromamba, and Debian's docker.io, iptables, iproute2 and mmdebstrap.
test-deploy: deploy-tools .tools/conda/.installed
	$(DEPLOY_PATH) scripts/deploy-sandbox.sh $(DEPLOY) pytest tests/deploy $(PYTEST_ARGS)

deploy-tools: install
	@$(MAKE) --no-print-directory --jobs 3 \
		$(addprefix $(DEPLOY)/,conda/.installed base.tar wheels/.downloaded bin/.installed)

manifests: $(DEPLOY)/conda/.installed
	$(DEPLOY_PATH) scripts/render-manifests.sh deploy/kubernetes

$(DEPLOY)/conda/.installed: deploy/deploy.mk
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge $(DEPLOY_TOOLS)
	@touch $@

$(DEPLOY)/base.tar: deploy/deploy.mk
	@mkdir -p $(@D)
	$(UNPACK) --include=$(BASE_PACKAGES) bookworm $@.part $(DEBIAN_SOURCES)
	@mv $@.part $@

# Debian's Prometheus, as conda-forge's has no promtool. Installing it would start a service.
$(DEPLOY)/bin/.installed: deploy/deploy.mk
	@mkdir -p $(@D)
	$(UNPACK) --include=prometheus bookworm $@.tar $(DEBIAN_SOURCES)
	tar --extract --file $@.tar --directory $(@D) --strip-components 3 \
		./usr/bin/prometheus ./usr/bin/promtool
	@rm $@.tar && touch $@

# What the four CPU images install. The builds have no other way to reach an index.
$(DEPLOY)/wheels/.downloaded: pyproject.toml constraints.txt deploy/docker/constraints.txt \
		deploy/docker/requirements.py
	rm -rf $(@D) && mkdir -p $(@D)
	for worker in pytorch tensorflow tflite caffe; do \
		$(BIN)/python deploy/docker/requirements.py $$worker cpu || exit; done >$(@D)/requirements.txt
	$(BIN)/pip download --quiet --dest $(@D) --only-binary :all: --python-version 3.11 \
		--constraint deploy/docker/constraints.txt --requirement $(@D)/requirements.txt hatchling
	@touch $@
