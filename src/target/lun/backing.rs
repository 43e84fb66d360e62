//! A LUN's backing store: opening it, finding out what it can do, and enlarging it. All of this blocks.

use std::fs::{self, File, Metadata};
use std::io::{self, Seek, SeekFrom};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{FallocateFlags, FsWord, MemfdFlags, OFlags};

use tracing::warn;

use super::access::{cannot, exceeds_size_limit, lock, open_again, open_or_create, refusal};
use super::alignment::direct_unit;
use super::block_device::{self, BlockDevice};
use super::identity::{StoreRecord, file_fingerprint, random};
use super::shrinkage::{self, whole_blocks};
use super::{image, own_devices};
use crate::blocking;
use crate::config::{Lun, Naa};
use crate::engine::LunArgs;
use crate::state::StateDir;
use crate::text::{escape_path, format_size};

/// File systems that discard private copies of a file's pages when it is truncated, and at no other time.
/// On these the core detects a truncation without a system call.
const MARKABLE: [FsWord; 5] = [
    libc::EXT4_SUPER_MAGIC,
    libc::XFS_SUPER_MAGIC,
    libc::BTRFS_SUPER_MAGIC,
    libc::F2FS_SUPER_MAGIC,
    libc::TMPFS_MAGIC,
];

pub enum StoreChange {
    None,
    Grown(u64),
    /// Another store is at the path, or this one has lost blocks.
    Replaced,
}

pub struct BackingStore {
    config: Lun,
    /// `None` in a simulation.
    file: Option<File>,
    /// A writable file, opened a second time. The kernel reports a failed writeback once for each open,
    /// so flushes use this one, and no other call can consume their error.
    for_flushes: Option<File>,
    /// `None` for memory.
    record: Option<StoreRecord>,
    /// The arguments that describe the store as it was opened. The others are zeroes.
    pub traits: LunArgs,
    pub serial: String,
    /// Why it was opened smaller than it is.
    pub shortfall: Option<String>,
}

impl Drop for BackingStore {
    /// A close can block: NFS and FUSE flush at each one.
    fn drop(&mut self) {
        blocking::drop_apart((self.file.take(), self.for_flushes.take()));
    }
}

/// A warning, if a LUN of `size` bytes on a store of `length` is not what its administrator may expect.
pub fn size_warning(config: &Lun, size: u64, length: u64) -> Option<String> {
    let (left_out, block_size) = (length.saturating_sub(size), u64::from(config.block_size));
    let (served, extended) = (format_size(size), size + block_size);
    let mut warnings = Vec::new();
    if left_out >= block_size {
        warnings.push(format!(
            "only the first {served} of its store are served; reload to serve the rest"
        ));
    } else if left_out > 0 {
        warnings.push(format!(
"the last {left_out} bytes of its store are left out, since they are no whole block of {block_size}; to serve them, extend it to {extended} bytes"
));
    }
    if config.size.is_some_and(|wanted| wanted < size) {
        warnings.push(format!(
"`size` never shrinks a LUN, so {served} of its store are served; raise or remove `size`"
));
    }
    (!warnings.is_empty()).then(|| warnings.join("; also, "))
}

fn narrow(value: u64) -> u32 {
    u32::try_from(value).unwrap_or(0)
}

impl BackingStore {
    /// The most descriptors that a store keeps: its own, and those of [`Self::descriptors`].
    pub fn descriptor_count(config: &Lun) -> usize {
        2 + usize::from(config.path.is_some() && !config.read_only)
    }

    pub fn open(config: Lun, state: Option<&StateDir>, simulated: bool) -> io::Result<Self> {
        blocking::assert_allowed();
        let mut backing = Self {
            file: None,
            for_flushes: None,
            record: None,
            serial: String::new(),
            shortfall: None,
            traits: LunArgs {
                block_size: config.block_size,
                writable: (config.path.is_none() || !config.read_only).into(),
                ..Default::default()
            },
            config,
        };
        backing.serial = match backing.config.path.clone() {
            Some(path) => backing.open_path(&path, state)?,
            None => backing.open_memory(simulated)?,
        };
        Ok(backing)
    }

    /// Returns the serial number, as [`Self::open_path`] does.
    fn open_memory(&mut self, simulated: bool) -> io::Result<String> {
        if !simulated {
            self.file = Some(rustix::fs::memfd_create("iserd-lun", MemfdFlags::CLOEXEC)?.into());
        }
        self.traits.settings.size = self.extend(&self.config, 0)?;
        self.traits.in_memory = 1;
        self.traits.markable = 1;
        self.traits.thin = 1;
        self.traits.unmap_granularity = 4096;
        random().map(hex::encode)
    }

