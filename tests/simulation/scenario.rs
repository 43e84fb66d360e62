//! What a seed decides before its run begins.

use std::env;
use std::time::Duration;

use crate::client::FrontEnd;
use crate::rng::Rng;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Iser,
    Srp,
    Tcp,
}

/// What all LUNs but the first use up, by hanging together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    Buffers,
    Window,
    /// The initiator's. These LUNs are only mute, so their commands can be aborted.
    Tags,
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub transports: Vec<Transport>,
    pub durability: &'static str,
    pub balance: &'static str,
    pub keys: &'static str,
    pub block_size: usize,
    /// The bytes that one client uses, and that its model covers.
    pub size: usize,
    pub write_cache: bool,
    pub hold: &'static str,
    pub quarantine: Duration,
    pub path_timeout: Duration,
    pub command_timeout: Duration,

    pub workers: u32,
    pub max_delay: Duration,
    pub store_delay: Duration,
    /// The chance in a million that a message meets each kind of fault.
    pub fault_rate: u32,
    pub swaps: bool,
    /// Otherwise the initiator is cut off, with whatever it has not flushed.
    pub ends_cleanly: bool,
    /// Like SCST, the target answers a login before the session that it replaces has stopped writing.
    pub ends_sessions_late: bool,
    /// Such a target is safe only because it makes INQUIRY wait for those writes.
    pub inquiries_wait: bool,
    /// Paths, or the whole export, are removed and added again.
    pub reloads: bool,
    pub front_end: FrontEnd,
    pub digests: bool,

    /// In place of outages, parts stay up and misbehave, and every request has a deadline.
    pub sickness: bool,
    /// With one, nothing else is sick.
    pub shortage: Option<Shortage>,
    /// Each has an export.
    pub luns: u16,
    pub buffer: &'static str,
    /// Of each export, and of the target.
    pub queues: usize,
    pub target_queues: usize,
}

/// No outage of a run outlasts any other `hold`, and so no request may fail.
pub const SHORT_HOLD: &str = "2s";
pub const MOST_QUEUES: usize = 3;
/// The target's window has 128 commands.
const MORE_THAN_A_WINDOW: u16 = 132;

/// Then no run has `durability = "replay"`.
pub fn forces_several_queues() -> bool {
    env::var_os("ISERD_SEVERAL_QUEUES").is_some()
}

impl Scenario {
    pub fn of(seed: u64) -> Self {
        let scenario = Self::on_one_queue(seed);
        let rng = &mut Rng::new(seed.rotate_left(32));
        let is_forced = forces_several_queues();
        let mut pick = || rng.pick(&[1, 1, 2, 2, 2, MOST_QUEUES][2 * usize::from(is_forced)..]);
        let (queues, target_queues) = (pick(), pick());
        // Replay has only one.
        let (durability, queues) = match scenario.durability {
            "replay" if is_forced => ("fua", queues),
            "replay" => ("replay", 1),
            other => (other, queues),
        };
        Self {
            durability,
            queues,
            target_queues,
            ..scenario
        }
    }

    fn on_one_queue(seed: u64) -> Self {
        let rng = &mut Rng::new(!seed);
        let scenario = Self::with_outages(rng);
        if seed.is_multiple_of(2) {
            return scenario;
        }
        let scenario = scenario.with_sickness(rng);
        // Their many exports make these runs slow, so they are rare, but every 200 seeds have each.
        match seed % 200 {
            49 | 99 | 149 => Self {
                shortage: Some(Shortage::Buffers),
                luns: rng.pick(&[6, 12]),
                ..scenario
            },
            199 => Self {
                shortage: Some(Shortage::Window),
                luns: MORE_THAN_A_WINDOW,
                // Over RDMA the initiator's own queue is no longer than the first window.
                transports: vec![Transport::Tcp],
                ..scenario
            },
            179 => Self {
                shortage: Some(Shortage::Tags),
                luns: MORE_THAN_A_WINDOW,
                transports: vec![rng.pick(&[Transport::Iser, Transport::Srp])],
                ..scenario
            },
            _ => scenario,
        }
    }

    /// Nothing else goes wrong, and the delays are short, so that the deadlines can be tight.
    fn with_sickness(self, rng: &mut Rng) -> Self {
        Self {
            sickness: true,
            luns: rng.pick(&[2, 2, 3, 4, 6]),
            buffer: rng.pick(&["36MiB", "64MiB"]),
            size: 32 << 10,
            hold: rng.pick(&["120s", "forever"]),
            path_timeout: Duration::from_secs(rng.pick(&[2, 8, 8])),
            workers: rng.pick(&[1, 3]),
            max_delay: Duration::from_millis(rng.pick(&[0, 3])),
            store_delay: Duration::from_millis(rng.pick(&[0, 5])),
            fault_rate: 0,
            swaps: false,
            ends_cleanly: true,
            ends_sessions_late: false,
            inquiries_wait: false,
            reloads: false,
            ..self
        }
    }

    fn with_outages(rng: &mut Rng) -> Self {
        let (seconds, milliseconds) = (Duration::from_secs, Duration::from_millis);
        let (iser, srp, tcp) = (Transport::Iser, Transport::Srp, Transport::Tcp);
        let paths: [&[Transport]; 10] = [
            &[iser],
            &[iser],
            &[iser, iser],
            &[iser, iser],
            &[srp],
            &[srp, srp],
            &[iser, srp],
            &[tcp],
            &[tcp, tcp],
            &[tcp, iser],
        ];
        let ends_sessions_late = rng.one_in(3);
        Self {
            transports: rng.pick(&paths).to_vec(),
            durability: rng.pick(&["target", "fua", "replay"]),
            balance: rng.pick(&["failover", "queue-depth"]),
            keys: rng.pick(&["per-command", "arena"]),
            block_size: rng.pick(&[512, 4096]),
            // The largest takes several commands for one request.
            size: if rng.one_in(12) {
                1280 << 10
            } else {
                rng.pick(&[32 << 10, 128 << 10])
            },
            write_cache: !rng.one_in(10),
            hold: if rng.one_in(6) { SHORT_HOLD } else { "120s" },
            quarantine: seconds(rng.pick(&[5, 30, 86_400, 86_400])),
            path_timeout: seconds(rng.pick(&[1, 8])),
            command_timeout: seconds(rng.pick(&[3, 30])),
            workers: rng.pick(&[1, 4, 12]),
            max_delay: milliseconds(rng.pick(&[0, 3, 40])),
            store_delay: milliseconds(rng.pick(&[0, 5, 100])),
            fault_rate: rng.pick(&[0, 500, 2_000, 6_000]),
            swaps: rng.one_in(5),
            ends_cleanly: rng.one_in(2),
            ends_sessions_late,
            inquiries_wait: ends_sessions_late,
            reloads: rng.one_in(4),
            front_end: FrontEnd::pick(rng),
            digests: rng.one_in(4),
            sickness: false,
            shortage: None,
            luns: 1,
            buffer: "64MiB",
            queues: 1,
            target_queues: 1,
        }
    }

    /// How long the network, and then again the store, may hold a write back. The quarantine is a
    /// time bound and no fence, so together they stay within it.
    pub fn lateness(&self) -> Duration {
        (self.quarantine / 3).min(Duration::from_secs(20))
    }

    /// Whether the config promises to keep acknowledged writes when the target loses its cache.
    pub fn survives_crashes(&self) -> bool {
        self.durability != "target" || !self.write_cache
    }
}
