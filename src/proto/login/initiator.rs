//! The initiator's end of a login.
//!
//! Send the PDU that [`InitiatorLogin::start`] returns, and give each response to
//! [`InitiatorLogin::handle_response`] until it returns anything but [`Step::Send`].

use super::negotiation::{Negotiation, Side};
use super::{Flags, ISID, LoginError, Params, STATUS, Stage, Status, TSIH};
use crate::proto::Violation;
use crate::proto::chap::{Algorithm, Challenge, Chap};
use crate::proto::keys::{self, Incoming, Keys, MAX_TEXT, Outgoing};
use crate::proto::pdu::{CONTINUE, FINAL, IMMEDIATE, Pdu, opcode};
use crate::proto::target_address::TargetAddress;
use crate::text::escape;

const TASK_TAG: u32 = 0;
/// A target takes the first that it knows. SHA-256 (7) comes last because tgt takes that number
/// to mean SHA-1.
const ALGORITHMS: &str = "8,6,5,7";

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub initiator_name: String,
    /// `None` asks for a discovery session.
    pub target_name: Option<String>,
    pub isid: [u8; 6],
    pub iser: bool,
    /// Digests apply to normal sessions on TCP. A target that declines one is refused.
    /// Discovery on TCP takes those that the target insists on.
    pub header_digest: bool,
    pub data_digest: bool,
    pub chap: Option<Chap>,
}

impl Settings {
    /// Fails if no login may be made with these. A login checks this too, but only once it has begun.
    pub fn check(&self) -> Result<(), LoginError> {
        match self.chap.as_ref().and_then(Chap::why_unusable) {
            Some(cause) => Err(LoginError::SecretMissing(cause.into())),
            None => Ok(()),
        }
    }
}

