//! Whom a target admits, and what each initiator may use.

use std::net::IpAddr;
use std::sync::Arc;

use super::{AdmissionError, SessionRequest};
use crate::config::{self, Allow, InitiatorId, LunMap, Portal, TargetChap};
use crate::control::status::SecretInUse;
use crate::engine::Access;

/// An initiator's name, and where its connection comes from and goes to.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    pub initiator: &'a InitiatorId,
    pub address: IpAddr,
    pub portal: &'a Portal,
}

impl Caller<'_> {
    /// A name that has an entry of its own never falls back on `"*"`, wherever it comes from.
    pub fn entry<'a>(&self, target: &'a config::Target) -> Result<&'a Allow, AdmissionError> {
        let allow = (target.admit(self.initiator)).ok_or(AdmissionError::Forbidden)?;
        match allow.admits_address(self.address) {
            true => Ok(allow),
            false => Err(AdmissionError::WrongAddress),
        }
    }

    pub(super) fn required_chap<'a>(&self, allow: &'a Allow) -> Option<&'a TargetChap> {
        (allow.chap.as_ref()).filter(|_| !self.portal.transport.is_srp())
    }
}

pub(super) struct TargetEntry {
    pub config: Arc<config::Target>,
    /// The old config, while a reload changes the LUNs. A LUN number may then mean the old store or the
    /// new one, so a session gets only the access that both configs grant.
    pub previous: Option<Arc<config::Target>>,
    pub disk: u64,
}

impl TargetEntry {
    pub fn admit(&self, caller: Caller) -> Result<&Allow, AdmissionError> {
        if !self.config.listen.contains(caller.portal) {
            return Err(AdmissionError::NotFound);
        }
        let allow = caller.entry(&self.config)?;
        // SRP uses no secret, but is refused too: a target with an unreadable secret is misconfigured.
        match allow.chap.as_ref().and_then(|it| it.current.why_unusable()) {
            Some(_) => Err(AdmissionError::SecretMissing),
            None => Ok(allow),
        }
    }

    pub fn access(&self, allow: &Allow, caller: Caller) -> Access {
        let mut access = Access {
            luns: allow.luns.clone(),
            read_only: allow.read_only,
            throttle: allow.throttle,
            is_named: allow.initiator != InitiatorId::Anyone,
        };
        match self.previous.as_ref().map(|config| caller.entry(config)) {
            None => {}
            Some(Err(_)) => access.luns = Some(LunMap::new()),
            Some(Ok(before)) => {
                access.read_only |= before.read_only;
                access.luns = access.luns.or_else(|| before.luns.clone());
                if let Some(luns) = &mut access.luns {
                    luns.retain(|&number, &mut id| {
                        allow.lun_at(number) == Some(id) && before.lun_at(number) == Some(id)
                    });
                }
            }
        }
        access
    }

    pub fn secret_in_use(&self, session: &SessionRequest) -> Option<SecretInUse> {
        let (caller, proved) = (session.caller(), session.proved.as_ref()?);
        let chap = caller.required_chap(caller.entry(&self.config).ok()?)?;
        Some(match (chap.accepts(proved), chap.is_current(proved)) {
            (true, true) => SecretInUse::Current,
            (true, false) => SecretInUse::Old,
            (false, _) => SecretInUse::Retired,
        })
    }

    /// The LUNs behind `access`, as the config has them.
    pub fn luns(&self, access: &Access) -> LunMap {
        let all = || self.config.luns.iter().map(|it| (it.id, it.id)).collect();
        access.luns.clone().unwrap_or_else(all)
    }
}
