//! One trial: a target with a LUN in memory, and an initiator that logs in to it. Neither has a file.

use std::fmt;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::child::{fail, stage};
use super::workload;
use crate::cli::tool::{Outcome, random_bytes};
use crate::config::{Config, Keys, Transport};
use crate::engine::{CACHE_OFF, Engine, Link, Peer, Route, RouteIndex, Volume, VolumeArgs};
use crate::initiator::{LocalInitiator, LoggedIn, Login, link_limits};
use crate::proto::scsi::{Command, LunId};
use crate::state::HostIdentity;
use crate::target;

const NAME: &str = "self-test";
/// Holds the largest round, and needs little locked memory.
const BUFFER: u64 = 4 << 20;
const PORT_TRIES: usize = 3;
/// How long to wait for the cause of a failed request, which its link and the target report later.
const CAUSE_TIMEOUT: Duration = Duration::from_millis(300);
/// The target logs why a session has ended only after it has released the connection.
const SESSION_END_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct Case {
    address: IpAddr,
    transport: Transport,
    keys: String,
}

impl Case {
    pub fn all(address: IpAddr) -> impl Iterator<Item = Self> {
        let with_keys = move |transport| {
            [Keys::PerCommand, Keys::Arena].map(|keys| Self {
                address,
                transport,
                keys: keys.name().into(),
            })
        };
        ([Transport::Iser, Transport::Srp].into_iter()).flat_map(with_keys)
    }

    pub fn arguments(&self) -> [String; 4] {
        let (address, transport) = (self.address.to_string(), self.transport.to_string());
        ["try".into(), address, transport, self.keys.clone()]
    }
}

impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_srp = self.transport.is_srp();
        let protocol = if is_srp { "SRP" } else { "iSER" };
        write!(formatter, "{protocol}, keys = \"{}\"", self.keys)
    }
}

/// What the connection really used. Its text is safe to print.
#[derive(Serialize, Deserialize)]
pub struct TrialResult {
    pub device: String,
    pub keys: String,
}

