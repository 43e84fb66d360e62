//! The target's end of a login.
//!
//! Give each request to [`TargetLogin::handle_request`]. Answer [`Step::Decide`] with
//! [`TargetLogin::admit`] or [`TargetLogin::refuse`]. The login ends with [`Step::Ready`] or a
//! [`Refusal`].

use super::negotiation::{Negotiation, Side};
use super::target_auth::Authenticator;
use super::{Flags, ISID, Params, STATUS, Stage, Status, TSIH, VERSION_MIN};
use crate::proto::Violation;
use crate::proto::chap::{Chap, Credential};
use crate::proto::keys::{self, Incoming, Keys, MAX_TEXT, Outgoing};
use crate::proto::pdu::{Pdu, opcode};

/// Who asks for what. The names are as they were sent, and safe to print.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LoginRequest {
    pub initiator_name: String,
    /// `None` for a discovery session.
    pub target_name: Option<String>,
    pub isid: [u8; 6],
    /// Not zero if it wants to join a session that exists.
    pub tsih: u16,
}

/// The terms on which an initiator may log in.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// It must prove one of these, if there are any. A discovery session may have several, one
    /// for each target behind the portal.
    pub chap: Vec<Chap>,
    /// No longer accepted. They are known only so that a refusal can say so.
    pub expired: Vec<Credential>,
    /// Also admits an initiator that does not offer CHAP. A wrong secret is still refused.
    pub chap_optional: bool,
    pub portal_group: u16,
}

#[derive(Debug)]
pub enum Step {
    /// Send this, and wait for the next request.
    Send(Pdu),
    Decide(LoginRequest),
    /// The initiator is authenticated. [`TargetLogin::refuse`] is still possible.
    Ready(Accepted),
}

#[derive(Debug)]
pub struct Accepted {
    pub params: Params,
    /// Those of [`Policy::chap`] that the initiator proved.
    pub proved: Vec<Chap>,
    response: Pdu,
}

impl Accepted {
    /// The last response, to send once the session is ready for commands. `tsih` is not zero.
    pub fn response(&self, tsih: u16) -> Pdu {
        let mut response = self.response.clone();
        response.set_field(TSIH, tsih.to_be_bytes());
        response
    }
}

/// Send the response, log the reason, and close the connection.
#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
pub struct Refusal {
    pub response: Pdu,
    pub status: Status,
    /// Calls the initiator "it". The caller adds its name and address.
    pub reason: String,
}

/// A refusal that has no response yet.
pub(super) struct Denial {
    status: Status,
    reason: String,
}

impl Denial {
    pub fn new(status: Status, reason: impl Into<String>) -> Self {
        let reason = reason.into();
        Self { status, reason }
    }
}

impl From<Violation> for Denial {
    fn from(violation: Violation) -> Self {
        Self::new(Status::INITIATOR_ERROR, violation.0)
    }
}

enum Phase {
    /// The first text is not complete yet.
    Opening,
    /// Holds that text.
    Deciding(Keys),
    Admitted(Authenticator, Negotiation),
    Over,
}

pub struct TargetLogin {
    iser: bool,
    phase: Phase,
    login_request: Option<LoginRequest>,
    /// The stage that the next request must be in, once there has been one.
    stage: Option<Stage>,
    /// The stage that the last request asked to move to.
    next: Option<Stage>,
    /// What every response echoes of the last request.
    echo: Pdu,
    incoming: Incoming,
    outgoing: Outgoing,
    rounds: usize,
}

impl TargetLogin {
    pub fn new(iser: bool) -> Self {
        Self {
            iser,
            phase: Phase::Opening,
            login_request: None,
            stage: None,
            next: None,
            echo: Pdu::new(opcode::LOGIN_RESPONSE, 0, 0),
            incoming: Incoming::default(),
            outgoing: Outgoing::default(),
            rounds: 0,
        }
    }

    /// Known from [`Step::Decide`] on.
    pub fn login_request(&self) -> Option<&LoginRequest> {
        self.login_request.as_ref()
    }

    pub fn handle_request(&mut self, request: &Pdu) -> Result<Step, Box<Refusal>> {
        let step = self.advance(request);
        step.map_err(|denial| self.refuse(denial.status, denial.reason))
    }

    /// Answers [`Step::Decide`]. It does not return that step again.
    pub fn admit(&mut self, policy: &Policy) -> Result<Step, Box<Refusal>> {
        let step = self.begin(policy);
        step.map_err(|denial| self.refuse(denial.status, denial.reason))
    }

    /// Ends the login: every later request is refused too.
    pub fn refuse(&mut self, status: Status, reason: impl Into<String>) -> Box<Refusal> {
        self.phase = Phase::Over;
        let mut response = self.echo.clone();
        response.set_field(STATUS, status.0.to_be_bytes());
        Box::new(Refusal {
            response,
            status,
            reason: reason.into(),
        })
    }

    fn advance(&mut self, request: &Pdu) -> Result<Step, Denial> {
        let flags = self.check_header(request)?;
        (self.stage, self.next) = (Some(flags.stage), flags.next);
        if !self.outgoing.is_empty() {
            if flags.continues || !request.data.is_empty() {
                return Err(Violation::new("it spoke before our response was complete").into());
            }
            return Ok(self.respond());
        }
        self.incoming.push(&request.data, MAX_TEXT)?;
        if flags.continues {
            return Ok(self.respond());
        }
        let keys = Keys::parse(&self.incoming.take())?;
        if self.login_request.is_some() {
            return self.answer(&keys);
        }
        let login_request = read_login_request(&keys, request)?;
        self.login_request = Some(login_request.clone());
        self.phase = Phase::Deciding(keys);
        Ok(Step::Decide(login_request))
    }

