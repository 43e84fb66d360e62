//! The header's plain types and constants under Rust names. `csrc/include/iserd` documents them.

pub use super::sys::{
    ISERD_CACHE_OFF as CACHE_OFF, ISERD_CACHE_ON as CACHE_ON,
    ISERD_CACHE_UNSTATED as CACHE_UNSTATED, ISERD_DURABILITY_FUA as DURABILITY_FUA,
    ISERD_DURABILITY_REPLAY as DURABILITY_REPLAY, ISERD_DURABILITY_TARGET as DURABILITY_TARGET,
    ISERD_IO_FLUSH as IO_FLUSH, ISERD_IO_KINDS as IO_KINDS, ISERD_IO_READ as IO_READ,
    ISERD_IO_WRITE as IO_WRITE, ISERD_LATENCY_BUCKETS as LATENCY_BUCKETS,
    ISERD_LINK_DEPTH as LINK_DEPTH, ISERD_MAX_REQUEST as MAX_REQUEST,
    ISERD_MAX_TRANSFER as MAX_TRANSFER, ISERD_PROTOCOL_ISER as PROTOCOL_ISER,
    ISERD_PROTOCOL_SRP as PROTOCOL_SRP, ISERD_ROUTES as ROUTES, ISERD_SHARED_IMAGE as SHARED_IMAGE,
    ISERD_SHARED_SNAPSHOT as SHARED_SNAPSHOT, ISERD_SIM_CRASH as SIM_CRASH,
    ISERD_SIM_CUT as SIM_CUT, ISERD_SIM_SILENCE as SIM_SILENCE, ISERD_SIM_STRAND as SIM_STRAND,
    ISERD_SRP_ACCEPTED as SRP_ACCEPTED, ISERD_SRP_BAD_FORMATS as SRP_BAD_FORMATS,
    ISERD_SRP_CHANNEL_LIMIT as SRP_CHANNEL_LIMIT, ISERD_SRP_DIRECT as SRP_DIRECT,
    ISERD_SRP_INDIRECT as SRP_INDIRECT, ISERD_SRP_IU_TOO_LARGE as SRP_IU_TOO_LARGE,
    ISERD_SRP_NO_CHANNEL as SRP_NO_CHANNEL, ISERD_SRP_NO_MULTI_CHANNEL as SRP_NO_MULTI_CHANNEL,
    ISERD_SRP_NO_RESOURCES as SRP_NO_RESOURCES, ISERD_SRP_NO_SUCH_TARGET as SRP_NO_SUCH_TARGET,
    iserd_connect_args as ConnectArgs, iserd_endpoint as Endpoint,
    iserd_gateway_report as GatewayReport, iserd_invalidations as RouteInvalidations,
    iserd_io_stats as IoStats, iserd_link_timeouts as LinkTimeouts, iserd_load_args as LoadArgs,
    iserd_lun_args as LunArgs, iserd_lun_settings as LunSettings, iserd_lun_stats as LunStats,
    iserd_nbd_args as NbdArgs, iserd_sim_faults as SimFaults,
    iserd_sim_outage_kind as SimOutageKind, iserd_simulate_args as SimulateArgs,
    iserd_srp_answer as SrpAnswer, iserd_srp_connect_args as SrpConnectArgs,
    iserd_srp_login as SrpLogin, iserd_srp_rejection as SrpRejection,
    iserd_start_initiator_args as StartInitiatorArgs, iserd_throttled as Throttled,
    iserd_volume_args as VolumeArgs, iserd_volume_stats as VolumeStats,
    iserd_write_cache as CacheMode,
};

/// The name of each `enum iserd_request_state`. They are labels of a metric, so they cannot change.
pub const REQUEST_STATES: [&str; super::sys::ISERD_REQUEST_STATES as usize] = [
    "admission",
    "overlap",
    "journal",
    "piece",
    "target",
    "dispatch",
    "path",
    "replay",
    "fence",
    "retry",
];
