//! What an administrator asks for. No I/O. `paths` are an export's nexuses that lead to its disk, best first.

use tracing::info;

use super::nexus::{Nexus, attempt, exchange, read_keys, read_reservation, refusal, verdict};
use super::record::{Record, Store};
use super::{Access, Registration};
use crate::control::reservation::Action;
use crate::initiator::{Failure, lock};
use crate::proto::scsi::reservation::{Key, Keys, Order, Reservation, Type};

/// A preempted host may have a REGISTER on its way for each of these rounds.
const PREEMPT_ROUNDS: usize = 4;
/// In seconds. As the default `quarantine`, it is how long a write is taken to live if nothing proves its end.
pub const ABORT_QUARANTINE: u64 = 30;

/// The LUN, and the path that has answered for it.
pub struct Survey<'a, N> {
    pub keys: Keys,
    pub reservation: Option<Reservation>,
    nexus: &'a N,
}

async fn survey<N: Nexus>(paths: &[N]) -> Result<Survey<'_, N>, Failure> {
    let mut failure = Failure::transient("it has no usable path; `iserd status` says why");
    for nexus in paths {
        let answers = async { Ok((read_keys(nexus).await?, read_reservation(nexus).await?)) };
        match answers.await {
            Ok((keys, reservation)) => {
                return Ok(Survey {
                    keys,
                    reservation,
                    nexus,
                });
            }
            Err(cause) => failure = cause,
        }
    }
    Err(failure)
}

/// Returns false if every path that answered met a conflict.
async fn on_any<N: Nexus>(paths: &[N], order: &Order) -> Result<bool, Failure> {
    let mut result = Ok(false);
    for nexus in paths {
        match attempt(nexus, order).await {
            Ok(true) => return Ok(true),
            other => result = result.and(other),
        }
    }
    result
}

fn conflict(order: &Order) -> Failure {
    Failure::transient(format_args!(
        "{} met a reservation conflict; `iserd reservation show` says what has changed",
        order.command.name
    ))
}

/// Returns whether the LUN has taken APTPL.
async fn register_first(nexus: &impl Nexus, key: Key) -> Result<bool, Failure> {
    let mut aptpl = true;
    loop {
        let order = Order::register(key, aptpl);
        match exchange(nexus, &order).await?.0 {
            outcome if outcome.is_good() => return Ok(aptpl),
            outcome if outcome.is_unsupported() && aptpl => aptpl = false,
            outcome => return Err(refusal(&order.command, outcome)),
        }
    }
}

