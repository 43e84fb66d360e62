//! The counters that a target device keeps for each initiator.

use super::DiskTarget;
use crate::config::InitiatorId;
use crate::engine::{Error, op, sys};

type Stats = sys::iserd_initiator_stats;

fn identify(stats: &Stats) -> InitiatorId {
    let name = stats.name.split(|&byte| byte == 0).next();
    match name.unwrap_or_default() {
        [] => InitiatorId::SrpPort(stats.srp_port),
        name => InitiatorId::Name(String::from_utf8_lossy(name).into()),
    }
}

impl DiskTarget {
    /// Each initiator that has a session, and some hundreds that had one. The call is sent at once.
    pub fn initiators(
        &self,
    ) -> impl Future<Output = Result<Vec<(InitiatorId, Stats)>, Error>> + use<> {
        let asked = op::disk_target_initiators(&self.handle).send();
        async {
            let reply = asked.await?;
            let read = |bytes: &[u8]| {
                // SAFETY: the chunk has the size of the struct, which holds only integers.
                let stats = unsafe { bytes.as_ptr().cast::<Stats>().read_unaligned() };
                (identify(&stats), stats)
            };
            let all = reply.bytes().chunks_exact(size_of::<Stats>());
            Ok(all.map(read).collect())
        }
    }
}
