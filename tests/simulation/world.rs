//! The machines of a run: the target, initiators, and an impostor: another disk under the target's name.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use iserd::config::Config;
use iserd::engine::disk::DiskLun;
use iserd::engine::{
    Engine, SimFaults, SimNetwork, SimOutageKind, SimulateArgs, Volume, nanoseconds,
};
use iserd::initiator::{self, Export, LocalInitiator};
use iserd::state::HostIdentity;
use iserd::target;
use tokio::sync::Mutex;
use tracing::info;

use crate::client::{Client, FrontEnd};
use crate::rng::Rng;
use crate::run::Failure;
use crate::scenario::{Scenario, Transport};
use crate::tcp::Tcp;

const NAME: &str = "iqn.2026-01.com.example:store";
const GUID: &str = "0002c90300a1b2c4";
const FIRST_PORT: u16 = 3260;
/// No fault touches these. The verifier uses the first. The second keeps the impostor's LUN open.
const RELIABLE_PORTS: [u16; 2] = [4000, 4001];
/// With sickness a LUN has room for the largest requests. Only the blocks that are used take memory.
pub const LARGE_LUN: usize = 64 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Portal {
    port: u16,
    transport: Transport,
    /// The last byte of the path's source address.
    source: Option<u16>,
}

impl Portal {
    fn reliable(index: usize) -> Self {
        Self {
            port: RELIABLE_PORTS[index],
            transport: Transport::Iser,
            source: None,
        }
    }

    /// A LUN tells paths apart only by their initiator ports. Two SRP paths have two of those only if
    /// they lead from two sources to one portal.
    fn all_of(scenario: &Scenario) -> Vec<Self> {
        let shared = scenario.sickness && scenario.transports == [Transport::Srp; 2];
        let portal = |(index, &transport)| Self {
            port: FIRST_PORT + if shared { 0 } else { index },
            transport,
            source: shared.then_some(11 + index),
        };
        (0..).zip(&scenario.transports).map(portal).collect()
    }

    fn url(self) -> String {
        let scheme = match self.transport {
            Transport::Iser => "iser",
            Transport::Srp => "srp",
            Transport::Tcp => "iscsi",
        };
        format!("{scheme}://192.0.2.1:{}", self.port)
    }

