# docs/deploying.md explains these targets.

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo devel)
IMAGE ?= shardproxy:dev
IMAGE_ARCH ?= $(shell go env GOHOSTARCH 2>/dev/null)
CA_BUNDLE ?= $(firstword $(wildcard /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt /etc/ssl/cert.pem))
PLATFORMS ?= linux_amd64 linux_arm64 darwin_amd64 darwin_arm64

# $(call compile,OS ARCH,FILE)
compile = CGO_ENABLED=0 GOOS=$(word 1,$(1)) GOARCH=$(word 2,$(1)) go build -trimpath \
	-ldflags '-s -w -X github.com/shardproxy/shardproxy/internal/support/buildinfo.version=$(VERSION)' -o $(2) ./cmd/shardproxy
SHA256SUM = $(if $(shell command -v sha256sum),sha256sum,shasum -a 256)
# Archives name no account of the machine that made them.
TAR = COPYFILE_DISABLE=1 tar --numeric-owner $(if $(findstring GNU,$(shell tar --version)),--owner 0 --group 0,--uid 0 --gid 0)
DOCKER_BUILD = docker build $(IMAGE_ARCH:%=--platform linux/%) --tag $(IMAGE)
ARCHIVES = $(PLATFORMS:%=archive-%)

.PHONY: image image-files release release-folder $(ARCHIVES) test-containers

ifeq ($(and $(shell command -v go),$(CA_BUNDLE)),)
image:
	$(DOCKER_BUILD) --build-arg VERSION=$(VERSION) .
else
image: image-files
	$(DOCKER_BUILD) --file Dockerfile --target prebuilt dist/image
endif

image-files:
	rm -rf dist/image
	mkdir -p dist/image/etc/ssl/certs
	cp $(CA_BUNDLE) dist/image/etc/ssl/certs/ca-certificates.crt
	$(call compile,linux $(IMAGE_ARCH),dist/image/usr/local/bin/shardproxy)
	chmod -R u=rwX,go=rX dist/image

release: $(ARCHIVES)
	cd dist/release && $(SHA256SUM) *.tar.gz > SHA256SUMS

release-folder:
	rm -rf dist/release dist/stage
	mkdir -p dist/release

$(ARCHIVES): folder = shardproxy_$(VERSION)_$*
$(ARCHIVES): archive-%: release-folder
	$(call compile,$(subst _, ,$*),dist/stage/$(folder)/shardproxy)
	cp -R $(wildcard README.md LICENSE*) docs deploy dist/stage/$(folder)
	find dist/stage/$(folder)/deploy \( -name '*.go' -o -name '*.mk' \) -delete
	$(TAR) -czf dist/release/$(folder).tar.gz -C dist/stage $(folder)

test-containers: image
	TEST_SHARDPROXY_IMAGE=$(IMAGE) go test -C testcontainers -count=1 $(TESTFLAGS) ./...
