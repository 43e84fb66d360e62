//! Works out a link's limits, and a volume's settings from the disk's pages and the export's config.

use super::probe::Disk;
use crate::config::{self, Balance, Durability, Hold, Transport};
use crate::engine::{self, CacheMode, VolumeArgs, nanoseconds};
use crate::proto::scsi::{LinkLimits, WriteCache};

/// One command should end well within its timeout, even where the target does the work block by block.
const MAX_WRITE_SAME: u64 = 16 << 20;
const MAX_UNMAP: u64 = 1 << 30;

/// The core's own limits, lowered by the quirks of the transport's protocol.
pub fn link_limits(transport: Transport) -> LinkLimits {
    let ceiling = LinkLimits {
        depth: engine::LINK_DEPTH,
        max_transfer: engine::MAX_TRANSFER,
    };
    ceiling.on(transport.protocol())
}

/// The lower of the LUN's limit (in blocks, or 0 for none) and ours (in bytes), as bytes of whole blocks.
fn limit(disk: &Disk, stated_blocks: u64, most_bytes: u64) -> u32 {
    let block = u64::from(disk.capacity.block_size);
    let most = most_bytes / block;
    let blocks = if stated_blocks == 0 {
        most
    } else {
        stated_blocks.min(most)
    };
    u32::try_from(blocks * block).expect("every limit is below 4 GiB")
}

/// Without the provisioning page, a stated limit shows that the LUN has the command.
fn has_unmap(disk: &Disk) -> bool {
    let by_limit = disk.limits.max_unmap > 0;
    disk.capacity.thin && disk.provisioning.map_or(by_limit, |page| page.has_unmap)
}

/// Like Linux's sd, this takes a thin LUN that names no way to unmap to do that by WRITE SAME.
fn write_same_unmaps(disk: &Disk) -> bool {
    let by_default = !has_unmap(disk);
    disk.capacity.thin && (disk.provisioning).map_or(by_default, |page| page.write_same_unmaps)
}

pub fn can_trim(disk: &Disk) -> bool {
    has_unmap(disk) || write_same_unmaps(disk)
}

fn write_cache(disk: &Disk) -> CacheMode {
    match disk.mode.write_cache {
        WriteCache::Off => engine::CACHE_OFF,
        WriteCache::Unstated => engine::CACHE_UNSTATED,
        WriteCache::On => engine::CACHE_ON,
    }
}

/// `paths` are the disk as each usable path shows it. The volume gets what all of them allow.
pub fn volume_args<'a>(
    disk: &'a Disk,
    paths: impl Iterator<Item = &'a Disk>,
    config: &config::Export,
) -> VolumeArgs {
    let options = &config.options;
    // Every configured path counts, usable or not, so that none ever gets a command that is too large.
    let links = config
        .paths
        .iter()
        .map(|path| link_limits(path.portal.transport).max_transfer);
    let longest = links.fold(engine::MAX_TRANSFER, u32::min);
    let transfer = |disk: &Disk| limit(disk, disk.limits.max_transfer.into(), longest.into());
    let provisioning = disk.provisioning.unwrap_or_default();
    let holes_zero = disk.capacity.thin && (disk.capacity.holes_zero || provisioning.holes_zero);
    let mut args = VolumeArgs {
        block_size: disk.capacity.block_size,
        size: disk.capacity.size,
        durability: match options.durability {
            Durability::Target => engine::DURABILITY_TARGET,
            Durability::Fua => engine::DURABILITY_FUA,
            Durability::Replay => engine::DURABILITY_REPLAY,
        },
        replay_size: options.replay_buffer,
        hold: match options.hold {
            Hold::For(duration) => nanoseconds(duration),
            Hold::Forever => u64::MAX,
        },
        quarantine: nanoseconds(options.quarantine),
        throttle: options.throttle.into(),
        max_transfer: transfer(disk),
        max_unmap: if has_unmap(disk) {
            limit(disk, disk.limits.max_unmap.into(), MAX_UNMAP)
        } else {
            0
        },
        max_write_same: limit(disk, disk.limits.max_write_same, MAX_WRITE_SAME),
        read_only: (options.read_only || disk.mode.write_protected).into(),
        write_protected: (!options.read_only && disk.mode.write_protected).into(),
        has_fua: disk.mode.has_fua.into(),
        write_cache: write_cache(disk),
        thin: disk.capacity.thin.into(),
        holes_zero: holes_zero.into(),
        zero_unmaps: (holes_zero && provisioning.write_same_unmaps).into(),
        write_same_trims: write_same_unmaps(disk).into(),
        spread: (options.balance == Balance::QueueDepth).into(),
        group: Default::default(),
        refuse_waits: 0,
        lost_write: 0,
        fenced: 0,
        probes_conflicts: 0,
        swaps_silently: disk.info.inquiry.swaps_silently().into(),
    };
    for path in paths {
        args.max_transfer = args.max_transfer.min(transfer(path));
        args.has_fua &= u8::from(path.mode.has_fua);
        args.write_cache = args.write_cache.max(write_cache(path));
    }
    args
}