    fn open_path(&mut self, path: &Path, state: Option<&StateDir>) -> io::Result<String> {
        own_devices::check(path)?;
        let last = StoreRecord::load(state, path)?;
        let file = open_or_create(
            path,
            &self.config,
            last.as_ref().is_some_and(StoreRecord::has_store),
        )?;
        lock(&file, path, !self.config.read_only)?;
        let metadata = file.metadata()?;
        let found = length(&file, path)?;
        if found == 0 && !metadata.is_file() {
            return Err(refusal(path, "has no length; connect or attach the device"));
        }
        let fingerprint = if metadata.is_file() {
            file_fingerprint(path, &metadata)
        } else {
            BlockDevice::new(metadata.rdev()).fingerprint()
        };
        let same = last.as_ref().filter(|last| last.fingerprint == fingerprint);
        let known = same.filter(|record| shrinkage::is_whole(record, found, &self.config));
        let remainder = match (same, known) {
            (Some(record), None) => {
                shrinkage::check_remainder(record, &file, path, found, &self.config, state)
            }
            _ => Ok(()),
        };
        // A store that has been served may start with an image that an initiator wrote, so it is not checked.
        let had_blocks = |record: &StoreRecord| record.size >= self.config.block_size.into();
        let was_served = known.is_some_and(had_blocks);
        let keeps_identity =
            self.config.has_fixed_identity() && last.as_ref().is_some_and(had_blocks);
        if !was_served && !keeps_identity && !self.config.raw {
            image::require_raw(&file, path, found)?;
        }
        remainder?;

        if metadata.is_file() {
            self.inspect_file(&file, path, &metadata)?;
        } else {
            self.inspect_device(&file, path, &metadata)?;
        }
        if self.config.direct && self.traits.in_memory == 0 {
            self.bypass_cache(&file, path)?;
        }
        self.file = Some(file);

        let record = match known {
            Some(record) => record.clone(),
            None => {
                // Saved before the file grows. Otherwise a crash in between would hide that it was truncated.
                let record = StoreRecord::for_new_disk(last.as_ref(), path, fingerprint, found)?;
                record.save(state)?;
                record
            }
        };
        let mut size = self.extend(&self.config, found)?;
        if size > record.size
            && let Err(cause) = record.with_size(size).save(state)
        {
            if !was_served {
                return Err(cause);
            }
            // Serve only the recorded size: a loss of the other blocks could go unnoticed.
            size = whole_blocks(record.size, &self.config);
            self.shortfall = Some(format!(
                "it keeps its earlier size until a reload succeeds: {cause}"
            ));
        }
        self.traits.settings.size = size;
        let derived = self.record.insert(record).serial();
        Ok(self.config.serial.clone().unwrap_or(derived))
    }

    fn inspect_file(&mut self, file: &File, path: &Path, metadata: &Metadata) -> io::Result<()> {
        if let Some(device) = block_device::loop_device_on(path) {
            let problem = format!("is in use as /dev/{device}; unmount and detach that");
            return Err(refusal(path, problem));
        }
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let granule = metadata.blksize().max(512);
        // The trial hole lies past the end, where it destroys no data.
        let can_punch = || rustix::fs::fallocate(file, punch, metadata.len(), granule).is_ok();
        self.traits.thin = (self.config.read_only || can_punch()).into();
        self.traits.unmap_granularity = narrow(granule);
        let file_system = rustix::fs::fstatfs(file)?.f_type;
        self.traits.in_memory = (file_system == libc::TMPFS_MAGIC).into();
        self.traits.markable = MARKABLE.contains(&file_system).into();
        self.traits.rotational =
            (BlockDevice::new(metadata.dev()).queue_limit("rotational") != 0).into();
        if !self.config.read_only && self.traits.in_memory == 0 {
            self.for_flushes = Some(open_again(path, metadata)?);
        }
        Ok(())
    }

    fn inspect_device(&mut self, file: &File, path: &Path, metadata: &Metadata) -> io::Result<()> {
        let device = BlockDevice::new(metadata.rdev());
        if device.is_read_only() && !self.config.read_only {
            return Err(refusal(path, "is a read-only device; set read_only = true"));
        }
        self.traits.sector_size = rustix::fs::ioctl_blksszget(file)?;
        self.traits.physical_block_size = rustix::fs::ioctl_blkpbszget(file)?;
        self.traits.thin = (device.queue_limit("discard_max_bytes") != 0).into();
        self.traits.unmap_granularity = narrow(device.queue_limit("discard_granularity"));
        self.traits.rotational = (device.queue_limit("rotational") != 0).into();
        Ok(())
    }

