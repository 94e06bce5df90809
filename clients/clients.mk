# The Java, Node and Go clients. Java and Go build from Debian's packages, whose release pins their
# versions, so that neither Maven Central nor a Go module proxy is needed. Node's are in its lock file.
LANGUAGE_PACKAGES := \
	protobuf-compiler libprotobuf-dev \
	openjdk-17-jdk-headless maven protobuf-compiler-grpc-java-plugin libgrpc-java libprotobuf-java \
	libnetty-java libnetty-tcnative-java libnetty-tcnative-jni libperfmark-java libguava-java libgoogle-gson-java \
	libgeronimo-annotation-1.3-spec-java libmaven-resources-plugin-java \
	libmaven-compiler-plugin-java libmaven-jar-plugin-java libsurefire-java \
	libexec-maven-plugin-java libbuild-helper-maven-plugin-java \
	libmaven-javadoc-plugin-java libmaven-source-plugin-java \
	golang-go protoc-gen-go protoc-gen-go-grpc golang-google-grpc-dev golang-google-protobuf-dev \
	golang-github-golang-protobuf-1-5-dev

PROTOS := $(shell find protos -name '*.proto')
# These halve the time of a JVM that runs for seconds.
BRIEF_JVM := -XX:TieredStopAtLevel=1 -XX:+UseSerialGC
JAVA_TARGET := clients/java/target
JAVA_CLASSPATH = $$(cat $(JAVA_TARGET)/classpath)
# Debian's Go libraries are in a GOPATH, so the module is linked into one.
GO_PATH := $(CURDIR)/clients/go/.gopath
GO := cd $(GO_PATH)/src/outboard && GO111MODULE=off GOFLAGS= GOPATH=$(GO_PATH):/usr/share/gocode go

.PHONY: language-tools test-languages java-client node-client go-client go-module generate-go

# Installing what is missing needs root. node-client installs its own tools, while the others build.
language-tools:
	scripts/install-debian.sh $(LANGUAGE_PACKAGES)

test-languages: install
	scripts/generate-go.sh --check
	$(MAKE) --jobs=3 --output-sync java-client node-client go-client
	PATH="$(CURDIR)/$(BIN):$$PATH:$(CURDIR)/.tools/conda/bin" $(BIN)/pytest tests/languages

# Each of these three builds a library, lints it, and builds the programs that the tests run.
java-client: $(JAVA_TARGET)/classpath
	javac $(BRIEF_JVM:%=-J%) -Xlint:all,-path -Xdoclint:all,-missing -Werror -encoding UTF-8 -implicit:none -proc:none \
		-cp $(JAVA_CLASSPATH) -d $(JAVA_TARGET)/programs \
		clients/java/src/main/*/outboard/*.java clients/java/examples/*.java clients/java/test/*.java
	rm -r $(JAVA_TARGET)/programs/outboard

node-client: clients/node/node_modules/.package-lock.json
	cd clients/node && npm pack --silent && npm run --silent lint

go-client: go-module
	! gofmt -l clients/go/*.go clients/go/examples clients/go/internal | grep .
	mkdir -p $(GO_PATH)/src && ln -sfn ../.. $(GO_PATH)/src/outboard
	$(GO) install outboard/internal/puppet outboard/internal/scenarios
	$(GO) test -c -vet=off -o $(GO_PATH)/bin/outboard.test outboard
	$(GO) vet outboard outboard/examples/ticketrouter outboard/internal/puppet outboard/internal/scenarios

# It needs neither Go nor protoc.
go-module:
	cd clients/go && tar --create --gzip --file outboard-0.1.0.tar.gz --transform 's,^,outboard/,' \
		--exclude '*_test.go' go.mod *.go pb --directory $(CURDIR) LICENSE

generate-go: install
	scripts/generate-go.sh

$(JAVA_TARGET)/classpath: clients/java/pom.xml $(wildcard clients/java/src/main/*/outboard/*) $(PROTOS)
	rm -rf $(JAVA_TARGET)
	cd clients/java && MAVEN_OPTS="$(BRIEF_JVM)" mvn --batch-mode --quiet -Ddebian --settings debian-settings.xml package

clients/node/node_modules/.package-lock.json: clients/node/package-lock.json
	cd clients/node && npm ci --silent --ignore-scripts --no-audit
	@touch $@
