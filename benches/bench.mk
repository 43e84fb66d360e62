# make bench   measures a release build, and rewrites the tables and the chart of docs/performance.md
#
# BENCHES chooses among the scripts; BENCH_ROUNDS and BENCH_SECONDS set the length of each comparison.
# BENCH_LOGS names a folder in which to keep the logs.

BENCHES ?= compare instructions verbs mounted queues scale fleet neighbours throttling faults ceph

build/bench/%: benches/%.c
	@mkdir -p $(@D)
	$(CC) $(C_FLAGS) $(C_WARNINGS) -O2 $< -o $@

.PHONY: bench
bench:
	@packaging/setup test bench
	@$(MAKE) release lab build/bench/floor build/bench/null_peer build/bench/paced
	@set -e; for script in $(BENCHES); do \
		ISERD="$${CARGO_TARGET_DIR:-target}/release/iserd" benches/$$script.py; \
	done

# The goals below measure the release build, or the binary that ISERD names.
BENCH_BUILD := $(if $(ISERD),,release)
BENCH_BINARY := ISERD="$(or $(ISERD),$${CARGO_TARGET_DIR:-target}/release/iserd)"

.PHONY: bench-ceph bench-counts bench-faults bench-mounted bench-neighbours bench-throttling bench-versus

# An RBD LUN beside tgt's, and failovers. PARTS=speed, failover or scale runs only that.
bench-ceph: $(BENCH_BUILD) lab
	@packaging/setup test bench
	@$(BENCH_BINARY) benches/ceph.py $(PARTS)

# Prints counts for each I/O over verbs, and changes no page.
bench-counts: $(BENCH_BUILD) lab cards
	@$(BENCH_BINARY) benches/verbs_counts.py

# iserd beside dm-multipath. With FAULTS='hung mute' it runs only those, and changes no page.
bench-faults: $(BENCH_BUILD) lab build/bench/paced
	@$(BENCH_BINARY) benches/faults.py $(FAULTS)

# Attached devices beside the kernel's iSER initiator. MODES=counted or MODES=timed runs only that half.
bench-mounted: $(BENCH_BUILD) lab
	@$(BENCH_BINARY) benches/mounted.py $(MODES)

# A light client beside a flooding neighbour, and beside a hung one.
bench-neighbours: $(BENCH_BUILD)
	@$(BENCH_BINARY) benches/neighbours.py

# How closely each limit is held, and what a neighbour gets meanwhile.
bench-throttling: $(BENCH_BUILD)
	@$(BENCH_BINARY) benches/throttling.py

# One export's rates and depth, beside those of the binary that OLD names. It changes no page.
bench-versus: $(BENCH_BUILD)
	@$(BENCH_BINARY) benches/versus.py $(OLD)