#[derive(Debug)]
pub enum Step {
    Send(Pdu),
    Done(Session),
    /// Close the connection, and log in there.
    Redirect {
        temporary: bool,
        address: TargetAddress,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Session {
    pub params: Params,
    pub tsih: u16,
    /// The target portal group tag. Discovery sessions may have none.
    pub portal_group: Option<u16>,
    /// Safe to print.
    pub alias: Option<String>,
}

/// What the security stage awaits from the target.
enum Awaiting {
    Method,
    Challenge,
    /// Its answer to our challenge. With it is the response that we gave to the target's own.
    Proof(Challenge, Vec<u8>),
    Nothing,
}

/// The target's answer to AuthMethod.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Method<'a> {
    Unnamed,
    None,
    Chap,
    Other(&'a str),
}

impl<'a> Method<'a> {
    fn read(keys: &'a Keys) -> Self {
        let Some(value) = keys.get("AuthMethod") else {
            return Self::Unnamed;
        };
        let is = |word| keys::is_word(value, word);
        if is("CHAP") {
            Self::Chap
        } else if is("None") || is(keys::NOT_UNDERSTOOD) || is(keys::IRRELEVANT) {
            Self::None
        } else {
            Self::Other(value)
        }
    }
}

pub struct InitiatorLogin {
    settings: Settings,
    awaiting: Awaiting,
    negotiation: Negotiation,
    /// Of the last request.
    flags: Flags,
    incoming: Incoming,
    outgoing: Outgoing,
    rounds: usize,
    portal_group: Option<u16>,
    alias: Option<String>,
}

impl InitiatorLogin {
    /// The machine, and its first request.
    pub fn start(settings: Settings) -> (Self, Pdu) {
        let mut text = Outgoing::default();
        text.push("InitiatorName", &settings.initiator_name);
        match &settings.target_name {
            Some(name) => {
                text.push("TargetName", name);
                text.push("SessionType", "Normal");
            }
            None => text.push("SessionType", "Discovery"),
        }
        // The security stage is never skipped: tgt ends an earlier session only on leaving it. CHAP
        // is always listed, since a LIO that requires it would otherwise hang up without a word.
        let methods = settings.chap.as_ref().map_or("None,CHAP", |_| "CHAP,None");
        text.push("AuthMethod", methods);
        let mut login = Self {
            negotiation: Negotiation::new(Side {
                is_target: false,
                iser: settings.iser,
                discovery: settings.target_name.is_none(),
                header_digest: settings.header_digest,
                data_digest: settings.data_digest,
                lists_digests: !settings.iser && settings.target_name.is_none(),
            }),
            settings,
            awaiting: Awaiting::Method,
            flags: Flags {
                stage: Stage::Security,
                next: None,
                continues: false,
            },
            incoming: Incoming::default(),
            outgoing: text,
            rounds: 0,
            portal_group: None,
            alias: None,
        };
        let request = login.next_request();
        (login, request)
    }

    pub fn handle_response(&mut self, response: &Pdu) -> Result<Step, LoginError> {
        self.settings.check()?;
        super::count_round(&mut self.rounds)?;
        if response.opcode() != opcode::LOGIN_RESPONSE {
            let opcode = response.opcode();
            return Err(Violation(format!("it answered with opcode {opcode:#04x}")).into());
        }
        let status = Status(u16::from_be_bytes(response.field(STATUS)));
        if status != Status::SUCCESS {
            return self.handle_failure(status, response);
        }
        let flags = self.check_header(response)?;
        self.incoming.push(&response.data, MAX_TEXT)?;
        if flags.continues || self.flags.continues {
            return Ok(Step::Send(self.next_request()));
        }
        let keys = parse_answer(&self.incoming.take())?;
        let stage = flags.next.unwrap_or(flags.stage);
        if self.flags.stage == Stage::Security {
            self.authenticate(&keys, stage != Stage::Security)?;
        }
        self.negotiate(&keys)?;
        if stage == Stage::FullFeature {
            return self.finish(response).map(Step::Done);
        }
        if stage != self.flags.stage {
            self.flags.stage = stage;
            self.negotiation.offer(&mut self.outgoing);
        }
        Ok(Step::Send(self.next_request()))
    }

    fn next_request(&mut self) -> Pdu {
        let next = match (self.flags.stage, &self.awaiting) {
            (Stage::Security, Awaiting::Challenge) => None,
            (Stage::Security, _) => Some(Stage::Operational),
            _ => Some(Stage::FullFeature),
        };
        let piece;
        (self.flags, piece) = Flags::for_piece(&mut self.outgoing, self.flags.stage, next);
        let opcode = opcode::LOGIN_REQUEST | IMMEDIATE;
        let mut request = Pdu::new(opcode, self.flags.to_byte(), TASK_TAG);
        request.set_field(ISID, self.settings.isid);
        request.with_data(piece)
    }

    /// The task tag, ISID and version are not looked at: one request is open, and nothing uses them.
    fn check_header(&self, response: &Pdu) -> Result<Flags, LoginError> {
        // T and C exclude each other, and Linux heeds T.
        let ignored = if response.has_flag(FINAL) {
            CONTINUE
        } else {
            0
        };
        let flags = Flags::read(response.header[1] & !ignored)?;
        // Without CHAP, Linux starts past the security stage, and a target may take that for granted.
        let may_be_ahead = self.settings.chap.is_none() && !self.flags.continues;
        let problem = if flags.stage < self.flags.stage
            || (flags.stage > self.flags.stage && !may_be_ahead)
        {
            "it answered in another stage"
        } else if flags.next.is_some() && self.flags.next.is_none() {
            if self.is_mutual() && !matches!(self.awaiting, Awaiting::Nothing) {
                return Err(LoginError::MutualChapSkipped);
            }
            "it moved to a stage that was not asked for"
        } else if self.flags.continues && (flags.continues || !response.data.is_empty()) {
            "it answered before the request was complete"
        } else {
            return Ok(flags);
        };
        Err(Violation::new(problem).into())
    }

    /// A redirect needs no proof from the target, since the login at the new address asks for it.
    fn handle_failure(&self, status: Status, response: &Pdu) -> Result<Step, LoginError> {
        if status.is_redirect() {
            return Ok(Step::Redirect {
                temporary: status != Status::MOVED_PERMANENTLY,
                address: read_redirect(&response.data)?,
            });
        }
        if status == Status::AUTHENTICATION_FAILED && self.settings.chap.is_none() {
            return Err(LoginError::ChapRequired);
        }
        Err(LoginError::Refused(status))
    }

    fn is_mutual(&self) -> bool {
        let chap = self.settings.chap.as_ref();
        chap.is_some_and(|chap| chap.target.is_some())
    }

    /// Returns `Ok` with `leaving` set only once the target has given every proof that is due.
    fn authenticate(&mut self, keys: &Keys, leaving: bool) -> Result<(), LoginError> {
        let method = Method::read(keys);
        let Some(chap) = &self.settings.chap else {
            self.awaiting = Awaiting::Nothing;
            return match method {
                Method::Unnamed | Method::None => Ok(()),
                Method::Chap | Method::Other(_) => Err(LoginError::ChapRequired),
            };
        };
        self.awaiting = match &self.awaiting {
            Awaiting::Method if method == Method::Chap && !leaving => {
                self.outgoing.push("CHAP_A", ALGORITHMS);
                Awaiting::Challenge
            }
            Awaiting::Method if method == Method::Unnamed && !leaving => Awaiting::Method,
            Awaiting::Method if chap.target.is_some() => {
                return Err(LoginError::MutualChapSkipped);
            }
            Awaiting::Method => match method {
                Method::Other(name) => return Err(keys::bad_value("AuthMethod", name).into()),
                _ => Awaiting::Nothing,
            },
            Awaiting::Challenge => answer_challenge(keys, chap, &mut self.outgoing)?,
            Awaiting::Proof(challenge, our_response) => {
                check_proof(keys, chap, challenge, our_response)?;
                Awaiting::Nothing
            }
            Awaiting::Nothing => Awaiting::Nothing,
        };
        Ok(())
    }

    fn negotiate(&mut self, keys: &Keys) -> Result<(), Violation> {
        for (key, value) in keys.iter() {
            match key {
                "TargetPortalGroupTag" => self.portal_group = read_portal_group(value),
                "TargetAlias" => self.alias = Some(escape(value)),
                "TargetAddress" | "TargetName" | "InitiatorName" | "SessionType" => {}
                _ if super::is_security_key(key) => {}
                _ => self.negotiation.handle(key, value, &mut self.outgoing)?,
            }
        }
        Ok(())
    }

    fn finish(&mut self, response: &Pdu) -> Result<Session, LoginError> {
        if self.negotiation.iser_declined() {
            return Err(LoginError::IserDeclined);
        }
        let has_digests = !self.settings.iser && self.settings.target_name.is_some();
        match self.negotiation.digest_conflict() {
            Some((digest, true)) => Err(LoginError::DigestDeclined(digest)),
            Some((digest, false)) if has_digests => Err(LoginError::DigestRequired(digest)),
            Some(_) => Err(Violation::new("it chose a digest that was not offered").into()),
            None => Ok(Session {
                params: self.negotiation.params(),
                tsih: u16::from_be_bytes(response.field(TSIH)),
                portal_group: self.portal_group,
                alias: self.alias.take(),
            }),
        }
    }
}

fn parse_answer(text: &[u8]) -> Result<Keys, Violation> {
    Keys::parse_with_repeats(text, |key| !super::is_security_key(key))
}

/// The first usable address, of what may be several.
fn read_redirect(text: &[u8]) -> Result<TargetAddress, Violation> {
    let keys = parse_answer(text)?;
    let mut addresses = keys.iter().filter(|(key, _)| *key == "TargetAddress");
    match addresses.find_map(|(_, value)| value.parse().ok()) {
        Some(address) => Ok(address),
        None => keys.require("TargetAddress")?.parse(),
    }
}

/// The tag only tells portal groups apart. Its low 16 bits do that no worse than a missing tag.
fn read_portal_group(value: &str) -> Option<u16> {
    u16::try_from(keys::parse_number::<u64>(value)? & 0xffff).ok()
}

fn answer_challenge(keys: &Keys, chap: &Chap, text: &mut Outgoing) -> Result<Awaiting, LoginError> {
    let algorithm = Algorithm::from_number(keys.require_number("CHAP_A")?)
        .ok_or_else(|| Violation::new("it chose a CHAP algorithm that was not offered"))?;
    let theirs = super::read_challenge(keys, algorithm)?;
    super::write_proof(text, &theirs, &chap.initiator);
    let Some(target) = &chap.target else {
        return Ok(Awaiting::Nothing);
    };
    if target.secret == chap.initiator.secret {
        return Err(LoginError::SameSecret);
    }
    let ours = Challenge::random(algorithm).map_err(LoginError::Random)?;
    super::write_challenge(text, &ours);
    let our_response = theirs.response(&chap.initiator.secret);
    Ok(Awaiting::Proof(ours, our_response))
}

fn check_proof(
    keys: &Keys,
    chap: &Chap,
    challenge: &Challenge,
    our_response: &[u8],
) -> Result<(), LoginError> {
    let (Some(user), Some(_)) = (keys.get("CHAP_N"), keys.get("CHAP_R")) else {
        return Err(LoginError::MutualChapSkipped);
    };
    let response = keys.require_binary("CHAP_R")?;
    // The second is what a target gets by putting our challenge to us on another connection.
    if response == our_response || response == challenge.response(&chap.initiator.secret) {
        return Err(LoginError::Reflected);
    }
    match &chap.target {
        Some(target) if challenge.is_met_by(user, &response, target) => Ok(()),
        _ => Err(LoginError::MutualChapFailed),
    }
}
