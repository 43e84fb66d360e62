//! What a gateway knows of a LUN, and what follows for initiators and for `status`. No I/O.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::disputes::Tenure;
use super::messages::{Peer, Role, Shape};
use super::record::Owner;
use crate::engine::GatewayReport;
use crate::engine::disk::{AluaState, GatewayView, MAX_OTHER_GATEWAYS};

/// A round takes up to three seconds, and a standby is heard once in each.
const SILENT_AFTER: Duration = Duration::from_secs(7);
/// A gateway that stays silent for this long, while Ceph answers, has been retired.
const RETIRED_AFTER: Duration = Duration::from_secs(600);
/// As for a request that is stuck in a store.
pub const SLOW_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GatewayStatus {
    pub role: Role,
    /// The owner's portal group.
    pub owner: Option<u16>,
    /// Why hosts cannot count on this gateway.
    pub error: Option<String>,
    pub length: u64,
    /// It has had a lasting role since the LUN was opened.
    pub has_settled: bool,
}

pub struct State {
    pub own: Peer,
    /// By portal group, each with the time at which it was last heard.
    others: BTreeMap<u16, (Role, Instant)>,
    /// As of the last read of the record.
    pub recorded_owner: Option<Owner>,
    pub read_at: Instant,
    /// See [`GatewayView`].
    pub lease_end: Duration,
    pub length: u64,
    /// False until this client has put the recorded reservations in force.
    pub has_adopted: bool,
    /// Set while the record must name this gateway.
    pub is_recorded: bool,
    /// Set while it is the owner, and has not agreed to step down.
    pub tenure: Option<Tenure>,
    pub report: GatewayReport,
    /// How the last owner that it has heard differs from its config. It must not replace that owner.
    pub mismatch: Option<String>,
    /// Why it is unavailable.
    pub error: Option<String>,
    has_settled: bool,
}

impl State {
    pub fn new(portal_group: u16, shape: Shape, length: u64) -> Self {
        Self {
            own: Peer {
                instance: String::new(),
                portal_group,
                role: Role::Candidate,
                shape,
                revision: 0,
                is_aborting: false,
            },
            others: BTreeMap::new(),
            recorded_owner: None,
            read_at: Instant::now(),
            lease_end: Duration::ZERO,
            length,
            has_adopted: false,
            is_recorded: false,
            tenure: None,
            report: GatewayReport::default(),
            mismatch: None,
            error: None,
            has_settled: false,
        }
    }

    pub fn hear(&mut self, peer: &Peer, now: Instant) {
        let group = peer.portal_group;
        if self.others.len() == MAX_OTHER_GATEWAYS {
            self.others
                .retain(|_, (_, heard)| now < *heard + SILENT_AFTER);
        }
        let has_room = self.others.len() < MAX_OTHER_GATEWAYS || self.others.contains_key(&group);
        if has_room && group != self.own.portal_group {
            self.others.insert(group, (peer.role, now));
        }
    }

    /// Ceph has answered a read of the record.
    pub fn handle_read(&mut self, now: Instant) {
        self.others
            .retain(|_, (_, heard)| now - *heard < RETIRED_AFTER);
        self.read_at = now;
    }

    /// After a round in which no gateway answered as the owner.
    pub fn forget_owner(&mut self) {
        for (role, _) in self.others.values_mut().filter(|it| it.0 == Role::Owner) {
            *role = Role::Unavailable;
        }
    }

    pub fn handle_report(&mut self, report: GatewayReport, now: Instant) {
        if let Some(tenure) = self
            .tenure
            .as_mut()
            .filter(|_| report.transfers != self.report.transfers)
        {
            tenure.note_use(now);
        }
        (self.own.is_aborting, self.report) = (report.is_aborting != 0, report);
    }

    fn other_roles(&self, now: Instant) -> impl Iterator<Item = (u16, Role)> {
        self.others
            .iter()
            .map(move |(group, &(role, heard))| match role {
                _ if now >= heard + SILENT_AFTER => (*group, Role::Unavailable),
                Role::Owner if self.own.role == Role::Owner => (*group, Role::Unavailable),
                _ => (*group, role),
            })
    }

    pub fn view(&self, now: Instant) -> GatewayView {
        let state_of = |role| match role {
            Role::Standby | Role::Candidate => AluaState::Standby,
            Role::TakingOver => AluaState::Transitioning,
            Role::Owner => AluaState::Optimized,
            Role::Unavailable => AluaState::Unavailable,
        };
        let role = self.own.role;
        GatewayView {
            lease_end: self.lease_end,
            length: self.length,
            inactive_state: match role {
                // With no other path to try, Linux waits in this state, and fails I/O in the others.
                _ if self.others.is_empty() => AluaState::Transitioning,
                Role::Owner => AluaState::Unavailable,
                _ => state_of(role),
            },
            takes_claims: !matches!(role, Role::Owner | Role::Unavailable),
            others: Vec::from_iter(self.other_roles(now).map(|(id, role)| (id, state_of(role)))),
        }
    }

    pub fn status(&mut self, now: Instant) -> GatewayStatus {
        let role = self.own.role;
        let other_owner = self.other_roles(now).find(|it| it.1 == Role::Owner);
        let owner = match role {
            Role::Owner => Some(self.own.portal_group),
            _ => other_owner.map(|it| it.0),
        };
        self.has_settled |= owner.is_some() || self.error.is_some();
        let error = self.error.clone().or_else(|| match owner {
            _ if now >= self.read_at + SLOW_AFTER => Some(unanswered()),
            Some(_) => None,
            None => Some("no gateway serves it until a takeover has ended".into()),
        });
        GatewayStatus {
            role,
            owner,
            error,
            length: self.length,
            has_settled: self.has_settled,
        }
    }
}

pub fn unanswered() -> String {
    let seconds = SLOW_AFTER.as_secs();
    format!("Ceph has not answered for {seconds} s or more; check the network, and `ceph status`")
}
