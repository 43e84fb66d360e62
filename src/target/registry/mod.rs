//! Access control and the table of sessions: the part of a login that iSCSI and SRP share.

mod access;
mod channels;
mod dropping;
mod index;
mod numbers;

use std::collections::{BTreeMap, HashSet};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::watch;
use tracing::warn;

pub use self::access::Caller;
use self::access::TargetEntry;
use self::channels::{OWN_CHANNELS, SPARE_CHANNELS, SpareChannels, SrpHost};
use self::index::Index;
pub use self::numbers::NumberInUse;

use crate::config::{self, Chap, InitiatorId, LunMap, Portal, TargetChap};
use crate::control::status;
use crate::engine::Access;

/// The limit for each target. A session holds memory, and with `allow = ["*"]` anyone may open one.
pub const MAX_SESSIONS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AdmissionError {
    #[error("this portal has no such target")]
    NotFound,
    #[error("it is not in the target's `allow`")]
    Forbidden,
    #[error("its address is not in the `from` of its entry in `allow`")]
    WrongAddress,
    #[error("it has not passed the CHAP that the target now requires")]
    Unauthenticated,
    #[error("a secret that it needs could not be read at the start; see `iserd status`")]
    SecretMissing,
    #[error("the target has {MAX_SESSIONS} sessions already")]
    Full,
    #[error(
        "this host has its {OWN_CHANNELS} channels or more, and the target's {SPARE_CHANNELS} spare ones are taken; Linux goes on with those it has"
    )]
    NoChannel,
}

/// An initiator that asks for a session.
#[derive(Clone, Debug)]
pub struct SessionRequest {
    /// In lower case.
    pub target: String,
    pub initiator: InitiatorId,
    /// With `initiator`, it names the initiator port. On SRP it is a hash of the target's address.
    pub isid: [u8; 6],
    /// Whether the login ends that port's earlier sessions (reinstatement).
    pub replaces: bool,
    pub portal: Portal,
    pub address: SocketAddr,
    /// The CHAP credentials that it authenticated with.
    pub proved: Option<Chap>,
}

impl SessionRequest {
    fn caller(&self) -> Caller<'_> {
        Caller {
            initiator: &self.initiator,
            address: self.address.ip(),
            portal: &self.portal,
        }
    }
}

/// Passes on a change of access. The flag says that the initiator's list of LUNs has changed.
pub type OnAccess = Box<dyn Fn(&Access, bool) + Send>;

/// Sessions that have been told to end. Each channel closes when its session's connection has. Writes
/// may still be in a store then, but their LUN holds every later command until they have ended.
pub type EndingSessions = Vec<watch::Receiver<()>>;

pub async fn wait_until_gone(sessions: EndingSessions) {
    for mut gone in sessions {
        while gone.changed().await.is_ok() {}
    }
}

struct SessionEntry {
    request: SessionRequest,
    host: Option<SrpHost>,
    access: Access,
    /// The LUNs that the initiator had at its login, or at the last announced change.
    luns: LunMap,
    on_access: OnAccess,
    termination: watch::Sender<Option<String>>,
    gone: watch::Receiver<()>,
}

impl SessionEntry {
    fn is_terminated(&self) -> bool {
        self.termination.borrow().is_some()
    }

    /// The first reason counts. Returns the channel that closes when the session is gone.
    fn terminate(&self, reason: impl ToString) -> watch::Receiver<()> {
        if !self.is_terminated() {
            self.termination.send_replace(Some(reason.to_string()));
        }
        self.gone.clone()
    }

    /// Applies a new config of its target. An error means that the session must end.
    ///
    /// A new secret ends no session, so that both ends can take it at different times.
    fn update(&mut self, target: &TargetEntry) -> Result<(), AdmissionError> {
        let caller = self.request.caller();
        let allow = target.admit(caller)?;
        if caller.required_chap(allow).is_some() && self.request.proved.is_none() {
            return Err(AdmissionError::Unauthenticated);
        }
        let access = target.access(allow, caller);
        let luns = target.luns(&access);
        let announce = target.previous.is_none() && luns != self.luns;
        if announce || access != self.access {
            (self.on_access)(&access, announce);
        }
        self.access = access;
        if announce {
            self.luns = luns;
        }
        Ok(())
    }
}

#[derive(Default)]
struct Tables {
    targets: BTreeMap<String, TargetEntry>,
    index: Index,
    /// By target, and then in order of login. A session that is draining may outlive its target.
    sessions: BTreeMap<(String, u64), SessionEntry>,
    spares: SpareChannels,
    last_id: u64,
}

