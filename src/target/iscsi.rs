//! One iSCSI connection of a target, on TCP or iSER: its login, then discovery or a session.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

use tracing::{debug, info, warn};

use super::connection::{Incoming, LoginPermit};
use super::discovery;
use super::registry::{AdmissionError, Caller, SessionRequest, SessionSlot};
use crate::config::InitiatorId;
use crate::engine::{self, Handle, IscsiConnection, TargetSession};
use crate::proto::Violation;
use crate::proto::login::Status;
use crate::proto::login::target::{Accepted, LoginRequest, Refusal, Step, TargetLogin};
use crate::proto::pdu::{Pdu, opcode};
use crate::proto::send_targets::{Reply, Responder};

/// After the login, iSER initiators can receive only this much data in a PDU.
const ISER_REPLY_MAX: u32 = 128;
/// A discovery session is never joined or replaced, so its TSIH need not be unique.
const DISCOVERY_TSIH: u16 = 1;

/// Why a connection ends.
#[derive(Debug, thiserror::Error)]
enum CloseReason {
    #[error(transparent)]
    Refused(#[from] Box<Refusal>),
    #[error(transparent)]
    Closed(#[from] engine::Error),
    #[error(transparent)]
    Broken(#[from] Violation),
    #[error("{0}")]
    Terminated(String),
}

struct IscsiHandler {
    incoming: Incoming,
    connection: Arc<IscsiConnection>,
    login: TargetLogin,
    logged_in: bool,
}

/// An initiator that has passed the login's checks, and awaits the last response.
struct Authenticated {
    request: LoginRequest,
    accepted: Accepted,
    local: SocketAddr,
    remote: SocketAddr,
}

pub async fn serve(incoming: Incoming, handle: Handle, mut permit: LoginPermit) {
    let mut handler = IscsiHandler {
        login: TargetLogin::new(incoming.portal.transport.is_iser()),
        incoming,
        connection: Arc::new(IscsiConnection(handle)),
        logged_in: false,
    };
    let mut slot = None;
    let Err(end) = handler.run(&mut permit, &mut slot).await;
    handler.report(&end);
    if let CloseReason::Refused(refusal) = end
        && let Err(cause) = handler.send(&refusal.response).await
    {
        debug!("a refusal did not reach its initiator: {cause}");
    }
    handler.connection.0.close().await;
    drop((slot, permit));
}

fn initiator(login_request: &LoginRequest) -> InitiatorId {
    InitiatorId::Name(login_request.initiator_name.to_lowercase())
}

impl IscsiHandler {
    async fn send(&self, pdu: &Pdu) -> Result<(), CloseReason> {
        Ok(self.connection.send(&pdu.to_bytes()).await?)
    }

    async fn receive(&self) -> Result<Pdu, CloseReason> {
        Ok(Pdu::from_bytes(self.connection.receive().await?.bytes())?)
    }

    /// Writes the one log line about the connection's end.
    fn report(&self, end: &CloseReason) {
        let known = self.login.login_request().zip(self.incoming.addresses);
        let Some((login_request, (_, remote))) = known else {
            return self.incoming.log_dropped(end);
        };
        let portal = &self.incoming.portal;
        let who = format!("{} at {remote}", login_request.initiator_name);
        match (&login_request.target_name, self.logged_in, end) {
            (Some(target), true, _) => info!("the session of {who} with {target} ended: {end}"),
            (None, true, CloseReason::Broken(_)) => warn!("dropped {who} on {portal}: {end}"),
            (None, true, _) => debug!("the discovery by {who} on {portal} ended: {end}"),
            (target, false, _) => {
                let target = target.as_deref().unwrap_or("discovery");
                let verb = match end {
                    CloseReason::Refused(_) => "refused",
                    _ => "dropped",
                };
                warn!("{verb} the login of {who} to {target} on {portal}: {end}");
            }
        }
    }

    /// The caller keeps `permit` and `slot`, since both must outlive the connection's close.
    async fn run(
        &mut self,
        permit: &mut LoginPermit,
        slot: &mut Option<SessionSlot>,
    ) -> Result<Infallible, CloseReason> {
        let pending_login = async {
            let login = self.authenticate().await?;
            match login.request.target_name.as_deref() {
                Some(target) => Ok::<_, CloseReason>((target.to_lowercase(), login)),
                None => match self.run_session(&login, None, DISCOVERY_TSIH).await? {},
            }
        };
        let (target, login) = tokio::select! {
            biased;
            reason = permit.revoked() => return Err(CloseReason::Terminated(reason.into())),
            login = pending_login => login?,
        };
        let slot = &*slot.insert(self.register(&target, &login)?);
        let admitted = permit.admit(slot.has_predecessors());
        admitted.map_err(|cause| {
            self.login
                .refuse(Status::OUT_OF_RESOURCES, cause.to_string())
        })?;
        let session = async {
            self.start_session(slot, &login).await?;
            let (name, remote) = (&login.request.initiator_name, login.remote);
            let (portal, queue) = (&self.incoming.portal, self.incoming.queue.describe());
            let secret = if slot.used_old_secret() {
                ", with the old secret"
            } else {
                ""
            };
            info!("{name} at {remote} logged in to {target} on {portal}{queue}{secret}");
            self.run_session(&login, Some(&target), slot.tsih()).await
        };
        tokio::select! {
            biased;
            reason = slot.terminated() => Err(CloseReason::Terminated(reason)),
            end = session => end,
        }
    }

    fn deny(&mut self, error: AdmissionError) -> Box<Refusal> {
        let status = match error {
            AdmissionError::NotFound => Status::NOT_FOUND,
            AdmissionError::Forbidden | AdmissionError::WrongAddress => Status::FORBIDDEN,
            AdmissionError::Unauthenticated => Status::AUTHENTICATION_FAILED,
            AdmissionError::SecretMissing => Status::SERVICE_UNAVAILABLE,
            AdmissionError::Full | AdmissionError::NoChannel => Status::OUT_OF_RESOURCES,
        };
        self.login.refuse(status, error.to_string())
    }

    fn decide(
        &mut self,
        login_request: &LoginRequest,
        remote: SocketAddr,
    ) -> Result<Step, Box<Refusal>> {
        let (registry, portal) = (&self.incoming.registry, &self.incoming.portal);
        let caller = Caller {
            initiator: &initiator(login_request),
            address: remote.ip(),
            portal,
        };
        let Some(target) = login_request.target_name.as_deref().map(str::to_lowercase) else {
            let targets = registry.targets_on(portal);
            return self.login.admit(&discovery::policy(&targets, caller));
        };
        let terms = registry.login_terms(&target, caller);
        let (chap, portal_group) = terms.map_err(|error| self.deny(error))?;
        let mut policy = discovery::policy_of([chap.as_ref()]);
        policy.portal_group = portal_group;
        self.login.admit(&policy)
    }

    async fn authenticate(&mut self) -> Result<Authenticated, CloseReason> {
        let first = self.receive().await?;
        let (local, remote) = match self.incoming.addresses {
            Some(addresses) => addresses,
            None => self.connection.addresses().await?,
        };
        self.incoming.addresses = Some((local, remote));
        let mut step = self.login.handle_request(&first)?;
        loop {
            step = match step {
                Step::Decide(login_request) => self.decide(&login_request, remote)?,
                Step::Send(response) => {
                    self.send(&response).await?;
                    let request = self.receive().await?;
                    self.login.handle_request(&request)?
                }
                Step::Ready(accepted) => {
                    let request = self.login.login_request().cloned();
                    return Ok(Authenticated {
                        request: request.expect("a login is decided before it is ready"),
                        accepted,
                        local,
                        remote,
                    });
                }
            };
        }
    }

    /// Sends the last login response, and then answers the PDUs that the core passes up: text requests,
    /// a discovery session's logout, and cold resets. `target` is `None` in discovery.
    async fn run_session(
        &mut self,
        login: &Authenticated,
        target: Option<&str>,
        tsih: u16,
    ) -> Result<Infallible, CloseReason> {
        self.logged_in = true;
        let response = login.accepted.response(tsih);
        // Start to receive before the response is sent. That replaces a receive which `start_session`
        // abandoned, and which would swallow the first request.
        let requests = self.answer_requests(login, target);
        Ok(tokio::try_join!(biased; requests, self.send(&response))?.0)
    }

    async fn answer_requests(
        &self,
        login: &Authenticated,
        target: Option<&str>,
    ) -> Result<Infallible, CloseReason> {
        let (initiator, proved) = (initiator(&login.request), &login.accepted.proved);
        let (registry, portal) = (&self.incoming.registry, &self.incoming.portal);
        let caller = Caller {
            initiator: &initiator,
            address: login.remote.ip(),
            portal,
        };
        if target.is_none()
            && discovery::used_old_secret(&registry.targets_on(portal), caller, proved)
        {
            info!(
                "{initiator} at {} logged in to discovery on {portal}, with the old secret",
                login.remote
            );
        }
        let visible = || {
            let mut targets = registry.targets_on(portal);
            targets.retain(|each| match target {
                Some(own) => each.name == own,
                None => discovery::is_listed(each, caller, proved),
            });
            let entry = |each: &Arc<_>| discovery::entry(each, portal, login.local);
            targets.iter().map(entry).collect()
        };
        let mut responder = Responder::new(match target {
            Some(_) if portal.transport.is_iser() => ISER_REPLY_MAX,
            _ => login.accepted.params.max_send_segment,
        });
        loop {
            let request = self.receive().await?;
            if let (Some(target), opcode::TASK_REQUEST) = (target, request.opcode()) {
                let reason = format!("{initiator} asked for a cold reset of the target");
                registry.end_sessions(target, &reason);
                continue;
            }
            match responder.handle_request(&request, visible)? {
                Reply::Nothing => {}
                Reply::Send(response) => self.send(&response).await?,
                Reply::SendAndClose(response) => {
                    self.send(&response).await?;
                    return Err(CloseReason::Terminated("the initiator logged out".into()));
                }
            }
        }
    }

    fn register(
        &mut self,
        target: &str,
        login: &Authenticated,
    ) -> Result<SessionSlot, Box<Refusal>> {
        let (registry, tsih) = (&self.incoming.registry, login.request.tsih);
        let request = SessionRequest {
            target: target.to_owned(),
            initiator: initiator(&login.request),
            isid: login.request.isid,
            replaces: true,
            portal: self.incoming.portal.clone(),
            address: login.remote,
            proved: login.accepted.proved.first().cloned(),
        };
        if tsih != 0 {
            let status = match registry.has_session(&request, tsih) {
                true => Status::TOO_MANY_CONNECTIONS,
                false => Status::NO_SUCH_SESSION,
            };
            let reason = "it wants to join a session, and a session has one connection";
            return Err(self.login.refuse(status, reason));
        }
        let connection = self.connection.clone();
        let on_access = Box::new(move |access: &_, changed| connection.set_access(access, changed));
        let registered = registry.register(request, on_access);
        registered.map_err(|error| self.deny(error))
    }

    async fn start_session(
        &mut self,
        slot: &SessionSlot,
        login: &Authenticated,
    ) -> Result<(), CloseReason> {
        tokio::select! {
            biased;
            () = slot.wait_for_predecessors() => {}
            early = self.receive() => {
                let cause = early.map_or_else(|end| end.to_string(), |_| "it spoke out of turn".into());
                let reason = format!("its old session was still closing, and then {cause}");
                return Err(CloseReason::Terminated(reason));
            }
        }
        let session = TargetSession {
            disk: slot.disk,
            initiator_name: &login.request.initiator_name.to_lowercase(),
            isid: login.request.isid,
            params: login.accepted.params.into(),
            access: &slot.access(),
        };
        let started = self.connection.start_target(&session).await;
        let refuse =
            |error: engine::Error| self.login.refuse(Status::OUT_OF_RESOURCES, error.message);
        Ok(started.map_err(refuse)?)
    }
}
