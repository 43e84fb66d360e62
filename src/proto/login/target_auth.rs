//! The target's side of the security stage.

use std::cmp::Reverse;

use super::Status;
use super::target::{Denial, Policy};
use crate::proto::chap::{Algorithm, Algorithms, Challenge, Chap, Credential};
use crate::proto::keys::{Keys, Outgoing};
use crate::text::quote;

/// What is awaited from the initiator. Only a right answer leads on from `Algorithm` and `Proof`.
enum Awaiting {
    Method,
    Algorithm,
    Proof(Challenge),
    /// Holds the credentials that were proved.
    Nothing(Vec<Chap>),
}

pub(super) struct Authenticator {
    accepted: Vec<Chap>,
    expired: Vec<Credential>,
    required: bool,
    awaiting: Awaiting,
}

fn denial(reason: impl Into<String>) -> Denial {
    Denial::new(Status::AUTHENTICATION_FAILED, reason)
}

fn chap_not_offered() -> Denial {
    denial("CHAP authentication is required, and it did not offer it; give it the user and secret")
}

impl Authenticator {
    pub fn new(policy: &Policy) -> Self {
        Self {
            accepted: policy.chap.clone(),
            expired: policy.expired.clone(),
            required: !policy.chap.is_empty() && !policy.chap_optional,
            awaiting: Awaiting::Method,
        }
    }

    /// The credentials that were proved, once the initiator may leave the security stage.
    pub fn passed(&self) -> Option<&[Chap]> {
        match &self.awaiting {
            Awaiting::Nothing(proved) => Some(proved),
            _ => None,
        }
    }

    /// For an initiator that starts past the security stage, or leaves it without naming a method.
    pub fn skip(&mut self) -> Result<(), Denial> {
        if matches!(self.awaiting, Awaiting::Method) {
            if self.required {
                return Err(chap_not_offered());
            }
            self.awaiting = Awaiting::Nothing(Vec::new());
        }
        Ok(())
    }

    pub fn handle(&mut self, keys: &Keys, text: &mut Outgoing) -> Result<(), Denial> {
        self.awaiting = match &self.awaiting {
            Awaiting::Method => match keys.get("AuthMethod") {
                Some(methods) => self.choose_method(methods, keys, text)?,
                None => return Ok(()),
            },
            Awaiting::Algorithm => self.send_challenge(keys, text)?,
            Awaiting::Proof(challenge) => self.check_proof(challenge, keys, text)?,
            Awaiting::Nothing(_) => return Ok(()),
        };
        Ok(())
    }

    fn choose_method(
        &self,
        methods: &str,
        keys: &Keys,
        text: &mut Outgoing,
    ) -> Result<Awaiting, Denial> {
        let offers = |method| methods.split(',').any(|each| each == method);
        let prefers_none = !self.required && methods.split(',').next() == Some("None");
        if offers("CHAP") && !self.accepted.is_empty() && !prefers_none {
            text.push("AuthMethod", "CHAP");
            return match keys.get("CHAP_A") {
                Some(_) => self.send_challenge(keys, text),
                None => Ok(Awaiting::Algorithm),
            };
        }
        if self.required {
            return Err(chap_not_offered());
        }
        if !offers("None") {
            return Err(denial(format!(
                "it insists on authentication by {}, and none is set up here; set `chap`",
                quote(methods)
            )));
        }
        text.push("AuthMethod", "None");
        Ok(Awaiting::Nothing(Vec::new()))
    }