    fn check_header(&mut self, request: &Pdu) -> Result<Flags, Denial> {
        let session: [u8; 8] = request.field(ISID);
        let same_session = self.rounds == 0 || session == self.echo.field(ISID);
        self.echo = Pdu::new(opcode::LOGIN_RESPONSE, 0, request.task_tag());
        self.echo.set_field(ISID, session);
        super::count_round(&mut self.rounds)?;
        let expected = matches!(self.phase, Phase::Opening | Phase::Admitted(..));
        if request.opcode() != opcode::LOGIN_REQUEST || !expected {
            let reason = format!("it sent opcode {:#04x} out of turn", request.opcode());
            return Err(Denial::new(Status::INVALID_DURING_LOGIN, reason));
        }
        if request.header[VERSION_MIN] != 0 {
            let reason = "it needs a later version of iSCSI";
            return Err(Denial::new(Status::UNSUPPORTED_VERSION, reason));
        }
        if !same_session {
            return Err(Violation::new("it changed its ISID or TSIH during the login").into());
        }
        let flags = Flags::read(request.header[1])?;
        if self.stage.is_some_and(|stage| stage != flags.stage) {
            return Err(Violation::new("it changed the login stage without consent").into());
        }
        Ok(flags)
    }

    fn begin(&mut self, policy: &Policy) -> Result<Step, Denial> {
        let Phase::Deciding(keys) = std::mem::replace(&mut self.phase, Phase::Over) else {
            return Err(out_of_order());
        };
        let request = self.login_request();
        let discovery = request.is_none_or(|who| who.target_name.is_none());
        if !discovery {
            self.outgoing
                .push("TargetPortalGroupTag", policy.portal_group);
        }
        let negotiation = Negotiation::new(Side {
            is_target: true,
            iser: self.iser,
            discovery,
            header_digest: true,
            data_digest: true,
            lists_digests: false,
        });
        self.phase = Phase::Admitted(Authenticator::new(policy), negotiation);
        self.answer(&keys)
    }

    fn answer(&mut self, keys: &Keys) -> Result<Step, Denial> {
        let (Phase::Admitted(authenticator, negotiation), Some(login_request)) =
            (&mut self.phase, &self.login_request)
        else {
            return Err(out_of_order());
        };
        let operational = self.stage == Some(Stage::Operational);
        if !operational {
            authenticator.handle(keys, &mut self.outgoing)?;
        }
        if operational || self.next.is_some() {
            authenticator.skip()?;
        }
        negotiation.cap_first_burst(keys.get("MaxBurstLength"));
        for (key, value) in keys.iter() {
            match key {
                "InitiatorName" | "TargetName" | "SessionType" => {
                    login_request.confirm(key, value)?
                }
                _ if super::is_security_key(key) => {}
                _ => negotiation.handle(key, value, &mut self.outgoing)?,
            }
        }
        if negotiation.iser_declined() {
            return Err(Violation::new("it declined iSER on an RDMA connection").into());
        }
        if operational {
            negotiation.declare_segment(&mut self.outgoing);
        }
        Ok(self.respond())
    }

    /// The only place that agrees to a change of stage. It requires that authentication has succeeded.
    fn respond(&mut self) -> Step {
        let passed = match &self.phase {
            Phase::Admitted(authenticator, negotiation) => {
                authenticator.passed().map(|proved| (proved, negotiation))
            }
            _ => None,
        };
        let stage = self.stage.unwrap_or(Stage::Security);
        let next = self.next.filter(|_| passed.is_some());
        let (flags, piece) = Flags::for_piece(&mut self.outgoing, stage, next);
        let mut response = self.echo.clone().with_data(piece);
        response.header[1] = flags.to_byte();
        self.stage = Some(flags.next.unwrap_or(stage));
        match passed.filter(|_| flags.next == Some(Stage::FullFeature)) {
            Some((proved, negotiation)) => Step::Ready(Accepted {
                params: negotiation.params(),
                proved: proved.to_vec(),
                response,
            }),
            None => Step::Send(response),
        }
    }
}

impl LoginRequest {
    /// libiscsi repeats these keys in each stage. The policy was chosen by their first values.
    fn confirm(&self, key: &str, value: &str) -> Result<(), Violation> {
        let first = match (key, &self.target_name) {
            ("InitiatorName", _) => &self.initiator_name,
            ("TargetName", Some(name)) => name,
            ("TargetName", None) => return Ok(()),
            (_, Some(_)) => "Normal",
            (_, None) => "Discovery",
        };
        if value != first {
            return Err(Violation(format!("it changed {key} during the login")));
        }
        Ok(())
    }
}

fn out_of_order() -> Denial {
    Denial::new(Status::TARGET_ERROR, "the login was handled out of order")
}

fn read_login_request(keys: &Keys, request: &Pdu) -> Result<LoginRequest, Denial> {
    let name = |key| match keys.require(key) {
        Ok(name) if super::is_usable_name(name) => Ok(name.to_owned()),
        Ok(name) => Err(keys::bad_value(key, name).into()),
        Err(missing) => Err(Denial::new(Status::MISSING_PARAMETER, missing.0)),
    };
    let target_name = match keys.get("SessionType") {
        None | Some("Normal") => Some(name("TargetName")?),
        Some("Discovery") => None,
        Some(other) => {
            let reason = keys::bad_value("SessionType", other).0;
            return Err(Denial::new(Status::SESSION_TYPE_UNSUPPORTED, reason));
        }
    };
    Ok(LoginRequest {
        initiator_name: name("InitiatorName")?,
        target_name,
        isid: request.field(ISID),
        tsih: u16::from_be_bytes(request.field(TSIH)),
    })
}
