//! A LUN with SPC-4's reservations, and a host whose commands reach it at once.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use futures_util::FutureExt;

use crate::control::reservation::Action;
use crate::initiator::reservation::nexus::Nexus;
use crate::initiator::reservation::record::{NexusName, Record, Store};
use crate::initiator::reservation::{Access, Registration};
use crate::initiator::{Failure, lock};
use crate::proto::scsi::Outcome;
use crate::proto::scsi::reservation::{Key, Order, Type};

pub const OWN: Key = Key(std::num::NonZeroU64::MIN);
pub const OTHER: Key = Key(OWN.0.saturating_add(1));
const OTHERS_PORT: u8 = 99;
const GOOD: u8 = 0;
const FAILED: u8 = 2;
const CONFLICT: u8 = 0x18;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Preempt,
    OtherRegisters,
    PowerLoss,
    /// The connection ends, and the command is lost.
    CutBefore,
    /// The command runs, and its answer is lost.
    CutAfter,
    /// The connection ends, and the command arrives late.
    Delay,
}

#[derive(Default)]
pub struct Lun {
    keys: BTreeMap<u8, Key>,
    pub holder: Option<(u8, Type)>,
    generation: u32,
    pub room: usize,
    pub lists_keys_once: bool,
    commands: usize,
    /// Each with the number of the command that it precedes.
    pub planned: Vec<(usize, Event)>,
    delayed: Option<(u8, Order)>,
    pub was_preempted: bool,
    /// The host has registered since it was preempted.
    pub has_come_back: bool,
}

impl Lun {
    pub fn ports_of(&self, key: Key) -> Vec<u8> {
        let ports = self.keys.iter().filter(|(_, each)| **each == key);
        ports.map(|(port, _)| *port).collect()
    }

    pub fn register_other(&mut self, reserves: Option<Type>) {
        self.run(OTHERS_PORT, &Order::register(OTHER, false));
        reserves.map(|kind| self.run(OTHERS_PORT, &Order::reserve(OTHER, kind)));
    }

    pub fn happen(&mut self, event: Event) {
        match event {
            Event::Preempt => {
                let order = Order::preempt(OTHER, OWN, Type::default(), true);
                self.was_preempted |= self.run(OTHERS_PORT, &order).0 == GOOD;
            }
            Event::OtherRegisters => self.register_other(None),
            Event::PowerLoss => (self.keys, self.holder) = Default::default(),
            Event::CutBefore | Event::CutAfter | Event::Delay => {}
        }
    }

    /// What was planned for later happens now, and then a delayed command arrives.
    pub fn run_the_rest(&mut self) {
        for (_, event) in std::mem::take(&mut self.planned) {
            self.happen(event);
        }
        self.delayed
            .take()
            .map(|(port, order)| self.run(port, &order));
    }

    fn read(&self, action: u8) -> Vec<u8> {
        let mut keys = Vec::from_iter(self.keys.values().map(|key| key.0.get().to_be_bytes()));
        if self.lists_keys_once {
            keys.dedup();
        }
        let body = match (action, self.holder) {
            (0, _) => keys.concat(),
            (_, None) => Vec::new(),
            (_, Some((port, kind))) => [
                self.keys[&port].0.get().to_be_bytes(),
                [0, 0, 0, 0, 0, kind as u8, 0, 0],
            ]
            .concat(),
        };
        let length = u32::try_from(body.len()).unwrap();
        [
            &self.generation.to_be_bytes()[..],
            &length.to_be_bytes(),
            &body,
        ]
        .concat()
    }

    fn run(&mut self, port: u8, order: &Order) -> (u8, Vec<u8>) {
        let [code, action, kind, ..] = order.command.cdb;
        match code {
            0x5e => (GOOD, self.read(action)),
            0x5f => {
                let keys = order.parameters.as_chunks().0;
                let [key, second] = [0, 1].map(|at| Key::new(u64::from_be_bytes(keys[at])));
                let status = self.change(port, action, Type::from_code(kind), key, second);
                self.generation += u32::from(status == GOOD && !matches!(action, 1 | 2));
                self.holder = self.holder.filter(|(port, _)| self.keys.contains_key(port));
                (status, Vec::new())
            }
            _ if self.keys.contains_key(&port) => (FAILED, Vec::new()),
            _ => (CONFLICT, Vec::new()),
        }
    }