    fn bypass_cache(&mut self, file: &File, path: &Path) -> io::Result<()> {
        let problem = "is on a file system without direct I/O; set direct = false";
        rustix::fs::fcntl_setfl(file, OFlags::DIRECT).map_err(|_| refusal(path, problem))?;
        let (block_size, read_only) = (self.config.block_size, self.config.read_only);
        let found = match self.traits.sector_size {
            0 => direct_unit(file, path, block_size, read_only),
            sector_size => Some(sector_size),
        };
        let Some(unit) = found else {
            warn!(
                "{} is served through the page cache, since nothing tells how direct I/O on it must be aligned; let iserd create files in its folder, or set direct = false",
                escape_path(path)
            );
            return Ok(rustix::fs::fcntl_setfl(file, OFlags::empty())?);
        };
        if unit > block_size {
            let remedy = match unit {
                ..=4096 => "set block_size = 4096 if it holds no data yet, or else direct = false",
                _ => "set direct = false",
            };
            let problem = format!("does direct I/O in units of {unit} bytes; {remedy}");
            return Err(refusal(path, problem));
        }
        self.traits.direct = 1;
        Ok(())
    }

    /// Enlarges a store of `found` bytes to the configured size. Returns its size, rounded down to blocks.
    fn extend(&self, config: &Lun, found: u64) -> io::Result<u64> {
        let path = config.path.as_deref().unwrap_or(Path::new("memory"));
        let wanted = config.size.unwrap_or(0);
        if let Some(file) = self.file.as_ref().filter(|_| wanted > found) {
            if self.traits.sector_size != 0 || self.traits.writable == 0 {
                let found = format_size(found);
                let problem = format!("has {found}, less than `size`, and iserd cannot enlarge it");
                return Err(refusal(path, problem));
            }
            if exceeds_size_limit(wanted) {
                let problem = "would exceed the limit on file sizes (ulimit -f)";
                return Err(refusal(path, problem));
            }
            file.set_len(wanted)
                .and_then(|()| file.sync_all())
                .map_err(|cause| cannot("enlarge", path, cause))?;
        }
        match found.max(wanted) {
            size if size < config.block_size.into() => {
                Err(refusal(path, "holds no whole block; set `size`"))
            }
            size => Ok(whole_blocks(size, config)),
        }
    }

    /// Whether `config` can be applied without opening the store again.
    pub fn matches(&self, config: &Lun) -> bool {
        let ours = &self.config;
        ours.is_same_disk(config)
            && (ours.direct == config.direct || self.traits.in_memory != 0)
            && (self.traits.writable != 0 || config.read_only)
    }

    /// Checks a store of which `size` bytes are served for changes, and enlarges it if `config` asks.
    pub fn refresh(
        &self,
        config: &Lun,
        size: u64,
        state: Option<&StateDir>,
    ) -> io::Result<StoreChange> {
        blocking::assert_allowed();
        let mut found = size;
        if let (Some(file), Some(path)) = (&self.file, &config.path) {
            found = length(file, path)?;
            let ours = file.metadata()?;
            let there = fs::metadata(path).map_err(|cause| cannot("find", path, cause))?;
            if found < size || (ours.dev(), ours.ino()) != (there.dev(), there.ino()) {
                return Ok(StoreChange::Replaced);
            }
        }
        let grown = self.extend(config, found)?;
        if grown == size {
            return Ok(StoreChange::None);
        }
        if let Some(record) = &self.record {
            record.with_size(grown).save(state)?;
        }
        Ok(StoreChange::Grown(grown))
    }

    /// What to record for a store of `size` bytes of which only the first `intact` are left.
    pub fn shrinkage(&self, size: u64, intact: u64) -> Option<StoreRecord> {
        Some(self.record.as_ref()?.with_size(size).shrunk_to(intact))
    }

    /// The name under which its reservations are saved. A `wwid` alone outlasts the generated serial
    /// number, but setting it to the WWID that the disk has already must not lose them.
    pub fn reservations_key(&self) -> String {
        match (&self.config.serial, &self.config.wwid) {
            (None, Some(wwid)) if wwid.naa != Naa::of_serial(&self.serial) => {
                format!("wwid-{}", wwid.naa)
            }
            _ => self.serial.clone(),
        }
    }

    /// Whether its data outlives the daemon.
    pub fn is_persistent(&self) -> bool {
        self.config.path.is_some()
    }

    /// For the core: a second descriptor, which shares the locks, and the one for flushes.
    pub fn descriptors(&mut self) -> io::Result<[Option<OwnedFd>; 2]> {
        let second = self.file.as_ref().map(File::try_clone).transpose()?;
        Ok([second, self.for_flushes.take()].map(|file| file.map(OwnedFd::from)))
    }
}

fn length(mut file: &File, path: &Path) -> io::Result<u64> {
    file.seek(SeekFrom::End(0))
        .map_err(|cause| cannot("measure", path, cause))
}
