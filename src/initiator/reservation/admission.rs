//! Registers a nexus before it carries I/O, unless the host has been preempted. No I/O.
//!
//! SCSI has no command that registers a nexus only if its key is still on the LUN. So a preemption can come
//! between READ KEYS and REGISTER, and leave the key there as if nothing had happened. The nexus is
//! therefore recorded as *unproven* first. It stays so until another registration of the key is seen after its
//! own, since a preemption would have removed them all.

use tracing::{error, info, warn};

use super::nexus::{MAX_TRIES, Nexus, attempt, exchange, read_keys, read_reservation, refusal};
use super::record::{Fenced, Loss, Record, Store};
use super::{Access, Member, Registration};
use crate::initiator::Failure;
use crate::proto::scsi::reservation::{Key, Keys, Order, Reservation};

fn undecided() -> Failure {
    Failure::transient(
        "a path was lost while it was being registered, so a preemption of this host cannot be ruled out; \
         restore the other paths, or run `iserd reservation register`",
    )
}

/// Whether the nexus is registered under the record's key.
async fn is_registered(nexus: &impl Nexus, record: &Record) -> Result<bool, Failure> {
    let order = Order::confirm(record.key, record.aptpl);
    match exchange(nexus, &order).await?.0 {
        outcome if outcome.is_good() || outcome.is_reserved() => Ok(outcome.is_good()),
        // A target that cannot save its registrations just now should not cost the host its paths.
        _ if read_keys(nexus).await?.count(record.key) > record.unproven.len() => Ok(true),
        outcome => Err(refusal(&order.command, outcome)),
    }
}

async fn access_under(
    nexus: &impl Nexus,
    key: Key,
    reservation: Option<Reservation>,
) -> Result<Access, Failure> {
    let Some(reservation) = reservation else {
        return Ok(Access::Full);
    };
    let test = match (
        reservation.is_held_by(key),
        reservation.kind.admits_registrants(),
    ) {
        (false, true) => return Ok(Access::Full),
        (false, false) => return Ok(Access::ShutOut),
        (true, false) => Order::reserve(key, reservation.kind),
        // LIO shuts out the holder's other sessions to the same portal group, although they are registered.
        (true, true) => Order::write_test(),
    };
    Ok(match exchange(nexus, &test).await?.0.is_reserved() {
        true => Access::Spare,
        false => Access::Full,
    })
}

impl<N: Nexus, S: Store> Registration<N, S> {
    /// Call this after each probe of a path. `is_suspect` says that the LUN has reported a change there.
    /// Returns whether the nexus has been registered just now.
    pub async fn admit(&self, nexus: &N, is_suspect: bool) -> Result<bool, Failure> {
        let result = match self.renew(nexus, is_suspect).await {
            Ok(true) => return Ok(false),
            Ok(false) => {
                let _turn = self.turn.lock().await;
                self.settle(nexus).await
            }
            Err(failure) => Err(failure),
        };
        if result.is_err() && is_suspect {
            self.dismiss(nexus);
        }
        result
    }

    /// The usual case, in which the nexus still has its registration. It waits for no other path.
    async fn renew(&self, nexus: &N, is_suspect: bool) -> Result<bool, Failure> {
        let revision = self.state.borrow().revision;
        let Some(record) = self.registered().filter(|it| !it.doubts(nexus.name())) else {
            return Ok(self.record().is_none());
        };
        let is_known = !is_suspect && self.state.borrow().member(nexus).is_some();
        let is_listed =
            is_known && read_keys(nexus).await?.count(record.key) > record.unproven.len();
        if !is_listed && !is_registered(nexus, &record).await? {
            self.dismiss(nexus);
            return Ok(false);
        }
        if self.state.borrow().revision != revision {
            return Ok(false);
        }
        self.enrol(nexus, record.key, is_listed).await?;
        Ok(true)
    }

    /// The caller has the turn. Returns whether the nexus has been registered just now.
    pub(super) async fn settle(&self, nexus: &N) -> Result<bool, Failure> {
        let Some(record) = self.registered() else {
            self.withdraw(nexus).await;
            return Ok(false);
        };
        let is_new = !is_registered(nexus, &record).await?;
        let is_admitted = if is_new {
            self.dismiss(nexus);
            self.join(nexus, &record).await?
        } else {
            !record.doubts(nexus.name()) || self.prove(nexus, &record, None).await?
        };
        if is_admitted {
            self.enrol(nexus, record.key, false).await?;
        }
        Ok(is_new && is_admitted)
    }

    /// For a nexus that is not registered. Returns false if the host turns out to be fenced.
    async fn join(&self, nexus: &N, record: &Record) -> Result<bool, Failure> {
        let mut record = record.clone();
        record.unproven.insert(nexus.name().clone());
        let (order, mut tries) = (Order::register(record.key, record.aptpl), 0);
        loop {
            let before = read_keys(nexus).await?;
            let count = before.count(record.key);
            if count == 0 {
                self.fence(nexus, &before).await;
                return Ok(false);
            }
            if count < record.unproven.len() && !self.has_witness(&record).await {
                return Err(undecided());
            }
            self.set_record(Some(record.clone())).await?;
            tries += 1;
            match nexus.send(&order).await?.0 {
                outcome if outcome.is_good() => {
                    return self.prove(nexus, &record, Some(before.generation)).await;
                }
                // A unit attention may be that of a preemption, so the keys are read again.
                outcome if outcome.is_transient() && tries < MAX_TRIES => {}
                outcome => return Err(refusal(&order.command, outcome)),
            }
        }
    }