impl<N: Nexus, S: Store> Registration<N, S> {
    /// Reads the LUN, and so notices if the host has been preempted.
    pub async fn inspect<'a>(&self, paths: &'a [N]) -> Result<Survey<'a, N>, Failure> {
        let is_lost =
            |lun: &Survey<N>| (self.registered()).is_some_and(|it| lun.keys.count(it.key) == 0);
        let lun = survey(paths).await?;
        if !is_lost(&lun) {
            return Ok(lun);
        }
        // The host itself may have been changing its registrations.
        let _turn = self.turn.lock().await;
        let lun = survey(paths).await?;
        if is_lost(&lun) {
            self.fence(lun.nexus, &lun.keys).await;
        }
        Ok(lun)
    }

    /// Asking for what is already so succeeds.
    pub async fn perform(&self, paths: &[N], action: Action) -> Result<(), Failure> {
        let result = match action {
            Action::Show => return Ok(()),
            Action::Register { key } => self.register(paths, key).await,
            Action::Unregister => self.unregister(paths).await,
            Action::Reserve { kind } => self.reserve(paths, kind).await,
            Action::Release => self.release(paths).await,
            Action::Preempt { key, no_abort } => self.preempt(paths, key, !no_abort).await,
            Action::Clear => self.clear(paths).await,
        };
        self.check_paths_again();
        result
    }

    /// The host's key, and the paths that may act under it. An unproven one must not: its host may have been
    /// preempted, and would then preempt the survivor.
    fn members(&self, paths: &[N]) -> Result<(Key, Vec<N>), Failure> {
        let state = self.state.borrow();
        let Some(record) = &state.record else {
            return Err(Failure::lasting(
                "this host has no key for its disk; run `iserd reservation register` first",
            ));
        };
        if let Some(fenced) = record.fenced {
            return Err(Failure::lasting(format_args!(
                "this host is fenced: {}; once it may write again, run `iserd reservation register`",
                fenced.loss.explain(record.key)
            )));
        }
        let members = Vec::from_iter(
            paths
                .iter()
                .filter(|it| state.member(it).is_some())
                .cloned(),
        );
        match members.is_empty() {
            true => Err(Failure::transient(
                "none of its paths is registered; `iserd status` says why",
            )),
            false => Ok((record.key, members)),
        }
    }

    /// Only the first path is registered whatever the LUN holds. The others are admitted as returning paths
    /// are, so that a preemption in between is not undone.
    async fn register(&self, paths: &[N], key: Key) -> Result<(), Failure> {
        let _turn = self.turn.lock().await;
        let (earlier, registered) = (self.record(), self.registered());
        if let Some(other) = registered.as_ref().filter(|it| it.key != key) {
            return Err(Failure::lasting(format_args!(
                "this host is registered under the key {}; run `iserd reservation unregister` first",
                other.key
            )));
        }
        // The same command again must not undo a preemption that comes just now.
        if self.members(paths).is_ok() {
            self.register_all(paths).await?;
            return self.members(paths).map(drop);
        }
        let first = survey(paths).await?.nexus;
        let mut unproven = earlier.clone().map(|it| it.unproven).unwrap_or_default();
        let aptpl = match register_first(first, key).await {
            Ok(aptpl) => aptpl,
            Err(failure) => {
                // LIO registers a nexus even if it then fails the command. And one that has no answer may yet
                // run, after a preemption.
                if attempt(first, &Order::unregister(key, false))
                    .await
                    .is_err()
                {
                    unproven.insert(first.name().clone());
                    let _ = self
                        .set_record(earlier.map(|it| Record { unproven, ..it }))
                        .await;
                }
                return Err(failure);
            }
        };
        unproven.retain(|name| name.ports != first.name().ports);
        let record = Record {
            key,
            aptpl,
            unproven,
            fenced: None,
        };
        let result = async {
            // Both at once, or the export would be without a path in between.
            self.add_member(first, Access::Full, None);
            self.set_record(Some(record)).await?;
            self.settle(first).await?;
            self.register_all(paths).await
        };
        let result = result.await;
        if result.is_err() && registered.is_none() && self.registered().is_some() {
            let _ = self.remove_key(paths, key, aptpl).await;
            let _ = self.set_record(earlier).await;
        }
        result?;
        self.members(paths)?;
        info!("disk {}: registered the key {key}", self.store.disk());
        Ok(())
    }

    /// A path that is lost meanwhile is no failure, since it is registered when it returns.
    async fn register_all(&self, paths: &[N]) -> Result<(), Failure> {
        for nexus in paths {
            if let Err(failure) = self.settle(nexus).await
                && read_keys(nexus).await.is_ok()
            {
                return Err(failure);
            }
        }
        Ok(())
    }

    /// Removes every registration of the key, also those of paths that are down or no longer configured.
    async fn remove_key(&self, paths: &[N], key: Key, aptpl: bool) -> Result<(), Failure> {
        let lun = survey(paths).await?;
        if lun.keys.count(key) == 0 {
            return Ok(());
        }
        let kind = lun.reservation.map(|it| it.kind).unwrap_or_default();
        let preempted = on_any(paths, &Order::preempt(key, key, kind, false)).await;
        for nexus in paths {
            // The keys show whether that was enough.
            let _ = attempt(nexus, &Order::unregister(key, aptpl)).await;
        }
        match survey(paths).await?.keys.count(key) {
            0 => Ok(()),
            _ => preempted.and(Err(Failure::transient(format_args!(
                "the LUN still has the key {key}; restore the paths that are down, or preempt it from another host"
            )))),
        }
    }

    async fn unregister(&self, paths: &[N]) -> Result<(), Failure> {
        let _turn = self.turn.lock().await;
        let Some(record) = self.record() else {
            return Ok(());
        };
        match survey(paths).await {
            // The disk has moved to a target that has no reservations.
            Err(failure) if !failure.transient => {}
            _ => self.remove_key(paths, record.key, record.aptpl).await?,
        }
        info!(
            "disk {}: unregistered the key {}",
            self.store.disk(),
            record.key
        );
        self.set_record(None).await
    }

    async fn reserve(&self, paths: &[N], kind: Type) -> Result<(), Failure> {
        let (key, members) = self.members(paths)?;
        let order = Order::reserve(key, kind);
        if survey(&members).await?.reservation.is_none() && on_any(&members, &order).await? {
            info!("disk {}: reserved it as {kind}", self.store.disk());
            return Ok(());
        }
        match survey(&members).await?.reservation {
            None => Err(conflict(&order)),
            Some(held) if !held.is_held_by(key) => Err(Failure::lasting(format_args!(
                "its LUN is reserved already ({held}); release it on that host, or preempt that key"
            ))),
            Some(held) if held.kind != kind => Err(Failure::lasting(format_args!(
                "its LUN is reserved already ({held}); release it first"
            ))),
            Some(_) => Ok(()),
        }
    }

    async fn release(&self, paths: &[N]) -> Result<(), Failure> {
        let (key, members) = self.members(paths)?;
        let held = match survey(&members).await?.reservation {
            None => return Ok(()),
            Some(held) if held.is_held_by(key) => held,
            Some(held) => {
                return Err(Failure::lasting(format_args!(
                    "another host has reserved its LUN ({held}); release it on that host, or preempt that key"
                )));
            }
        };
        let order = Order::release(key, held.kind);
        for nexus in &members {
            // Only the holder's has an effect, and no answer says which one that was.
            let _ = attempt(nexus, &order).await;
        }
        let lun = survey(&members).await?;
        if lun.reservation == Some(held) {
            // The holder's path is down, or no longer configured.
            self.take_over(lun.nexus).await?;
            if !attempt(lun.nexus, &order).await? {
                return Err(conflict(&order));
            }
        }
        info!("disk {}: released its reservation", self.store.disk());
        Ok(())
    }

    /// For a key that is gone. It cannot be preempted again, so only time ends the doubt about its writes.
    fn check_abort(&self, victim: Key) -> Result<(), Failure> {
        let (now, mut in_doubt) = (self.store.now(), lock(&self.aborts_in_doubt));
        in_doubt.retain(|_, until| *until > now);
        in_doubt.get(&victim).map_or(Ok(()), |until| {
            Err(Failure::transient(format_args!(
                "the key {victim} is gone, but the target has not confirmed that its writes were aborted; try again in {} s",
                until - now
            )))
        })
    }

    async fn preempt(&self, paths: &[N], victim: Key, abort: bool) -> Result<(), Failure> {
        let (key, mut members) = self.members(paths)?;
        if victim == key {
            return Err(Failure::lasting(format_args!(
                "{key} is this host's own key; name another host's, or run `iserd reservation unregister`"
            )));
        }
        for _ in 0..members.len() + PREEMPT_ROUNDS {
            let lun = survey(&members).await?;
            if lun.keys.count(victim) == 0 {
                return if abort {
                    self.check_abort(victim)
                } else {
                    Ok(())
                };
            }
            let kind = lun.reservation.map(|it| it.kind).unwrap_or_default();
            let (nexus, order) = (lun.nexus.clone(), Order::preempt(key, victim, kind, abort));
            // If this has no answer, the key may be gone while its writes are not. So no other path is tried.
            let answer = exchange(&nexus, &order).await;
            if abort && answer.is_err() {
                lock(&self.aborts_in_doubt).insert(victim, self.store.now() + ABORT_QUARANTINE);
            }
            if verdict(&order, answer?.0)? {
                if abort {
                    lock(&self.aborts_in_doubt).remove(&victim);
                }
                info!("disk {}: preempted the key {victim}", self.store.disk());
            } else if read_keys(&nexus).await?.count(victim) > 0 {
                members.retain(|it| !it.is(&nexus));
            }
            if members.is_empty() {
                return Err(conflict(&order));
            }
        }
        Err(Failure::transient(format_args!(
            "the key {victim} keeps coming back; stop whatever registers it on that host"
        )))
    }

    async fn clear(&self, paths: &[N]) -> Result<(), Failure> {
        let _turn = self.turn.lock().await;
        if self.record().is_none() && survey(paths).await?.keys.keys.is_empty() {
            return Ok(());
        }
        let (key, members) = self.members(paths)?;
        let order = Order::clear(key);
        if !on_any(&members, &order).await? {
            return Err(conflict(&order));
        }
        info!("disk {}: cleared all its registrations", self.store.disk());
        self.set_record(None).await
    }
}