impl Tables {
    fn remove_target(&mut self, name: &str) {
        if let Some(old) = self.targets.remove(name) {
            self.index.remove(&old.config);
        }
    }
}

fn of_target(name: &str) -> std::ops::RangeInclusive<(String, u64)> {
    (name.to_owned(), 0)..=(name.to_owned(), u64::MAX)
}

/// A TSIH need not be unique here. It must be nonzero, and follow from the session's ID.
fn tsih(id: u64) -> u16 {
    u16::try_from(id % u64::from(u16::MAX)).unwrap_or_default() + 1
}

#[derive(Clone, Default)]
pub struct Registry(Arc<Mutex<Tables>>);

impl Registry {
    fn tables(&self) -> MutexGuard<'_, Tables> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds or changes a target. Its sessions get their new access, or are ended.
    pub fn publish(
        &self,
        config: Arc<config::Target>,
        previous: Option<Arc<config::Target>>,
        disk: u64,
    ) -> EndingSessions {
        let name = config.name.clone();
        let target = TargetEntry {
            config,
            previous,
            disk,
        };
        let mut ending = Vec::new();
        let mut tables = self.tables();
        for (_, session) in tables.sessions.range_mut(of_target(&name)) {
            ending.push(match session.update(&target) {
                Ok(()) => continue,
                Err(AdmissionError::NotFound) => session.terminate("its portal was closed"),
                Err(error) => session.terminate(error),
            });
        }
        tables.remove_target(&name);
        tables.index.add(&target.config);
        tables.targets.insert(name, target);
        ending
    }

    pub fn unpublish(&self, target: &str, reason: &str) -> EndingSessions {
        self.tables().remove_target(target);
        self.end_sessions(target, reason)
    }

    pub fn end_sessions(&self, target: &str, reason: &str) -> EndingSessions {
        let tables = self.tables();
        let sessions = tables.sessions.range(of_target(target));
        sessions.map(|(_, each)| each.terminate(reason)).collect()
    }

    /// The targets that listen on a portal, sorted by name.
    pub fn targets_on(&self, portal: &Portal) -> Vec<Arc<config::Target>> {
        let tables = self.tables();
        let configs = tables.targets.values().map(|target| &target.config);
        let here = configs.filter(|config| config.listen.contains(portal));
        here.cloned().collect()
    }

    /// Whether any target on the portal wants CRC32C. `None` if no target lists it.
    pub fn wants_crc(&self, portal: &Portal) -> Option<bool> {
        self.tables().index.wants_crc(portal)
    }

    /// The name of the target with this SRP GUID, if it listens on the portal.
    pub fn srp_target(&self, portal: &Portal, guid: [u8; 8]) -> Option<String> {
        let tables = self.tables();
        let is_here = |name: &&String| tables.targets[*name].config.listen.contains(portal);
        tables.index.with_guid(guid).find(is_here).cloned()
    }

    /// The CHAP that the initiator must pass and the portal group that it is told, or why it may not log in.
    pub fn login_terms(
        &self,
        target: &str,
        caller: Caller,
    ) -> Result<(Option<TargetChap>, u16), AdmissionError> {
        let tables = self.tables();
        let target = tables.targets.get(target).ok_or(AdmissionError::NotFound)?;
        let chap = caller.required_chap(target.admit(caller)?).cloned();
        Ok((chap, target.config.portal_group))
    }

    pub fn has_session(&self, request: &SessionRequest, wanted: u16) -> bool {
        let tables = self.tables();
        let mut sessions = tables.sessions.range(of_target(&request.target));
        sessions.any(|((_, id), each)| tsih(*id) == wanted && same_port(&each.request, request))
    }

