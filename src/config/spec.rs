//! What a config may hold: a struct for each section, and a field for each key.
//!
//! These are the values as they were written, with no check and no default. A new key needs a field
//! here, and a line where its section is validated. Nothing here has `Debug`, since any value may
//! be a secret.

use serde::Deserialize;

pub use super::value::{Given, Integer, Key, List, ListOrMap, Quantity, Table, TextOr};

#[derive(Deserialize)]
pub struct Config {
    pub include: Key<List<String>>,
    pub state_dir: Key<String>,
    pub control: Key<String>,
    pub engine: Key<Table<Engine>>,
    pub log: Key<Table<Log>>,
    pub initiator: Key<Table<Initiator>>,
    pub nbd: Key<Table<Nbd>>,
    pub export: Key<List<Table<Export, ExportOptions>>>,
    pub discover: Key<List<Table<Discover, ExportOptions>>>,
    pub target: Key<List<Table<Target>>>,
    pub metrics: Key<Table<Metrics>>,
}

#[derive(Deserialize)]
pub struct Engine {
    pub reactors: Key<Integer>,
    pub poll: Key<Quantity>,
    pub cpus: Key<List<Integer>>,
}

#[derive(Deserialize)]
pub struct Log {
    pub level: Key<String>,
    pub format: Key<String>,
}

#[derive(Deserialize)]
pub struct Initiator {
    pub name: Key<String>,
    pub srp_port_id: Key<String>,
    pub buffer: Key<Quantity>,
}

#[derive(Deserialize)]
pub struct Nbd {
    pub listen: Key<List<String>>,
    pub max_clients: Key<Integer>,
}

#[derive(Deserialize)]
pub struct Metrics {
    pub listen: Key<String>,
}

#[derive(Deserialize)]
pub struct Export {
    pub name: Key<String>,
    pub paths: Key<List<TextOr<Path>>>,
    pub identity: Key<String>,
    pub attach: Key<bool>,
    pub socket: Key<TextOr<Socket>>,
}

#[derive(Deserialize)]
pub struct Socket {
    pub path: Key<String>,
    pub owner: Key<Quantity>,
    pub group: Key<Quantity>,
    pub mode: Key<Quantity>,
}

#[derive(Deserialize)]
pub struct Path {
    pub url: Key<String>,
    pub source: Key<String>,
}

#[derive(Deserialize)]
pub struct Discover {
    pub portal: Key<String>,
    pub attach: Key<bool>,
    pub discovery_chap: Key<Table<Chap>>,
}

/// The keys that `[[export]]` and `[[discover]]` share.
#[derive(Deserialize)]
pub struct ExportOptions {
    pub chap: Key<Table<Chap>>,
    pub crc: Key<bool>,
    pub header_digest: Key<bool>,
    pub data_digest: Key<bool>,
    pub path_timeout: Key<Quantity>,
    pub command_timeout: Key<Quantity>,
    pub keys: Key<String>,
    pub tos: Key<Integer>,
    pub hold: Key<Quantity>,
    pub read_only: Key<bool>,
    pub durability: Key<String>,
    pub replay_buffer: Key<Quantity>,
    pub balance: Key<String>,
    pub quarantine: Key<Quantity>,
    pub queues: Key<Integer>,
    pub frontend: Key<String>,
    pub iops_limit: Key<Integer>,
    pub bandwidth_limit: Key<Quantity>,
}

#[derive(Deserialize)]
pub struct Chap {
    pub user: Key<String>,
    pub secret: Key<String>,
    pub secret_file: Key<String>,
    pub target_user: Key<String>,
    pub target_secret: Key<String>,
    pub target_secret_file: Key<String>,
    pub algorithms: Key<List<String>>,
}

/// What a target's `chap` and `discovery_chap` have beside the keys of [`Chap`].
#[derive(Deserialize)]
pub struct WithOld {
    pub old: Key<Table<OldChap>>,
}

#[derive(Deserialize)]
pub struct OldChap {
    pub user: Key<String>,
    pub secret: Key<String>,
    pub secret_file: Key<String>,
    pub target_user: Key<String>,
    pub target_secret: Key<String>,
    pub target_secret_file: Key<String>,
    pub until: Key<String>,
}

#[derive(Deserialize)]
pub struct Target {
    pub name: Key<String>,
    pub tos: Key<Integer>,
    pub listen: Key<List<String>>,
    pub advertise: Key<List<String>>,
    pub portal_group: Key<Integer>,
    pub chap: Key<Table<Chap, WithOld>>,
    pub discovery_chap: Key<Table<Chap, WithOld>>,
    pub crc: Key<bool>,
    pub srp_guid: Key<String>,
    pub srp_without_chap: Key<bool>,
    pub queues: Key<Integer>,
    pub lun: Key<List<Table<Lun>>>,
    pub allow: Key<List<TextOr<Allow>>>,
}

#[derive(Deserialize)]
pub struct Allow {
    pub name: Key<String>,
    pub from: Key<List<String>>,
    pub luns: Key<ListOrMap<Integer>>,
    pub read_only: Key<bool>,
    pub chap: Key<Table<Chap, WithOld>>,
    pub iops_limit: Key<Integer>,
    pub bandwidth_limit: Key<Quantity>,
}

#[derive(Deserialize)]
pub struct Lun {
    pub id: Key<Integer>,
    pub path: Key<String>,
    pub rbd: Key<TextOr<Rbd>>,
    pub size: Key<Quantity>,
    pub block_size: Key<Quantity>,
    pub serial: Key<String>,
    pub wwid: Key<String>,
    pub vendor: Key<String>,
    pub product: Key<String>,
    pub read_only: Key<bool>,
    pub direct: Key<bool>,
    pub write_cache: Key<bool>,
    pub format: Key<String>,
    pub iops_limit: Key<Integer>,
    pub bandwidth_limit: Key<Quantity>,
}

#[derive(Deserialize)]
pub struct Rbd {
    pub image: Key<String>,
    pub conf: Key<String>,
    pub user: Key<String>,
}