    /// For a nexus that is registered but unproven. `generation` is the LUN's from just before that
    /// registration. Returns false if the host turns out to be fenced.
    async fn prove(
        &self,
        nexus: &N,
        record: &Record,
        generation: Option<u32>,
    ) -> Result<bool, Failure> {
        let keys = read_keys(nexus).await?;
        let count = keys.count(record.key);
        let was_undisturbed = generation == Some(keys.generation.wrapping_sub(1));
        if count > record.unproven.len() || was_undisturbed || self.has_witness(record).await {
            self.strike_off(nexus).await;
            return Ok(true);
        }
        if count <= 1 {
            self.fence(nexus, &keys).await;
        }
        self.withdraw(nexus).await;
        match count {
            ..=1 => Ok(false),
            _ => Err(undecided()),
        }
    }

    /// Whether a nexus that proves something still has its registration.
    async fn has_witness(&self, record: &Record) -> bool {
        let members = self.state.borrow().members.clone();
        let order = Order::confirm(record.key, record.aptpl);
        for Member { nexus, .. } in &members {
            if !record.doubts(nexus.name()) && attempt(nexus, &order).await == Ok(true) {
                return true;
            }
        }
        false
    }

    /// Takes the nexus off the list of unproven ones.
    async fn strike_off(&self, nexus: &N) {
        if let Some(mut record) = self.record()
            && record.unproven.remove(nexus.name())
            && let Err(cause) = self.set_record(Some(record)).await
        {
            warn!("disk {}: {cause}", self.store.disk());
        }
    }

    /// Removes a registration that the nexus should not have. If that fails, its next check tries again.
    async fn withdraw(&self, nexus: &N) {
        let Some(record) = self.record() else { return };
        let order = Order::unregister(record.key, record.aptpl);
        if record.doubts(nexus.name()) && attempt(nexus, &order).await.is_ok() {
            self.strike_off(nexus).await;
        }
    }

    /// The caller has the turn, and `keys` show that the host has lost its registrations.
    pub(super) async fn fence(&self, nexus: &N, keys: &Keys) {
        let Some(mut record) = self.registered() else {
            return;
        };
        let loss = match keys.count(record.key) == keys.keys.len() {
            true => Loss::Cleared,
            false => {
                let reservation = read_reservation(nexus).await.ok().flatten();
                let holder = reservation.and_then(|it| it.key);
                Loss::Preempted { holder }
            }
        };
        let (disk, since) = (self.store.disk(), self.store.now());
        error!(
            "disk {disk}: this host is fenced, so its writes fail: {}",
            loss.explain(record.key)
        );
        record.fenced = Some(Fenced { since, loss });
        // Without the record the next daemon comes to the same conclusion, since the key is gone.
        if let Err(cause) = self.set_record(Some(record)).await {
            warn!("disk {disk}: {cause}");
        }
    }

    /// Makes a registered nexus a member. With `is_unchanged`, its access is found anew only under another
    /// reservation.
    async fn enrol(&self, nexus: &N, key: Key, is_unchanged: bool) -> Result<(), Failure> {
        let under = read_reservation(nexus).await?;
        let known = self.state.borrow().member(nexus).map(|it| it.under);
        if is_unchanged && known == Some(under) {
            return Ok(());
        }
        let access = access_under(nexus, key, under).await?;
        if self.registered().is_some_and(|record| record.key == key) {
            self.add_member(nexus, access, under);
        }
        Ok(())
    }

    pub(super) fn add_member(&self, nexus: &N, access: Access, under: Option<Reservation>) {
        self.state.send_modify(|state| {
            (state.members).retain(|it| !it.nexus.is(nexus) && !it.nexus.has_ended());
            let nexus = nexus.clone();
            state.members.push(Member {
                nexus,
                access,
                under,
            });
        });
    }

    fn dismiss(&self, nexus: &N) {
        (self.state).send_modify(|state| state.members.retain(|it| !it.nexus.is(nexus)));
    }

    /// Moves this host's reservation to `nexus`, by preempting its own key. That fails on a host that has been
    /// preempted, and it removes the host's other registrations. Returns false if the nexus is still spare.
    pub async fn take_over(&self, nexus: &N) -> Result<bool, Failure> {
        let _turn = self.turn.lock().await;
        let Some(Record { key, .. }) = self.registered() else {
            return Ok(true);
        };
        if let Some(held) = read_reservation(nexus)
            .await?
            .filter(|it| it.key == Some(key))
            && attempt(nexus, &Order::preempt(key, key, held.kind, false)).await?
        {
            (self.state).send_modify(|state| state.members.retain(|it| it.nexus.is(nexus)));
            self.note_move();
        }
        self.settle(nexus).await?;
        Ok(self.state.borrow().access(nexus) != Some(Access::Spare))
    }

    /// Has `holder` move the reservation to `nexus`, which is the iSCSI initiator port `name` at this relative
    /// target port. Returns false if it is not the holder.
    pub async fn hand_over(
        &self,
        holder: &N,
        nexus: &N,
        port: u16,
        name: &str,
    ) -> Result<bool, Failure> {
        let _turn = self.turn.lock().await;
        let Some(Record { key, aptpl, .. }) = self.registered() else {
            return Ok(true);
        };
        if !attempt(holder, &Order::move_to(key, aptpl, port, name)).await? {
            return Ok(false);
        }
        self.dismiss(holder);
        self.note_move();
        self.settle(nexus).await.map(|_| true)
    }

    fn note_move(&self) {
        info!(
            "disk {}: its reservation has moved to another path",
            self.store.disk()
        );
        self.check_paths_again();
    }
}