    /// Adds a session, and ends those that it replaces. It checks access again, since a reload may have
    /// come during the login.
    pub fn register(
        &self,
        request: SessionRequest,
        on_access: OnAccess,
    ) -> Result<SessionSlot, AdmissionError> {
        let tables = &mut *self.tables();
        let target = (tables.targets.get(&request.target)).ok_or(AdmissionError::NotFound)?;
        let allow = target.admit(request.caller())?;
        let is_proved = |chap: &TargetChap| request.proved.iter().any(|it| chap.accepts(it));
        if !request.caller().required_chap(allow).is_none_or(is_proved) {
            return Err(AdmissionError::Unauthenticated);
        }
        let sessions = tables.sessions.range(of_target(&request.target));
        let (replaced, others): (Vec<_>, Vec<_>) = sessions
            .map(|(_, session)| session)
            .partition(|session| request.replaces && same_port(&session.request, &request));
        let host = SrpHost::of(&request);
        check_limits(&others, host.as_ref(), &mut tables.spares)?;
        let mut predecessors = Vec::new();
        for session in replaced {
            let (old, new) = (session.request.address.ip(), request.address.ip());
            if !session.is_terminated() && old != new {
                let (initiator, target) = (&request.initiator, &request.target);
                warn!(
                    "{initiator} logs in to {target} from {new}, which ends its session from {old}; if these are two hosts, give each a name of its own"
                );
            }
            predecessors.push(session.terminate("a new login replaced it"));
        }

        tables.last_id += 1;
        let key = (request.target.clone(), tables.last_id);
        let (termination, terminated) = watch::channel(None);
        let (present, gone) = watch::channel(());
        let access = target.access(allow, request.caller());
        let session = SessionEntry {
            luns: target.luns(&access),
            request,
            host,
            access,
            on_access,
            termination,
            gone,
        };
        tables.sessions.insert(key.clone(), session);
        Ok(SessionSlot {
            registry: self.clone(),
            key,
            disk: target.disk,
            predecessors,
            terminated,
            _present: present,
        })
    }

    pub fn initiators(&self, target: &str) -> Vec<status::Initiator> {
        let tables = self.tables();
        let sessions = tables.sessions.range(of_target(target));
        let present = sessions.filter(|(_, session)| !session.is_terminated());
        let describe = |(_, session): (_, &SessionEntry)| status::Initiator {
            name: session.request.initiator.to_string(),
            address: session.request.address.to_string(),
            portal: session.request.portal.to_string(),
            read_only: session.access.read_only,
            secret: (tables.targets.get(target)).and_then(|it| it.secret_in_use(&session.request)),
        };
        present.map(describe).collect()
    }
}

/// Fails unless a new session fits beside `others`. All the channels of an SRP host count as one session.
fn check_limits(
    others: &[&SessionEntry],
    host: Option<&SrpHost>,
    spares: &mut SpareChannels,
) -> Result<(), AdmissionError> {
    let channels = || others.iter().filter_map(|session| session.host.as_ref());
    let open = channels().filter(|&each| Some(each) == host).count();
    let hosts = channels().collect::<HashSet<_>>().len();
    if open == 0 && others.len() - channels().count() + hosts >= MAX_SESSIONS {
        return Err(AdmissionError::Full);
    }
    match host {
        Some(host) if !spares.admit(host.clone(), open) => Err(AdmissionError::NoChannel),
        _ => Ok(()),
    }
}

fn same_port(one: &SessionRequest, other: &SessionRequest) -> bool {
    one.initiator == other.initiator && one.isid == other.isid
}

/// A session's entry in the registry. Drop it only once the session's handle has been closed:
/// that tells a successor that no command of its own can overtake a write of this session.
pub struct SessionSlot {
    registry: Registry,
    key: (String, u64),
    /// The ID of the target device.
    pub disk: u64,
    /// The sessions that this login replaces.
    predecessors: EndingSessions,
    terminated: watch::Receiver<Option<String>>,
    _present: watch::Sender<()>,
}

impl SessionSlot {
    pub fn tsih(&self) -> u16 {
        tsih(self.key.1)
    }

    /// Start the session with this value before any await. Later changes come through [`OnAccess`].
    pub fn access(&self) -> Access {
        self.registry.tables().sessions[&self.key].access.clone()
    }

    pub fn used_old_secret(&self) -> bool {
        let tables = self.registry.tables();
        let request = &tables.sessions[&self.key].request;
        let target = tables.targets.get(&request.target);
        target.and_then(|it| it.secret_in_use(request)) == Some(status::SecretInUse::Old)
    }

    /// Whether the login has replaced any session.
    pub fn has_predecessors(&self) -> bool {
        !self.predecessors.is_empty()
    }

    /// The login must not be answered before this returns. It waits for no store.
    pub async fn wait_for_predecessors(&self) {
        wait_until_gone(self.predecessors.clone()).await;
    }

    /// Returns, with the reason, when the session has to end.
    pub async fn terminated(&self) -> String {
        let mut terminated = self.terminated.clone();
        let reason = terminated.wait_for(Option::is_some).await;
        reason.ok().and_then(|set| set.clone()).unwrap_or_default()
    }
}

impl Drop for SessionSlot {
    fn drop(&mut self) {
        let tables = &mut *self.registry.tables();
        let session = tables.sessions.remove(&self.key);
        if let Some(host) = session.and_then(|session| session.host) {
            let mut rest = tables.sessions.range(of_target(&self.key.0));
            if !rest.any(|(_, each)| each.host.as_ref() == Some(&host)) {
                tables.spares.note_absence(&host);
            }
        }
    }
}
