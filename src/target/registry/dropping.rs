//! `iserd session drop`: ends the sessions that an administrator names.

use std::net::{IpAddr, SocketAddr};

use tokio::time::timeout;

use super::{Registry, SessionRequest, wait_until_gone};
use crate::config::{InitiatorId, Invalid, Portal, parse_initiator_id};
use crate::control::Answer;
use crate::control::sessions::{DropSessions, DroppedSession, DroppedSessions};
use crate::target::TIMEOUT;
use crate::text::{count, quote};

/// What a session must have in order to be dropped.
struct Filter {
    initiator: InitiatorId,
    target: Option<String>,
    address: Option<(IpAddr, Option<u16>)>,
    portal: Option<Portal>,
}

fn parse_address(text: &str) -> Answer<(IpAddr, Option<u16>)> {
    let with_port = text
        .parse()
        .map(|it: SocketAddr| (it.ip(), Some(it.port())));
    let parsed = with_port.or_else(|_| text.trim_matches(['[', ']']).parse().map(|ip| (ip, None)));
    parsed.map_err(|_| {
        format!(
            "{} is not an IP address; copy it from `iserd status`, with or without its port",
            quote(text)
        )
    })
}

impl Filter {
    fn parse(request: &DropSessions) -> Answer<Self> {
        let initiator = parse_initiator_id(request.initiator.trim());
        let Some(initiator) = initiator.ok().filter(|it| *it != InitiatorId::Anyone) else {
            let name = quote(&request.initiator);
            return Err(format!(
                "{name} is not one initiator; copy its name or port ID from `iserd status`"
            ));
        };
        let given = |text: &Option<String>| text.as_deref().map(|it| it.trim().to_owned());
        Ok(Self {
            initiator,
            target: given(&request.target).map(|name| name.to_lowercase()),
            address: given(&request.from)
                .map(|it| parse_address(&it))
                .transpose()?,
            portal: given(&request.portal)
                .map(|it| it.parse())
                .transpose()
                .map_err(|error: Invalid| error.to_string())?,
        })
    }

    fn matches_connection(&self, session: &SessionRequest) -> bool {
        let is_from = |(ip, port): (IpAddr, Option<u16>)| {
            ip.to_canonical() == session.address.ip().to_canonical()
                && port.is_none_or(|port| port == session.address.port())
        };
        self.target.as_ref().is_none_or(|it| *it == session.target)
            && self.portal.as_ref().is_none_or(|it| *it == session.portal)
            && self.address.is_none_or(is_from)
    }
}

impl Registry {
    /// Returns once their connections have closed. Nothing keeps the initiator from logging in again.
    pub async fn drop_sessions(&self, request: &DropSessions) -> Answer<DroppedSessions> {
        let filter = Filter::parse(request)?;
        let (mut dropped, mut ending, mut others) = (Vec::new(), Vec::new(), 0);
        for session in self.tables().sessions.values() {
            let request = &session.request;
            if request.initiator != filter.initiator || session.is_terminated() {
                continue;
            }
            if !filter.matches_connection(request) {
                others += 1;
                continue;
            }
            ending.push(session.terminate("`iserd session drop` ended it"));
            dropped.push(DroppedSession {
                target: request.target.clone(),
                initiator: request.initiator.to_string(),
                address: request.address.to_string(),
                portal: request.portal.to_string(),
            });
        }
        let initiator = filter.initiator;
        if dropped.is_empty() {
            let found = match others {
                0 => "no session".into(),
                _ => format!("{}, but none like that", count(others, "session")),
            };
            return Err(format!(
                "{initiator} has {found}; `iserd status` lists the sessions"
            ));
        }
        let closed = timeout(TIMEOUT, wait_until_gone(ending)).await;
        closed.map(|()| DroppedSessions { dropped }).map_err(|_| {
            format!("a connection of {initiator} has not closed after {TIMEOUT:?}; see `iserd status` for a reactor that does not answer")
        })
    }
}
