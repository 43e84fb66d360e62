# make demo     builds iserd and runs `iserd demo $(ARGS)`
# make check    checks the format, lints what changed, and runs the unit tests and a smoke test
# make test     runs every test, briefly; `make soak` runs them at full length
# make lint     runs the formatters' checks and the linters
# make setup    installs what these need on Debian 12; each of them does its own share
#
# tests/README.md lists the goals for single suites.

MAKEFLAGS += --no-builtin-rules --no-print-directory
.DELETE_ON_ERROR:
.SECONDARY:
.DEFAULT_GOAL := build

JOBS ?= $(shell nproc)
find_files = $(sort $(shell find $(1) -name '$(2)' 2>/dev/null))

# Looked up at each use, since set-up may just have installed it. Cargo counts its own jobs.
CARGO = MAKEFLAGS= $(shell packaging/setup --cargo)
# Debian's Python, which has the packaged pytest and libnbd.
PYTEST := /usr/bin/python3 -m pytest -q tests
RUFF_VERSION := 0.17.8
RUFF := build/ruff-$(RUFF_VERSION)/bin/ruff

# Included files add to these. The longest come first.
TEST_GOALS := test-lab-1 test-lab-2 test-host-sanitized test-rust-sanitized test-ceph test-host test-c test-tsan \
	$(if $(ISERD_SOAK),test-rust)
LINT_GOALS := lint-format lint-shell lint-python lint-rust lint-c
# What the system tests run. It is built before any test starts.
TEST_BUILDS := plain sanitized lab cards c-programs
# The system tests that failed in `make test`, with their causes. They end its output.
FAILURES := build/failures.txt

# $(call side_by_side,N) is a make that runs N more jobs than there are cores.
side_by_side = $(MAKE) --jobs=$$(($(JOBS) + $(1))) --keep-going --output-sync=target

.PHONY: build demo setup test soak lint
build:
	@packaging/setup build
	@$(MAKE) release

demo: build
	@exec "$${CARGO_TARGET_DIR:-target}/release/iserd" demo $(ARGS)

setup:
	@packaging/setup test lint
	@$(MAKE) lab $(RUFF)

# There are two steps because make returns to a goal that waits for a build only after it has started every
# later goal. In one step the longest suites would start last.
# System tests often wait, so two more jobs keep the cores busy. With LINT=1 the linters run among them.
test:
	@packaging/setup test $(if $(LINT),lint)
	@+$(call side_by_side,1) $(TEST_BUILDS)
	@: >$(FAILURES)
	@+ISERD_FAILURES=$(FAILURES) $(call side_by_side,2) $(TEST_BUILDS:%=--assume-old=%) $(TEST_GOALS) \
		$(if $(LINT),$(LINT_GOALS)) || { cat $(FAILURES); exit 1; }

soak:
	@ISERD_SOAK=1 $(MAKE) test
	@$(MAKE) test-simulation
	@$(MAKE) test-install
	@$(MAKE) test-upgrade

lint:
	@packaging/setup lint
	@+$(call side_by_side,1) $(LINT_GOALS)

.PHONY: release plain sanitized lab
release:
	$(CARGO) build --locked --release

# Copied aside, because both builds have one path and later cargo commands replace it.
plain:
	$(CARGO) build --locked --workspace
	@install -Dt build/plain $(addprefix "$${CARGO_TARGET_DIR:-target}"/debug/,iserd libnbdkit_iserd_plugin.so)

sanitized: plain
	$(CARGO) build --locked --features sanitize
	@install -D "$${CARGO_TARGET_DIR:-target}/debug/iserd" build/sanitized/iserd
	@install build/plain/libnbdkit_iserd_plugin.so build/sanitized # nbdkit cannot load a sanitized one

# Without a guest the lab's tests are skipped, and say why.
lab:
	-@tests/lab/prepare-libvirt
	-@tests/lab/prepare && tests/lab/prepare-multipath >/dev/null

.PHONY: test-rust test-rust-sanitized
test-rust:
	$(CARGO) test --locked --workspace

# The unit tests and the simulation, on the same C objects as the daemon that `sanitized` builds.
# Cargo builds a daemon for them too. If that unwinds as tests do, it needs no library of its own.
test-rust-sanitized:
	CARGO_PROFILE_DEV_PANIC=unwind $(CARGO) test --locked --workspace --features sanitize

SEEDS ?= 0..100000

.PHONY: test-simulation
test-simulation:
	ISERD_SEEDS=$(SEEDS) $(CARGO) test --locked --profile simulation --test simulation every_seed -- --nocapture

.PHONY: test-system test-sanitized test-host test-host-sanitized test-ceph test-lab-1 test-lab-2
test-system: plain lab
	ISERD=build/plain/iserd $(PYTEST) $(ARGS)

# Each case runs once, under sanitizers where it can. A soak runs those without them too.
SANITIZED_CASES := (sanitized or not lab) and not unsanitized
PLAIN_CASES := $(if $(ISERD_SOAK),,and not ($(SANITIZED_CASES)))

