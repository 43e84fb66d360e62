/* Counting finished I/O. Counters belong to one reactor; the control plane asks for copies. */
#pragma once

#include "base/common.h"
#include "iserd/core.h"

static inline void stats_record(struct iserd_io_stats *stats, enum iserd_io_kind kind, uint64_t bytes,
				uint64_t nanoseconds, bool failed)
{
	struct iserd_io_counters *counters = &stats->kinds[kind];
	uint64_t microseconds = nanoseconds / 1000;
	uint32_t bucket = microseconds ? 64 - (uint32_t)__builtin_clzll(microseconds) : 0;
	counters->operations++;
	counters->nanoseconds += nanoseconds;
	counters->latency[min32(bucket, ISERD_LATENCY_BUCKETS - 1)]++;
	if (unlikely(failed))
		counters->errors++;
	else
		counters->bytes += bytes;
}

static inline void stats_add(struct iserd_io_stats *sum, const struct iserd_io_stats *more)
{
	sum->in_flight += more->in_flight;
	for (size_t kind = 0; kind < ISERD_IO_KINDS; kind++) {
		struct iserd_io_counters *to = &sum->kinds[kind];
		const struct iserd_io_counters *from = &more->kinds[kind];
		to->operations += from->operations;
		to->bytes += from->bytes;
		to->errors += from->errors;
		to->nanoseconds += from->nanoseconds;
		for (size_t bucket = 0; bucket < ISERD_LATENCY_BUCKETS; bucket++)
			to->latency[bucket] += from->latency[bucket];
	}
}
