//! What `iserd status --json` prints. Every name here is public: see docs/operations.md.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::health::{Health, Part, Problem};
use super::limits::{Limits, Statistics};
use super::reservation::Registration;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Up,
    Down,
    /// The first attempt has not ended yet.
    Starting,
    /// An export's I/O waits for a path.
    Holding,
    /// An export's I/O fails.
    Failed,
    /// A block device exists, but the daemon has no export for it.
    Missing,
    /// A path carries I/O.
    Active,
    /// A path is ready to carry I/O.
    Standby,
    /// A disabled path still has I/O to finish.
    Draining,
    /// A command has taken a path out of use.
    Disabled,
}

impl State {
    pub fn is_good(self) -> bool {
        matches!(self, Self::Up | Self::Active | Self::Standby)
    }

    /// Whether it is not good, and no command has asked for that.
    pub fn is_fault(self) -> bool {
        !self.is_good() && !matches!(self, Self::Draining | Self::Disabled)
    }

    pub fn up_if(condition: bool) -> Self {
        if condition { Self::Up } else { Self::Down }
    }
}

impl fmt::Display for State {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    /// Nothing is down, and no part has a problem that lasts.
    pub healthy: bool,
    /// Those that belong to no one part. An earlier release's daemon sends none.
    #[serde(default)]
    pub problems: Vec<Problem>,
    pub exports: Vec<Export>,
    pub discovery: Vec<Discovery>,
    pub targets: Vec<Target>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Export {
    pub name: String,
    pub state: State,
    #[serde(flatten)]
    pub health: Health,
    pub size: Option<u64>,
    pub block_size: Option<u32>,
    pub identity: Option<String>,
    pub read_only: bool,
    pub clients: u64,
    pub device: Option<Device>,
    /// This host's, for persistent reservations. An earlier release's daemon sends none.
    #[serde(default)]
    pub registration: Option<Registration>,
    /// An earlier release's daemon sends none.
    #[serde(default)]
    pub socket: Option<Socket>,
    pub paths: Vec<Path>,
    #[serde(flatten)]
    pub limits: Limits,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Path {
    #[serde(flatten)]
    pub address: Address,
    pub source: Option<String>,
    /// From its latest login. `None` before the first login, and on plain TCP.
    pub rdma: Option<Rdma>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rdma {
    pub device: String,
    /// The mode in force, as the config spells it.
    pub keys: String,
    /// Why that is not the mode that the config asks for.
    pub fallback: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Device {
    pub node: Option<String>,
    pub link: String,
    pub state: State,
    #[serde(flatten)]
    pub health: Health,
    pub last_error: Option<String>,
    /// "nbd" or "ublk", once there is a node. An earlier release's daemon sends neither this nor notes.
    #[serde(default)]
    pub frontend: Option<String>,
    /// What its driver cannot do, and where it differs from the config.
    #[serde(default)]
    pub notes: Vec<String>,
}

/// An export's own socket. It is up while it listens.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Socket {
    pub path: String,
    pub state: State,
    #[serde(flatten)]
    pub health: Health,
    pub last_error: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Discovery {
    #[serde(flatten)]
    pub portal: Address,
    /// The targets that the portal lists. An earlier release's daemon sends none.
    #[serde(default)]
    pub targets: Vec<Address>,
}

/// A path, a portal or a discovered target.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Address {
    pub url: String,
    pub state: State,
    #[serde(flatten)]
    pub health: Health,
    pub last_error: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Target {
    pub name: String,
    #[serde(flatten)]
    pub health: Health,
    /// Why it refuses logins that its config admits.
    pub last_error: Option<String>,
    pub portals: Vec<Address>,
    pub luns: Vec<Lun>,
    pub initiators: Vec<Initiator>,
    /// For each initiator that has logged in. An earlier release's daemon sends none.
    #[serde(default)]
    pub statistics: Vec<Statistics>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Lun {
    pub lun: u16,
    pub state: State,
    #[serde(flatten)]
    pub health: Health,
    pub path: Option<String>,
    /// An RBD image or snapshot, as POOL/NAME.
    pub rbd: Option<String>,
    pub gateway: Option<Ownership>,
    /// As multipath prints it.
    pub wwid: Option<String>,
    pub size: Option<u64>,
    pub block_size: Option<u32>,
    pub last_error: Option<String>,
    #[serde(flatten)]
    pub limits: Limits,
}

/// This daemon's part in a LUN that gateways share.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Ownership {
    pub role: GatewayRole,
    /// The owner's portal group.
    pub owner: Option<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GatewayRole {
    Owner,
    Standby,
    TakingOver,
    #[serde(other)]
    Unavailable,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Initiator {
    /// An iSCSI name or an SRP port ID, safe to print.
    pub name: String,
    pub address: String,
    pub portal: String,
    pub read_only: bool,
    /// `None` unless the target requires CHAP of it.
    pub secret: Option<SecretInUse>,
}

/// The secret with which a session has logged in, as the config sees it now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SecretInUse {
    Current,
    Old,
    /// A new login with it would fail.
    Retired,
}

impl Status {
    pub fn new(
        problems: Vec<Problem>,
        exports: Vec<Export>,
        discovery: Vec<Discovery>,
        targets: Vec<Target>,
    ) -> Self {
        let mut status = Self {
            version: env!("CARGO_PKG_VERSION").into(),
            healthy: false,
            problems,
            exports,
            discovery,
            targets,
        };
        status.healthy = status.faults().is_empty();
        status
    }

    /// Each part that is not up, or has or had a problem.
    pub fn troubled_parts(&self) -> Vec<(Part, State, &[Problem])> {
        self.parts(|state, problems| state.is_fault() || !problems.is_empty())
    }

    /// Names are copied only for the parts that are wanted, since most of thousands have nothing to tell.
    pub(super) fn parts(
        &self,
        is_wanted: fn(State, &[Problem]) -> bool,
    ) -> Vec<(Part, State, &[Problem])> {
        let mut parts = Vec::new();
        let mut add = |state: State, problems, part: &dyn Fn() -> Part| {
            if is_wanted(state, problems) {
                parts.push((part(), state, problems));
            }
        };
        add(State::Up, &self.problems, &|| Part::Daemon);
        for each in &self.exports {
            let export = || each.name.clone();
            add(each.state, &each.health.problems, &|| Part::Export {
                export: export(),
            });
            for Path {
                address, source, ..
            } in &each.paths
            {
                add(address.state, &address.health.problems, &|| Part::Path {
                    export: export(),
                    url: address.url.clone(),
                    source: source.clone(),
                });
            }
            if let Some(device) = &each.device {
                let part = || Part::Device { export: export() };
                add(device.state, &device.health.problems, &part);
            }
            if let Some(socket) = &each.socket {
                let part = || Part::Socket { export: export() };
                add(socket.state, &socket.health.problems, &part);
            }
        }
        for Discovery { portal, targets } in &self.discovery {
            add(portal.state, &portal.health.problems, &|| Part::Discovery {
                url: portal.url.clone(),
            });
            for each in targets {
                let url = || each.url.clone();
                let part = || Part::DiscoveredTarget { url: url() };
                add(each.state, &each.health.problems, &part);
            }
        }
        for each in &self.targets {
            let (target, state) = (|| each.name.clone(), each.state());
            let part = || Part::Target { target: target() };
            add(state, &each.health.problems, &part);
            for portal in &each.portals {
                add(portal.state, &portal.health.problems, &|| Part::Portal {
                    target: target(),
                    url: portal.url.clone(),
                });
            }
            for lun in &each.luns {
                add(lun.state, &lun.health.problems, &|| Part::Lun {
                    target: target(),
                    lun: lun.lun.to_string(),
                });
            }
        }
        parts
    }

    /// Each part that is not healthy now, with its first cause in words. An earlier release's daemon gives
    /// no causes, so the state stands in.
    pub fn faults(&self) -> Vec<(Part, String)> {
        let fault = |(part, state, problems): (Part, State, &[Problem])| match problems
            .iter()
            .find(|problem| problem.lasts())
        {
            Some(problem) => Some((part, problem.cause.words().into())),
            None => state.is_fault().then(|| (part, state.to_string())),
        };
        let parts = self.troubled_parts().into_iter();
        parts.filter_map(fault).collect()
    }
}

impl Target {
    /// That of its logins.
    pub fn state(&self) -> State {
        State::up_if(self.last_error.is_none())
    }
}