test-sanitized: sanitized lab
	ISERD=build/sanitized/iserd $(PYTEST) -m '$(SANITIZED_CASES)' $(ARGS)

test-host: plain
	ISERD=build/plain/iserd $(PYTEST) --durations=10 -m 'not lab $(PLAIN_CASES)'

test-host-sanitized: sanitized
	ISERD=build/sanitized/iserd $(PYTEST) --durations=10 -m 'not lab and not ceph and $(SANITIZED_CASES)'

# A goal of their own, since these mostly wait for Ceph's timeouts.
test-ceph: sanitized
	ISERD=build/sanitized/iserd $(PYTEST) --durations=10 -m 'not lab and ceph and $(SANITIZED_CASES)'

# Two guests may run at a time, and each takes half of the cases. A guest with one CPU does the same work in
# less of the host's time. A soak and the sanitized cases have two, to meet races.
PLAIN_GUEST = ISERD_LAB_CPUS=$(or $(ISERD_LAB_CPUS),$(if $(ISERD_SOAK),2,1)) ISERD=build/plain/iserd

test-lab-1 test-lab-2: test-lab-%: plain sanitized lab
	$(PLAIN_GUEST) $(PYTEST) --durations=10 --shard=$*/2 -m 'lab $(PLAIN_CASES)'; plain=$$?; \
	ISERD=build/sanitized/iserd $(PYTEST) --shard=$*/2 -m 'lab and $(SANITIZED_CASES)' && exit $$plain

# The release that test-upgrade starts from, built from this repository's history.
OLD_RELEASE := cdd9613

build/releases/%/iserd:
	rm -rf $(@D)/source
	mkdir -p $(@D)/source
	git archive --output=$(@D)/source.tar $*
	tar -xf $(@D)/source.tar -C $(@D)/source
	$(CARGO) build --locked --manifest-path $(@D)/source/Cargo.toml --target-dir $(@D)/target
	install $(@D)/target/debug/iserd $@

.PHONY: test-upgrade
test-upgrade: plain lab build/releases/$(OLD_RELEASE)/iserd
	ISERD=build/plain/iserd ISERD_OLD=build/releases/$(OLD_RELEASE)/iserd $(PYTEST) -m upgrade $(ARGS)

# C unit tests: each tests/c/<layer>/<name>_test.c is a cmocka program, linked with the whole core.

C_FLAGS := -std=gnu11 -D_GNU_SOURCE -DISERD_CHECKS -Icsrc -Icsrc/include -Itests/c
C_WARNINGS := -Wall -Wextra -Werror
C_SANITIZE := -O2 -g1 -fno-omit-frame-pointer -fsanitize=address,undefined -fno-sanitize-recover=all
C_LIBS := -libverbs -lrdmacm -lisal -luring -lcmocka -pthread

C_SHARED := $(call find_files,csrc tests/c/support,*.c)
C_TESTS := $(call find_files,tests/c,*_test.c)
C_OBJECTS := $(patsubst %.c,build/obj/%.o,$(C_SHARED))
C_PROGRAMS := $(patsubst tests/c/%.c,build/c/%,$(C_TESTS))

build/obj/%.o: %.c
	@mkdir -p $(@D)
	@echo "  CC  $<"
	@$(CC) $(C_FLAGS) $(C_WARNINGS) $(C_SANITIZE) -MMD -MP -c $< -o $@

build/c/%_test: build/obj/tests/c/%_test.o $(C_OBJECTS)
	@mkdir -p $(@D)
	@echo "  LD  $@"
	@$(CC) $(C_SANITIZE) $^ $(C_LIBS) -o $@

-include $(call find_files,build/obj,*.d)

.PHONY: test-c c-programs
c-programs: $(C_PROGRAMS)

# The lab runs this one on its RDMA devices. test-c waits for it too, or two makes would build it at once.
test-system test-lab-1 test-lab-2 test-c: build/c/fabric/verbs_test

# For a make inside a recipe: it uses every core, unless it shares the jobs of an outer one.
ALL_CORES = $(if $(filter -j%,$(MAKEFLAGS)),,-j$(JOBS))
# $(call run_each,PROGRAMS) runs them all, and then names those that failed.
run_each = failed=; for program in $(1); do \
		echo "== $$program"; timeout $(if $(ISERD_SOAK),3600,300) $$program || failed="$$failed $$program"; \
	done; [ -z "$$failed" ] || { echo "failed:$$failed" >&2; exit 1; }

test-c:
	@$(MAKE) $(ALL_CORES) c-programs
	@$(call run_each,$(C_PROGRAMS))

# The C tests of the layers that start threads, again under ThreadSanitizer, which excludes ASan.

TSAN := -O1 -g1 -fsanitize=thread
TSAN_OBJECTS := $(patsubst %.c,build/tsan/obj/%.o,$(C_SHARED) tests/c/tsan_shims.c)
TSAN_PROGRAMS := $(patsubst build/c/%,build/tsan/%,\
	$(filter build/c/reactor/% build/c/store/% build/c/engine/% %_threads_test,$(C_PROGRAMS)))