    fn change(
        &mut self,
        port: u8,
        action: u8,
        kind: Option<Type>,
        key: Option<Key>,
        second: Option<Key>,
    ) -> u8 {
        if action != 6 && self.keys.get(&port) != key.as_ref() {
            return CONFLICT;
        }
        let wanted = kind.map(|kind| (port, kind));
        match (action, second) {
            (6, _) if self.keys.len() >= self.room => return FAILED,
            (0 | 6, Some(new)) => {
                self.has_come_back |= self.was_preempted && new == OWN;
                self.keys.insert(port, new);
            }
            (0 | 6, None) => drop(self.keys.remove(&port)),
            (1, _) if self.holder.is_some() && self.holder != wanted => return CONFLICT,
            (1, _) => self.holder = wanted,
            (2, _) => self.holder = self.holder.filter(|_| self.holder != wanted),
            (3, _) => self.keys.clear(),
            (_, victim) if self.ports_of(victim.unwrap()).is_empty() => return CONFLICT,
            (_, victim) => {
                let takes_over = self.holder.map(|(port, _)| self.keys[&port]) == victim;
                (self.keys)
                    .retain(|each, key| Some(*key) != victim || (takes_over && *each == port));
                self.holder = if takes_over { wanted } else { self.holder };
            }
        }
        GOOD
    }
}

#[derive(Clone)]
pub struct Port {
    id: u8,
    name: NexusName,
    lun: Arc<Mutex<Lun>>,
    is_cut: Arc<AtomicBool>,
}

impl Nexus for Port {
    fn name(&self) -> &NexusName {
        &self.name
    }

    fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.is_cut, &other.is_cut)
    }

    fn has_ended(&self) -> bool {
        self.is_cut.load(Ordering::Relaxed)
    }

    async fn send(&self, order: &Order) -> Result<(Outcome, Vec<u8>), Failure> {
        let (mut lun, lost) = (lock(&self.lun), Err(Failure::transient("lost")));
        if self.has_ended() {
            return lost;
        }
        let number = lun.commands;
        lun.commands += 1;
        for (_, event) in Vec::from_iter(lun.planned.extract_if(.., |(at, _)| *at == number)) {
            match event {
                Event::CutBefore => {}
                Event::CutAfter => drop(lun.run(self.id, order)),
                Event::Delay => lun.delayed = Some((self.id, order.clone())),
                other => {
                    lun.happen(other);
                    continue;
                }
            }
            self.is_cut.store(true, Ordering::Relaxed);
            return lost;
        }
        let (status, data) = lun.run(self.id, order);
        let outcome = Outcome {
            status,
            sense_key: 5,
            ..Outcome::STOPPED
        };
        Ok((outcome, data))
    }
}

#[derive(Clone, Default)]
pub struct Folder {
    record: Arc<Mutex<Option<Record>>>,
    is_full: Arc<AtomicBool>,
    now: u64,
}

impl Store for Folder {
    async fn save(&self, record: Option<Record>) -> Result<(), Failure> {
        if self.is_full.load(Ordering::Relaxed) {
            return Err(Failure::transient("full"));
        }
        *lock(&self.record) = record;
        Ok(())
    }

    fn now(&self) -> u64 {
        self.now
    }

    fn disk(&self) -> &str {
        "model"
    }
}

pub struct Host {
    pub registration: Registration<Port, Folder>,
    lun: Arc<Mutex<Lun>>,
}

impl Host {
    pub fn new() -> Self {
        let lun = Lun {
            room: usize::MAX,
            ..Lun::default()
        };
        Self {
            registration: Registration::new(None, Folder::default()),
            lun: Arc::new(Mutex::new(lun)),
        }
    }

    pub fn restart(self) -> Self {
        let registration = Registration::new(self.stored(), self.registration.store.clone());
        Self {
            registration,
            ..self
        }
    }

    pub fn lun(&self) -> MutexGuard<'_, Lun> {
        lock(&self.lun)
    }

    pub fn stored(&self) -> Option<Record> {
        lock(&self.registration.store.record).clone()
    }

    pub fn wait(&mut self, seconds: u64) {
        self.registration.store.now += seconds;
    }

    pub fn set_disk_full(&self, is_full: bool) {
        (self.registration.store.is_full).store(is_full, Ordering::Relaxed);
    }

    /// It happens after so many more commands.
    pub fn plan(&self, commands: usize, event: Event) {
        let mut lun = self.lun();
        let at = lun.commands + commands;
        lun.planned.push((at, event));
    }

    pub fn log_in(&self, id: u8) -> Port {
        Port {
            id,
            name: NexusName {
                ports: id.to_string(),
                session: String::new(),
            },
            lun: self.lun.clone(),
            is_cut: Arc::default(),
        }
    }

    /// `None` if the path may not carry I/O under the host's key.
    pub fn admit(&self, port: &Port) -> Option<Access> {
        let _ = self.registration.admit(port, true).now_or_never().unwrap();
        self.registration.state.borrow().access(port)
    }

    pub fn perform(&self, ports: &[Port], action: Action) -> Result<(), Failure> {
        self.registration
            .perform(ports, action)
            .now_or_never()
            .unwrap()
    }
}
