GUEST_TESTS = cargo test --locked --test guest --
BPF_SOURCES = $(wildcard bpf/* integration-tests/guest/*.bpf.c)
SCRIPTS = .ci/run scripts/*.sh integration-tests/guest/*.sh integration-tests/guest/payload/boot.sh \
	integration-tests/guest/payload/runc
# Real machines' hwloc exports to check placement on, where there are some.
export TEMPER_TOPOLOGIES ?= $(abspath ../shared/topologies)

.PHONY: build demo test test-kernels test-workloads soak bench-scheduler lint format

build:
	@scripts/install-packages.sh build guest
	cargo build --locked --bins --examples

demo: build
	@cargo run --locked --quiet --example demo

test: build
	cargo test --locked

test-kernels: build
	@scripts/install-packages.sh kernel
	TEMPER_KERNEL=6.12 $(GUEST_TESTS) --skip fallback::
	$(GUEST_TESTS)

test-workloads: build
	$(GUEST_TESTS) --ignored workloads::

soak: build
	TEMPER_SOAK_SECONDS=1800 $(GUEST_TESTS) soak::

bench-scheduler: build
	@cargo run --locked --quiet --example bench

lint:
	@scripts/install-packages.sh build lint
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	clang-format-19 --dry-run --Werror $(BPF_SOURCES)
	clang-tidy-19 --quiet bpf/temper.bpf.c -- -target bpf -mcpu=v3 -O2 -Wall \
		-isystem "$$(ls -dt $${CARGO_TARGET_DIR:-target}/debug/build/libbpf-sys-*/out/include | head -n 1)"
	shellcheck -x $(SCRIPTS)
	flake8 --max-line-length 100 integration-tests/guest/payload/workloads

format:
	cargo fmt
	clang-format-19 -i $(BPF_SOURCES)
