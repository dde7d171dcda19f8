# docs/testing.md explains these targets.

PACKAGES ?= ./...
TESTFLAGS ?=
BENCHFLAGS ?=
SOAKFLAGS ?=
FUZZTIME ?= 10s
GOLANGCI_LINT ?= golangci-lint
RACE ?=

MODULES = $(dir $(shell find . -name go.mod -not -path '*/testdata/*'))
BUILDFLAGS = -trimpath -ldflags '-s -w'

.PHONY: build install test simulate mutations demo bench soak lint fuzz

build:
	CGO_ENABLED=0 go build $(BUILDFLAGS) -o bin/shardproxy ./cmd/shardproxy

install:
	CGO_ENABLED=0 go install $(BUILDFLAGS) ./cmd/shardproxy

test:
	go run $(RACE) ./internal/testkit/cmd/withbroker go test $(RACE) -vet=off -count=1 -timeout=20m $(TESTFLAGS) $(PACKAGES)

# Six scenarios share the seeds.
simulate:
	go test -count=1 -timeout=3h -run 'Chaos|UnderFaults|LatePublishes' -v ./internal/testkit/simulator -seeds 16667

mutations:
	TEST_LONG=1 go test -count=1 -timeout=30m -run Mutations -v ./internal/testkit/simulator

demo:
	@go run ./internal/testkit/cmd/demo

bench:
	go run ./internal/testkit/cmd/bench $(BENCHFLAGS)
ifeq ($(BENCHFLAGS),)
	go run ./internal/testkit/cmd/gossipsim
endif

soak:
	go run ./internal/testkit/cmd/soak $(SOAKFLAGS)

lint:
	@unformatted=$$(gofmt -l .); test -z "$$unformatted" || { echo "run gofmt -w on:" $$unformatted; exit 1; }
	@set -e; for module in $(MODULES); do \
		echo "lint $$module"; \
		(cd $$module && go vet ./... && $(GOLANGCI_LINT) run --config $(CURDIR)/.golangci.yml ./...); \
	done

fuzz:
	@set -e; grep -r --include='*_test.go' -o '^func Fuzz[A-Za-z0-9_]*' . | while IFS=': ' read -r file _ name; do \
		echo "fuzz $$name in $$(dirname $$file)"; \
		go test -C $$(dirname $$file) -run='^$$' -fuzz="^$$name\$$" -fuzztime=$(FUZZTIME); \
	done

-include deploy/*.mk
