//! An I_T nexus, and the exchanges on it that the protocol is made of.

use super::record::NexusName;
use crate::initiator::Failure;
use crate::proto::scsi::reservation::{Keys, Order, Reservation};
use crate::proto::scsi::{Command, Outcome, Parse};

/// A LUN may have several unit attentions queued, and each takes one try.
pub const MAX_TRIES: u32 = 16;

/// One login of a session, and the disk's LUN on it.
pub trait Nexus: Clone + Send + Sync {
    fn name(&self) -> &NexusName;
    fn is(&self, other: &Self) -> bool;
    fn has_ended(&self) -> bool;
    /// Sends it once. After an error the command may or may not run.
    fn send(
        &self,
        order: &Order,
    ) -> impl Future<Output = Result<(Outcome, Vec<u8>), Failure>> + Send;
}

pub fn refusal(command: &Command, outcome: Outcome) -> Failure {
    let name = command.name;
    match outcome.is_unsupported() {
        true => Failure::lasting(format_args!(
            "the LUN does not support {name}: {outcome}; check the target's settings for persistent reservations"
        )),
        false if outcome.is_not_ready() => Failure::transient(format_args!(
            "{name} failed: {outcome}; read the target's log, and on LIO check that its `dbroot` has the folder `pr`"
        )),
        false => Failure::transient(format_args!("{name} failed: {outcome}")),
    }
}

/// Sends it until the answer is final.
pub async fn exchange(nexus: &impl Nexus, order: &Order) -> Result<(Outcome, Vec<u8>), Failure> {
    for _ in 1..MAX_TRIES {
        let answer = nexus.send(order).await?;
        if !answer.0.is_transient() {
            return Ok(answer);
        }
    }
    nexus.send(order).await
}

/// Returns false after a reservation conflict.
pub async fn attempt(nexus: &impl Nexus, order: &Order) -> Result<bool, Failure> {
    verdict(order, exchange(nexus, order).await?.0)
}

/// What [`attempt`] makes of an answer.
pub fn verdict(order: &Order, outcome: Outcome) -> Result<bool, Failure> {
    match outcome.is_good() || outcome.is_reserved() {
        true => Ok(outcome.is_good()),
        false => Err(refusal(&order.command, outcome)),
    }
}

async fn query<T>(nexus: &impl Nexus, command: Command, parse: Parse<T>) -> Result<T, Failure> {
    match exchange(nexus, &command.into()).await? {
        (outcome, data) if outcome.is_good() => Ok(parse(&data)?),
        (outcome, _) => Err(refusal(&command, outcome)),
    }
}

pub async fn read_keys(nexus: &impl Nexus) -> Result<Keys, Failure> {
    query(nexus, Keys::COMMAND, Keys::parse).await
}

pub async fn read_reservation(nexus: &impl Nexus) -> Result<Option<Reservation>, Failure> {
    query(nexus, Reservation::COMMAND, Reservation::parse).await
}