/// The whole fabric can reach the port. So the target admits one initiator, whose name and port ID
/// nobody can guess, and on iSER it asks for a secret too.
fn config(case: &Case, port: u16) -> Outcome<Config> {
    let random = |length| random_bytes(length).map(hex::encode);
    let (port_id, guid, secret) = (random(16)?, random(8)?, random(16)?);
    let initiator = format!("iqn.2026-01.local.iserd:{}", random(16)?);
    let target = "iqn.2026-01.local.iserd:self-test";
    let address = SocketAddr::new(case.address, port);
    let portal = format!("{}://{address}", case.transport);
    let (allowed, target_in_path, chap) = match case.transport.is_srp() {
        true => (&port_id, &*guid, String::new()),
        false => (
            &initiator,
            target,
            format!(r#"chap = {{ user = "self-test", secret = "{secret}" }}"#),
        ),
    };
    let (keys, size) = (&case.keys, workload::disk_size());
    // The state folder is never opened. It is named so that the default is not checked.
    let text = format!(
        r#"
        state_dir = "unused"
        engine.reactors = 2
        initiator = {{ name = "{initiator}", srp_port_id = "{port_id}" }}

        [[target]]
        name = "{target}"
        srp_guid = "{guid}"
        listen = ["{portal}"]
        allow = ["{allowed}"]
        lun = [{{ id = 0, size = {size} }}]
        {chap}

        [[export]]
        name = "{NAME}"
        paths = ["{portal}/{target_in_path}/0"]
        keys = "{keys}"
        {chap}
        "#
    );
    Ok(Config::parse(&text, Path::new("/self-test.toml"))?)
}

/// The kernel picks a free TCP port, which iWARP needs. RDMA has a port space of its own, in
/// which that number may be in use.
fn config_on_free_port(case: &Case) -> Outcome<Config> {
    let port = TcpListener::bind((case.address, 0))?.local_addr()?.port();
    config(case, port)
}

/// Returns the config on whose port it listens.
async fn listen(case: &Case, mut config: Config, target: &mut target::Service) -> Outcome<Config> {
    let mut tries = 0;
    loop {
        target.apply(&config.targets).await?;
        let status = target.watch().status().await;
        let mut portals = status.into_iter().flat_map(|each| each.portals);
        let Some(down) = portals.find(|portal| !portal.listening) else {
            return Ok(config);
        };
        tries += 1;
        if tries == PORT_TRIES {
            return Err(down.last_error.unwrap_or_default().into());
        }
        config = config_on_free_port(case)?;
    }
}

fn login(engine: Engine, config: &Config) -> Login {
    let identity = HostIdentity {
        initiator_name: config.initiator.name.clone().unwrap_or_default(),
        srp_port_id: config.initiator.srp_port_id.unwrap_or_default(),
        isid_seed: 0,
        lowered_names: Vec::new(),
    };
    let local = Arc::new(LocalInitiator::new(engine, identity));
    let export = &config.exports[0];
    let (path, options) = (export.paths[0].clone(), export.options.session.clone());
    Login::new(local, path.portal, path.target, options, 0)
}

/// Unlike an export, this never logs in again, so no repeated command can hide a fault.
async fn exercise(peer: &Peer, link: &Link) -> Outcome<()> {
    // A new session begins with a unit attention, at which a volume would give up its route.
    link.execute(LunId::ZERO, &Command::TEST_UNIT_READY, &[])
        .await?;
    let args = VolumeArgs {
        size: workload::disk_size() as u64,
        block_size: 512,
        max_transfer: link_limits(Transport::Iser).max_transfer,
        write_cache: CACHE_OFF,
        ..Default::default()
    };
    let volume = Volume::create(peer, NAME, &args).await?;
    let route = Route {
        identity_page: &[],
        link,
        lun: LunId::ZERO,
        rank: Default::default(),
        invalidations: 0,
        was_reset: false,
    };
    volume.set_route(RouteIndex::FIRST, Some(route)).await?;
    let Err(error) = workload::run(&volume).await else {
        return Ok(());
    };
    match timeout(CAUSE_TIMEOUT, link.watch()).await {
        Ok(Err(closed)) => Err(closed.into()),
        _ => Err(error),
    }
}

async fn initiate(login: &Login) -> Outcome<TrialResult> {
    stage("logging in")?;
    let peer = Peer::create(login.local.engine.place(), BUFFER).await?;
    let LoggedIn { link, rdma, .. } = login.run_and_try_keys(&peer).await?;
    let rdma = rdma.ok_or("the connection is on no RDMA device")?;
    exercise(&peer, &link).await?;
    stage("logging out")?;
    link.log_out().await;
    link.0.close().await;
    let cause = rdma
        .fallback
        .as_ref()
        .map(|cause| format!(", since {cause}"));
    Ok(TrialResult {
        device: rdma.device_name().to_owned(),
        keys: format!("{} in force{}", rdma.keys.name(), cause.unwrap_or_default()),
    })
}

/// Pauses at least once, since a failed login leaves no session to wait for.
async fn wait_for_targets_cause(target: &target::Service) {
    loop {
        sleep(CAUSE_TIMEOUT).await;
        let status = target.watch().status().await;
        if status.iter().all(|it| it.initiators.is_empty()) {
            return;
        }
    }
}

pub async fn run(case: &Case) -> Outcome<TrialResult> {
    stage("starting the target")?;
    let config = config_on_free_port(case)?;
    let engine = Engine::start(&config.engine)?;
    let mut target = target::Service::new(engine.clone(), None);
    let config = listen(case, config, &mut target).await?;
    let used = initiate(&login(engine, &config)).await;
    if let Err(cause) = &used {
        fail(&**cause)?;
        let _ = timeout(SESSION_END_TIMEOUT, wait_for_targets_cause(&target)).await;
    }
    target.shutdown().await?;
    used
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::InitiatorId;

    #[test]
    fn the_target_admits_only_the_initiator_of_its_own_trial() {
        for case in Case::all(IpAddr::from([192, 0, 2, 1])) {
            let (own, other) = (config(&case, 40000).unwrap(), config(&case, 40000).unwrap());
            let target = &own.targets[0];
            let entry_for = |config: &Config| match case.transport.is_srp() {
                true => target.admit(&InitiatorId::SrpPort(config.initiator.srp_port_id.unwrap())),
                false => target.admit(&InitiatorId::Name(config.initiator.name.clone().unwrap())),
            };
            assert_eq!((target.allow.len(), target.listen.len()), (1, 1));
            assert_eq!(
                entry_for(&own).unwrap().chap.is_some(),
                !case.transport.is_srp()
            );
            assert!(entry_for(&other).is_none());
        }
    }
}