    fn check_proof(
        &self,
        ours: &Challenge,
        keys: &Keys,
        text: &mut Outgoing,
    ) -> Result<Awaiting, Denial> {
        let (Some(user), Ok(response)) = (keys.get("CHAP_N"), keys.require_binary("CHAP_R")) else {
            return Err(denial("it did not answer the CHAP challenge"));
        };
        let is_met = |chap: &&Chap| {
            ours.is_met_by(user, &response, &chap.initiator) && chap.why_unusable().is_none()
        };
        let met = self.accepted.iter().filter(is_met);
        let allows = |chap: &Chap| chap.algorithms.allowed().contains(&ours.algorithm);
        let (proved, forbidden): (Vec<Chap>, Vec<Chap>) = met.cloned().partition(allows);
        if let ([], [chap, ..]) = (&proved[..], &forbidden[..]) {
            return Err(denial(format!(
                "the CHAP algorithm {}, chosen for another target on this portal, is not among this user's {}; have it offer only those",
                ours.algorithm.name(),
                chap.algorithms
            )));
        }
        if proved.is_empty() {
            if (self.expired.iter()).any(|old| ours.is_met_by(user, &response, old)) {
                return Err(denial(
                    "it gave the old CHAP secret, whose `until` has passed; give it the new one",
                ));
            }
            let accepted = self.accepted.iter();
            let mut known = accepted.filter(|chap| chap.initiator.user == user);
            if let Some(cause) = known.clone().find_map(Chap::why_unusable) {
                return Err(Denial::new(Status::SERVICE_UNAVAILABLE, cause));
            }
            // An unknown name is not repeated: it may be a secret typed into the wrong field.
            let cause = match known.next() {
                Some(_) => format!("wrong secret for user {}", quote(user)),
                None => "unknown user".into(),
            };
            return Err(denial(format!("CHAP authentication failed: {cause}")));
        }
        if keys.get("CHAP_I").or(keys.get("CHAP_C")).is_some() {
            let theirs = super::read_challenge(keys, ours.algorithm)?;
            if theirs.bytes == ours.bytes {
                return Err(denial("it reflected our CHAP challenge"));
            }
            let credential = proved.iter().find_map(|chap| chap.target.as_ref());
            let credential = credential.ok_or_else(|| {
                denial("it asks for mutual CHAP authentication; set `target_user` and its secret")
            })?;
            super::write_proof(text, &theirs, credential);
        }
        Ok(Awaiting::Nothing(proved))
    }

    /// The user is not known yet, so this takes the algorithm that the most credentials allow. A tie
    /// goes by the order of our `algorithms` setting, or without that by the initiator's order.
    fn choose_algorithm(&self, offered: &str) -> Result<Algorithm, Denial> {
        let settings = || self.accepted.iter().map(|chap| &chap.algorithms);
        let preference = settings().find(|each| each.is_chosen());
        let preference = preference.map(Algorithms::allowed);
        let rank = |algorithm| preference?.iter().position(|&each| each == algorithm);
        let allowed = || settings().map(Algorithms::allowed);
        let takers = |algorithm| allowed().filter(|all| all.contains(&algorithm)).count();
        let shared = Algorithm::listed(offered).filter(|&each| takers(each) > 0);
        let best =
            shared.min_by_key(|&each| (Reverse(takers(each)), rank(each).unwrap_or(usize::MAX)));
        best.ok_or_else(|| {
            let theirs: Algorithms = Algorithm::listed(offered).collect();
            let theirs = if theirs.is_chosen() { theirs.to_string() } else { quote(offered) };
            let ours: Algorithms = allowed().flatten().copied().collect();
            denial(format!(
                "it shares no CHAP algorithm with this target: it offers {theirs}, and {ours} may be used here; enable one of those there, or change `algorithms`"
            ))
        })
    }

    fn send_challenge(&self, keys: &Keys, text: &mut Outgoing) -> Result<Awaiting, Denial> {
        let offered = keys
            .get("CHAP_A")
            .ok_or_else(|| denial("it agreed to CHAP and then named no algorithm"))?;
        let algorithm = self.choose_algorithm(offered)?;
        let challenge = Challenge::random(algorithm).map_err(|error| {
            let reason = format!("cannot make a CHAP challenge: {error}");
            Denial::new(Status::TARGET_ERROR, reason)
        })?;
        text.push("CHAP_A", algorithm.number());
        super::write_challenge(text, &challenge);
        Ok(Awaiting::Proof(challenge))
    }
}
