//! What each metric means, for exporters that show it.

use metrics::{describe_counter, describe_gauge, describe_histogram};

const COUNTERS: &[(&str, &str)] = &[
    ("stampede_requests_total", "Requests to a cache, by how they were answered"),
    ("stampede_route_requests_total", "Reads of an HTTP or gRPC cache, by route and outcome"),
    ("stampede_loads_total", "Loads that have ended, refreshes included"),
    ("stampede_failed_loads_total", "Loads that failed or were rejected"),
    ("stampede_evictions_total", "Entries that were evicted, or not stored, for lack of room"),
    ("stampede_invalidations_total", "Invalidations and expirations that were asked of this node"),
    ("stampede_redis_problems_total", "Problems with Redis, by kind"),
    ("stampede_circuit_opened_total", "Times that a closed circuit opened"),
    ("stampede_circuit_rejected_total", "Calls that a breaker turned away"),
    ("stampede_shed_total", "Calls that a limit turned away"),
    ("stampede_fallback_total", "Rejected calls that went to a fallback"),
    (
        "stampede_write_behind_failures_total",
        "Failed calls of the sink, batches with a key left uninvalidated, and failed commits",
    ),
];

const GAUGES: &[(&str, &str)] = &[
    ("stampede_enabled", "1, or 0 while the cache is switched off"),
    ("stampede_flights", "Loads under way or waiting for another node"),
    ("stampede_memory_entries", "Entries in memory"),
    ("stampede_memory_weight", "The weight of the entries in memory: bytes for HTTP and gRPC"),
    ("stampede_redis_up", "1 while Redis takes reads and scripts, and answers in time"),
    ("stampede_pending_invalidations", "This node's invalidations that Redis does not have yet"),
    ("stampede_circuit_state", "Circuits that are open or half open"),
    ("stampede_limit", "How many calls may be in flight"),
    ("stampede_in_flight", "Calls that are in flight within a limit"),
    ("stampede_queued", "Calls that wait in a limit's queue"),
    ("stampede_write_behind_pending", "Writes that the sink does not have yet"),
];

const HISTOGRAMS: &[(&str, &str)] = &[
    ("stampede_load_seconds", "How long a call of the backend took"),
    ("stampede_redis_seconds", "How long a batch of reads, or a sync of invalidations, took in Redis"),
    ("stampede_queue_wait_seconds", "The wait of calls that queued and were admitted"),
];

pub fn describe() {
    COUNTERS.iter().for_each(|&(name, text)| describe_counter!(name, text));
    GAUGES.iter().for_each(|&(name, text)| describe_gauge!(name, text));
    HISTOGRAMS.iter().for_each(|&(name, text)| describe_histogram!(name, text));
}