    fn path(self, lun: u16) -> String {
        let target = match self.transport {
            Transport::Srp => GUID,
            Transport::Iser | Transport::Tcp => NAME,
        };
        let url = format!(r#""{}/{target}/{lun}""#, self.url());
        match self.source {
            Some(source) => format!(r#"{{ url = {url}, source = "192.0.2.{source}" }}"#),
            None => url,
        }
    }
}

fn parse(text: &str) -> Result<Config, Failure> {
    Ok(Config::parse(text, Path::new("/simulation/iserd.toml"))?)
}

pub struct Host {
    pub service: initiator::Service,
    /// By LUN, like `volumes`.
    pub exports: Vec<Export>,
    pub volumes: Vec<Arc<Volume>>,
    /// For each path, the bytes that set its TransportID apart.
    pub ports: Vec<Vec<u8>>,
    options: String,
}

fn initiator_config(
    scenario: &Scenario,
    portals: &[Portal],
    options: &str,
) -> Result<Config, Failure> {
    let mut text = format!("[initiator]\nbuffer = {:?}\n", scenario.buffer);
    for lun in 0..scenario.luns {
        let paths = Vec::from_iter(portals.iter().map(|portal| portal.path(lun))).join(", ");
        writeln!(
            text,
            "[[export]]\nname = \"lun{lun}\"\npaths = [{paths}]\n{options}"
        )?;
    }
    parse(&text)
}

impl Host {
    fn apply(&mut self, config: &Config) -> Result<(), Failure> {
        self.service.apply(&config.exports, &[]);
        let exports = (config.exports.iter()).map(|export| self.service.export(&export.name));
        self.exports = Option::from_iter(exports).ok_or("an export was not started")?;
        Ok(())
    }

    /// With no portal, the exports are removed. Otherwise this waits until they have their disks.
    pub async fn reload(&mut self, scenario: &Scenario, portals: &[Portal]) -> Result<(), Failure> {
        if portals.is_empty() {
            self.service.apply(&[], &[]);
            return Ok(());
        }
        self.apply(&initiator_config(scenario, portals, &self.options)?)?;
        for (export, volume) in self.exports.iter().zip(&mut self.volumes) {
            *volume = export.device().await.ok_or("the export has gone")?.volume;
        }
        Ok(())
    }
}

/// The target, and what it keeps from the initiators.
struct Served {
    service: target::Service,
    unmapped: BTreeSet<u16>,
}

pub struct World {
    pub scenario: Scenario,
    pub fabric: SimNetwork,
    pub tcp: Arc<Tcp>,
    pub portals: Vec<Portal>,
    /// By LUN.
    pub disks: Vec<Arc<DiskLun>>,
    /// How often each kind of fault has happened.
    pub counts: RefCell<BTreeMap<&'static str, u64>>,
    engine: Engine,
    target: Mutex<Served>,
    impostor: target::Service,
}

/// A run that fails may leave a store stalled, and the engine would wait for that for ever as it stops.
impl Drop for World {
    fn drop(&mut self) {
        for disk in &self.disks {
            drop(disk.simulate(&SimulateArgs::default()).now_or_never());
        }
    }
}

impl World {
    pub async fn start(scenario: Scenario) -> Result<Self, Failure> {
        let engine = Engine::simulated(scenario.queues.max(scenario.target_queues).try_into()?)?;
        let service = target::Service::new(engine.clone(), None);
        let unmapped = BTreeSet::new();
        let mut world = Self {
            portals: Portal::all_of(&scenario),
            fabric: SimNetwork::open(&engine.place()).await?,
            tcp: engine.simulate_sockets(Tcp::new),
            disks: Vec::new(),
            counts: RefCell::default(),
            target: Mutex::new(Served { service, unmapped }),
            impostor: target::Service::new(engine.clone(), None),
            engine,
            scenario,
        };
        world.redirect_to_impostor(&[]).await?;
        let target = &world.target.get_mut().service;
        let disks = (0..world.scenario.luns).map(|lun| target.lun(NAME, lun));
        world.disks = Option::from_iter(disks).ok_or("the target does not serve a LUN")?;
        Ok(world)
    }

    pub fn count(&self, what: &'static str, count: u64) {
        *self.counts.borrow_mut().entry(what).or_default() += count;
    }

    fn target_config(
        &self,
        portals: &[Portal],
        reliable: usize,
        unmapped: &BTreeSet<u16>,
    ) -> Result<Config, Failure> {
        let Scenario {
            size,
            block_size,
            write_cache,
            sickness,
            luns,
            target_queues,
            ..
        } = self.scenario;
        let size = if sickness { LARGE_LUN } else { size };
        let portals = portals.iter().copied().chain([Portal::reliable(reliable)]);
        let listen = Vec::from_iter(BTreeSet::from_iter(portals.map(Portal::url)));
        let mapped = Vec::from_iter((0..luns).filter(|lun| !unmapped.contains(lun)));
        let mut text = format!(
            r#"[[target]]
            name = "{NAME}"
            listen = {listen:?}
            allow = [{{ name = "*", luns = {mapped:?} }}]
            srp_guid = "0x{GUID}"
            queues = {target_queues}
            "#
        );
        for lun in 0..luns {
            writeln!(
                text,
                "[[target.lun]]
                id = {lun}
                size = {size}
                block_size = {block_size}
                write_cache = {write_cache}"
            )?;
        }
        parse(&text)
    }

    /// These portals lead to the impostor from now on, and the others to the target.
    pub async fn redirect_to_impostor(&mut self, taken: &[Portal]) -> Result<(), Failure> {
        let (mut kept, all_luns) = (self.portals.clone(), &BTreeSet::new());
        kept.retain(|portal| !taken.contains(portal));
        if self.scenario.swaps {
            let none = self.target_config(&[], 1, all_luns)?;
            self.impostor.apply(&none.targets).await?;
        }
        let config = self.target_config(&kept, 0, all_luns)?;
        self.target.get_mut().service.apply(&config.targets).await?;
        if !taken.is_empty() {
            let config = self.target_config(taken, 1, all_luns)?;
            self.impostor.apply(&config.targets).await?;
        }
        Ok(())
    }

    /// An unmapped LUN keeps its data, but no initiator sees it.
    pub async fn set_mapped(&self, lun: u16, is_mapped: bool) -> Result<(), Failure> {
        let mut target = self.target.lock().await;
        match is_mapped {
            true => target.unmapped.remove(&lun),
            false => target.unmapped.insert(lun),
        };
        let config = self.target_config(&self.portals, 0, &target.unmapped)?;
        Ok(target.service.apply(&config.targets).await?)
    }

    pub fn impostors_disk(&self) -> Option<Arc<DiskLun>> {
        self.impostor.lun(NAME, 0)
    }

    /// The rate is the chance in a million that a message meets each kind of fault.
    pub async fn set_fault_rate(&self, rate: u32, rng: &mut Rng) -> Result<(), Failure> {
        let faults = SimFaults {
            seed: rng.next_u64(),
            max_delay: nanoseconds(self.scenario.max_delay),
            max_stall: nanoseconds(self.scenario.lateness()),
            cut_rate: rate,
            one_sided_cut_rate: rate,
            failed_post_rate: rate,
            stall_rate: rate,
            no_per_command_keys: rng.one_in(4).into(),
        };
        self.tcp.set_faults(&faults);
        Ok(self.fabric.set_faults(&faults).await?)
    }

    /// How a store behaves while nothing is wrong with it.
    pub fn normal_store(&self, rng: &mut Rng) -> SimulateArgs {
        SimulateArgs {
            seed: rng.next_u64(),
            max_delay: nanoseconds(self.scenario.store_delay),
            orders_inquiries: self.scenario.inquiries_wait.into(),
            ignores_old_writes: self.scenario.ends_sessions_late.into(),
            ..Default::default()
        }
    }

    pub async fn outage(
        &self,
        portals: &[Portal],
        kind: SimOutageKind,
        duration: Duration,
    ) -> Result<(), Failure> {
        for &Portal {
            port, transport, ..
        } in portals
        {
            info!("FAULT: outage of kind {kind} on port {port} for {duration:?}");
            match transport {
                Transport::Tcp => self.tcp.start_outage(port, kind, duration),
                _ => self.fabric.start_outage(port, kind, duration).await?,
            }
        }
        Ok(())
    }

    pub fn connect(&self, volume: &Arc<Volume>, front_end: FrontEnd) -> Result<Client, Failure> {
        self.count("NBD clients", (front_end != FrontEnd::Calls).into());
        let sockets = &self.tcp.sockets;
        Ok(Client::connect(sockets, volume.clone(), front_end)?)
    }

    async fn start_host(
        &self,
        number: u8,
        portals: &[Portal],
        options: &str,
    ) -> Result<Host, Failure> {
        let config = initiator_config(&self.scenario, portals, options)?;
        let local = LocalInitiator::new(
            self.engine.clone(),
            HostIdentity {
                initiator_name: format!("iqn.2026-01.com.example:host{number}"),
                srp_port_id: [number; 16],
                isid_seed: number.into(),
                lowered_names: Vec::new(),
            },
        );
        let ports =
            config.exports[0]
                .paths
                .iter()
                .map(|path| match path.portal.transport.is_srp() {
                    true => local.srp_port_id(&path.portal).to_vec(),
                    false => hex::encode(local.session_id(&path.portal, NAME, 0)).into_bytes(),
                });
        let mut host = Host {
            ports: ports.collect(),
            service: initiator::Service::new(
                local,
                config.initiator.buffer,
                initiator::UncleanMarker::default(),
            ),
            exports: Vec::new(),
            volumes: Vec::new(),
            options: options.to_owned(),
        };
        host.apply(&config)?;
        for export in &host.exports {
            host.volumes.push(export.first_attempt().await?.volume);
        }
        Ok(host)
    }

    pub async fn start_initiator(&self) -> Result<Host, Failure> {
        let Scenario {
            durability,
            balance,
            keys,
            hold,
            queues,
            ..
        } = self.scenario;
        let mut options = format!(
            r#"durability = "{durability}"
            balance = "{balance}"
            keys = "{keys}"
            hold = "{hold}"
            queues = {queues}
            quarantine = "{}s"
            path_timeout = "{}s"
            command_timeout = "{}s"
            "#,
            self.scenario.quarantine.as_secs(),
            self.scenario.path_timeout.as_secs(),
            self.scenario.command_timeout.as_secs(),
        );
        if durability == "replay" {
            options += "replay_buffer = \"4MiB\"\n";
        }
        if self.scenario.digests && self.scenario.transports.contains(&Transport::Tcp) {
            options += "header_digest = true\ndata_digest = true\n";
        }
        self.start_host(1, &self.portals, &options).await
    }

    /// It has no journal, so it sees what the target really has.
    pub async fn start_verifier(&self) -> Result<Host, Failure> {
        self.start_host(2, &[Portal::reliable(0)], "").await
    }

    pub async fn shut_down(&mut self) -> Result<(), Failure> {
        self.impostor.shutdown().await?;
        Ok(self.target.get_mut().service.shutdown().await?)
    }
}