build/tsan/obj/%.o: %.c
	@mkdir -p $(@D)
	@echo "  CC  $< (TSan)"
	@$(CC) $(C_FLAGS) $(TSAN) -MMD -MP -c $< -o $@

build/tsan/%_test: build/tsan/obj/tests/c/%_test.o $(TSAN_OBJECTS)
	@mkdir -p $(@D)
	@echo "  LD  $@"
	@$(CC) $(TSAN) -Wl,--wrap=siglongjmp,--wrap=pthread_attr_setstacksize $^ $(C_LIBS) -o $@

-include $(call find_files,build/tsan/obj,*.d)

.PHONY: test-tsan
test-tsan: $(TSAN_PROGRAMS)
	@$(call run_each,$^)

# The library that imitates RDMA cards, and a program that tries it out. The harness builds them too.

CARD_FLAGS := $(C_FLAGS) $(C_WARNINGS) -O2 -g

build/cards/libcards.so: $(wildcard tests/cards/*.[ch])
	@mkdir -p $(@D)
	@echo "  CC  $@"
	@$(CC) $(CARD_FLAGS) -shared -fPIC -fvisibility=hidden $(filter %.c,$^) -pthread -o $@

build/cards/offender: $(wildcard tests/cards/offender/*.[ch])
	@mkdir -p $(@D)
	@echo "  CC  $@"
	@$(CC) $(CARD_FLAGS) $(filter %.c,$^) -libverbs -lrdmacm -o $@

.PHONY: cards
cards: build/cards/libcards.so build/cards/offender

test-system test-lab-1 test-lab-2 test-sanitized test-upgrade: cards

# Linters

SOURCE_FOLDERS := $(wildcard .ci benches csrc packaging plugin tests)
C_FILES = $(call find_files,$(SOURCE_FOLDERS),*.c)
C_HEADERS = $(call find_files,$(SOURCE_FOLDERS),*.h)
SHEBANG := ^\#!.*\b(ba)?sh$$
SHELL_SCRIPTS = $(shell grep -rlIE '$(SHEBANG)' $(SOURCE_FOLDERS))

$(RUFF):
	/usr/bin/python3 -m venv build/ruff-$(RUFF_VERSION)
	$(@D)/pip install --quiet ruff==$(RUFF_VERSION)

.PHONY: format lint-format lint-rust lint-c lint-shell lint-python
format: $(RUFF)
	$(CARGO) fmt --all
	@clang-format -i $(C_FILES) $(C_HEADERS)
	$(RUFF) format

lint-format: $(RUFF)
	$(CARGO) fmt --all --check
	@clang-format --dry-run --Werror $(C_FILES) $(C_HEADERS)
	$(RUFF) format --diff --quiet

lint-rust:
	$(CARGO) clippy --locked --workspace --all-targets -- --deny warnings

lint-c: $(patsubst %.c,build/lint/%.ok,$(C_FILES))

# With the optimiser, which some of gcc's warnings need.
build/lint/%.ok: %.c .clang-tidy
	@mkdir -p $(@D)
	@$(CC) $(C_FLAGS) $(C_WARNINGS) -O2 -MMD -MP -MT $@ -MF $(@:.ok=.d) -c $< -o $(@:.ok=.o)
	@nice clang-tidy --quiet $< -- $(C_FLAGS) -fno-caret-diagnostics
	@touch $@

-include $(call find_files,build/lint,*.d)

lint-shell:
	shellcheck $(SHELL_SCRIPTS)

lint-python: $(RUFF)
	$(RUFF) check --quiet

# The contributor's loop

# A file has changed if it differs from the last commit that HEAD shares with BASE, or is new and not ignored.
BASE ?= main
CHANGED = $(wildcard $(shell git diff --name-only "$$(git merge-base HEAD $(BASE) || echo HEAD)"; \
	git ls-files --others --exclude-standard))
# A header is linted through the C file of its name.
lint_goals_for = $(if $(filter %.rs %Cargo.toml,$(1)),lint-rust) \
	$(if $(filter tests/fuzz/rust/% src/proto/% src/text.rs,$(1)),lint-fuzz-rust) \
	$(if $(filter %.py,$(1)),lint-python) \
	$(if $(filter $(SHELL_SCRIPTS),$(1)),lint-shell) \
	$(patsubst %.c,build/lint/%.ok,$(sort $(filter $(C_FILES),$(1:.h=.c))))

.PHONY: check test-unit test-smoke
check:
	@packaging/setup test lint
	@+$(call side_by_side,1) test-smoke test-c test-unit lint-format $(call lint_goals_for,$(CHANGED))

test-unit:
	$(CARGO) test --locked --workspace --lib

test-smoke:
	@$(MAKE) plain
	ISERD=build/plain/iserd $(PYTEST) -m smoke

include $(wildcard tests/fuzz/fuzz.mk benches/bench.mk packaging/deb.mk)
