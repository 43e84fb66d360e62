//! Stores that have lost blocks. The core fails I/O to those blocks while it has the store open. This
//! module records the loss, so that no reload or restart serves zeroes in their place.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::access::refusal;
use super::identity::StoreRecord;
use crate::config::Lun;
use crate::engine::LunStats;
use crate::state::StateDir;
use crate::text::{escape_path, format_size};

/// The cause and the remedy, if the store of a LUN of `size` bytes has shrunk while it was served.
pub fn describe(size: u64, stats: &LunStats) -> Option<String> {
    let effect = match stats.intact {
        intact if intact >= size => return None,
        0 => "no block can be trusted, so all I/O fails".into(),
        intact => format!("I/O beyond the first {intact} bytes fails"),
    };
    Some(format!(
        "its store has shrunk or was truncated, and blocks are lost: {effect}; restore it from a backup, and reload"
    ))
}

pub fn whole_blocks(bytes: u64, config: &Lun) -> u64 {
    bytes - bytes % u64::from(config.block_size)
}

/// Whether the store of `record`, now `found` bytes long, has every block that it ever had.
pub fn is_whole(record: &StoreRecord, found: u64, config: &Lun) -> bool {
    record.intact.is_none() && found >= whole_blocks(record.size, config)
}

/// Whether a file ends in zeroes, as one does that was truncated and then partly extended. An intact
/// file can end so too.
fn may_have_grown_back(store: &File, left: u64, config: &Lun) -> io::Result<bool> {
    let Some(last) = left.checked_sub(config.block_size.into()) else {
        return Ok(false);
    };
    if !store.metadata()?.is_file() {
        return Ok(false);
    }
    let mut block = vec![0; config.block_size as usize];
    store.read_exact_at(&mut block, last)?;
    Ok(block.iter().all(|byte| *byte == 0))
}

/// Fails unless what is left of a store that has shrunk can be served, as a new disk, with no zeroes in
/// the place of lost blocks.
pub fn check_remainder(
    record: &StoreRecord,
    store: &File,
    path: &Path,
    found: u64,
    config: &Lun,
    state: Option<&StateDir>,
) -> io::Result<()> {
    // Emptying a file while it is not served is the way to ask for a new disk. Not so with `serial`
    // or `wwid`, since initiators would take the new disk for the old one.
    if found == 0 && !config.has_fixed_identity() && record.intact.is_none() {
        return Ok(());
    }
    let left = whole_blocks(found, config);
    let intact = left.min(record.intact.unwrap_or(left));
    let has_grown_back =
        left > intact || (record.intact.is_some() && may_have_grown_back(store, left, config)?);
    if !has_grown_back && left >= config.size.unwrap_or(1) {
        return Ok(());
    }
    if record.intact != Some(intact) {
        // If this fails, the next attempt finds the store as short as now, and tries again.
        let _ = record.clone().shrunk_to(intact).save(state);
    }
    let file = state.map(|state| escape_path(&record.file(state)));
    let alternative = match has_grown_back || left == 0 {
        true => String::new(),
        false => format!("; or to serve only the {left} bytes that are left, remove `size`"),
    };
    let (size, file) = (format_size(record.size), file.unwrap_or_default());
    let problem = format!(
        "had {size} and has shrunk since, so lost blocks would read as zeroes; restore it or accept that, and then remove {file}{alternative}"
    );
    Err(refusal(path, problem))
}
