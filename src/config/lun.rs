//! `[[target.lun]]`: a store, and how a target shows it.

use std::path::PathBuf;

use super::field::{Field, key};
use super::spec::{self, Quantity};
use super::throttle::{self, Throttle};
use super::validation::{Place, Unique};
use super::{Invalid, MAX_LUN, Naa, Rbd, RbdImage, Wwid, rbd, wwid};
use crate::text::{escape_path, quote};

/// Room for a UUID.
const MAX_SERIAL_LENGTH: usize = 36;
/// The largest file offset.
const MAX_LUN_SIZE: u64 = i64::MAX.unsigned_abs();
const SERVE_ONCE: &str =
    "serve a store as one LUN; a target can have many listeners and initiators";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lun {
    pub id: u16,
    /// A file or a block device. With neither this nor `rbd` the store is memory, and then `size` is set.
    pub path: Option<PathBuf>,
    pub rbd: Option<Rbd>,
    /// A multiple of `block_size`.
    pub size: Option<u64>,
    pub block_size: u32,
    pub read_only: bool,
    pub direct: bool,
    pub write_cache: bool,
    /// Printable ASCII, as given or as it follows from `wwid`. Without `wwid` it sets the LUN's identity.
    pub serial: Option<String>,
    pub wwid: Option<Wwid>,
    /// Printable ASCII, like the next.
    pub vendor: Option<String>,
    pub product: Option<String>,
    /// `format = "raw"`: the store is served even if it looks like an image.
    pub raw: bool,
    pub throttle: Throttle,
}

impl Lun {
    /// Whether the config sets its identity, which then stays when the store is replaced.
    pub fn has_fixed_identity(&self) -> bool {
        self.serial.is_some() || self.wwid.is_some()
    }

    /// Whether both name the same store, and show it to hosts as the same disk.
    pub fn is_same_disk(&self, other: &Self) -> bool {
        (&self.path, &self.rbd, self.block_size, &self.serial)
            == (&other.path, &other.rbd, other.block_size, &other.serial)
            && (&self.wwid, &self.vendor, &self.product)
                == (&other.wwid, &other.vendor, &other.product)
    }
}

/// What no two LUNs may have in common, whatever their targets.
pub(super) struct Taken {
    stores: Unique<PathBuf>,
    images: Unique<(Option<PathBuf>, RbdImage)>,
    serials: Unique<String>,
    wwids: Unique<Naa>,
}

impl Default for Taken {
    fn default() -> Self {
        Self {
            stores: Unique::in_all_sources("store"),
            images: Unique::in_all_sources("image"),
            serials: Unique::in_all_sources("serial"),
            wwids: Unique::in_all_sources("wwid"),
        }
    }
}

pub(super) fn validate(
    lun: Field<spec::Lun>,
    ids: &mut Unique<u16>,
    taken: &mut Taken,
) -> Option<Lun> {
    let id_key = key!(lun.id).required("1");
    let id = id_key.within(0..=MAX_LUN).inspect(|id| {
        let remedy = "give each LUN of a target its own `id`";
        ids.claim(id, &id_key, format_args!("LUN {id}"), remedy);
    });
    let (path_key, size_key) = (key!(lun.path), key!(lun.size));
    let rbd = image(&lun, taken);
    let is_snapshot = rbd.as_ref().is_some_and(|it| it.image.snapshot.is_some());
    if !is_persistent(&lun) && !size_key.is_set() {
        lun.error(
            "this LUN has neither `path` nor `size`",
            "add path = \"FILE OR DEVICE\", rbd = { image = \"POOL/NAME\" }, or size = \"1GiB\" alone for a LUN in memory",
        );
    }
    let path = path_key.path().inspect(|path| {
        (taken.stores).claim(path, &path_key, escape_path(path), SERVE_ONCE);
    });
    let block_size = block_size(key!(lun.block_size)).unwrap_or(512);
    let size = lun_size(size_key, block_size.into());
    let (serial, wwid) = identity(&lun, taken);
    // The other keys are checked even if the ID is unusable.
    let checked = Lun {
        id: id.unwrap_or_default(),
        path,
        size,
        block_size,
        read_only: key!(lun.read_only).or(is_snapshot),
        direct: key!(lun.direct).or(false),
        write_cache: key!(lun.write_cache).or(rbd.is_none()),
        rbd,
        serial,
        wwid,
        vendor: inquiry_text(key!(lun.vendor), 8),
        product: inquiry_text(key!(lun.product), 16),
        raw: key!(lun.format).parse(check_format).is_some(),
        throttle: throttle::validate(key!(lun.iops_limit), key!(lun.bandwidth_limit)),
    };
    if is_snapshot && !checked.read_only {
        key!(lun.read_only).error(
            "a snapshot cannot be written",
            "remove `read_only`, or serve a clone of it",
        );
    }
    id.map(|_| checked)
}

fn is_persistent(lun: &Field<spec::Lun>) -> bool {
    key!(lun.path).is_set() || key!(lun.rbd).is_set()
}

fn image(lun: &Field<spec::Lun>, taken: &mut Taken) -> Option<Rbd> {
    let field = key!(lun.rbd);
    let rbd = rbd::validate(&field)?;
    let what = format!("the image {}", rbd.image);
    (taken.images).claim(
        &(rbd.conf.clone(), rbd.image.clone()),
        &field,
        what,
        SERVE_ONCE,
    );
    let refuse = |is_set: bool, other: &Place, why: &str| {
        if is_set {
            let name = other.name();
            other.error(format!("`{name}` {why}"), format!("remove `{name}`"));
        }
    };
    let (path, direct, size) = (key!(lun.path), key!(lun.direct), key!(lun.size));
    refuse(path.is_set(), &path, "and `rbd` name two stores");
    refuse(
        direct.is_set(),
        &direct,
        "is for files and devices, and an RBD image never uses the page cache",
    );
    refuse(
        size.is_set() && rbd.image.snapshot.is_some(),
        &size,
        "cannot enlarge a snapshot",
    );
    Some(rbd)
}

fn identity(lun: &Field<spec::Lun>, taken: &mut Taken) -> (Option<String>, Option<Wwid>) {
    let (serial_key, wwid_key) = (key!(lun.serial), key!(lun.wwid));
    let needs_path = |field: &Place, what: &str| {
        if !is_persistent(lun) {
            field.error(
                format!("a LUN in memory is blank at each start, so it cannot keep {what}"),
                format!("remove `{}`, or add a `path`", field.name()),
            );
        }
    };
    let wwid = wwid_key.parse(wwid::parse);
    let (wwid, implied) = wwid.inspect(|_| needs_path(&wwid_key, "a WWID")).unzip();
    let given = serial_key.parse(check_serial);
    let given = given.inspect(|_| needs_path(&serial_key, "a serial number"));
    let (serial, serial_place): (_, &Place) = match serial_key.is_set() {
        true => (given, &serial_key),
        false => (implied.flatten(), &wwid_key),
    };
    let naa = match &wwid {
        Some(wwid) => Some((wwid.naa.clone(), &wwid_key)),
        None => (serial.as_deref()).map(|serial| (Naa::of_serial(serial), &serial_key)),
    };
    let remedy = "give each LUN its own, or initiators take them for one disk";
    let mut claim_serial = || {
        let what = |serial| format!("the serial {}", quote(serial));
        (serial.as_ref()).is_none_or(|it| taken.serials.claim(it, serial_place, what(it), remedy))
    };
    let mut claim_wwid = || {
        (naa.as_ref()).is_none_or(|(naa, field)| {
            (taken.wwids).claim(naa, field, format_args!("the WWID {naa}"), remedy)
        })
    };
    // One may follow from the other, and then one error is enough.
    let _ = match wwid {
        Some(_) => claim_wwid() && claim_serial(),
        None => claim_serial() && claim_wwid(),
    };
    (serial, wwid)
}

/// A field of the standard INQUIRY data, which has `length` bytes.
fn inquiry_text(field: Field<String>, length: usize) -> Option<String> {
    field.parse(|text| match wwid::is_ascii_field(text, length) {
        true => Ok(text.to_owned()),
        false => Err(Invalid::new(
            format!("{} does not fit SCSI's field", quote(text)),
            format!("use 1 to {length} ASCII characters, as `lsscsi` or `sg_inq` shows them"),
        )),
    })
}

fn block_size(field: Field<Quantity>) -> Option<u32> {
    field.check(match field.size(0..=u64::MAX)? {
        512 => Ok(512),
        4096 => Ok(4096),
        other => Err(Invalid::new(
            format!("blocks of {other} bytes are not supported"),
            "write 512 or 4096",
        )),
    })
}

fn lun_size(field: Field<Quantity>, block_size: u64) -> Option<u64> {
    let size = field.size(block_size..=MAX_LUN_SIZE)?;
    field.check(match size.next_multiple_of(block_size) {
        whole if whole == size => Ok(size),
        whole => Err(Invalid::new(
            format!("{size} bytes is not a whole number of {block_size}-byte blocks"),
            format!("write {whole}, or a whole number of MiB or GiB"),
        )),
    })
}

fn check_format(format: &str) -> Result<(), Invalid> {
    match format.eq_ignore_ascii_case("raw") {
        true => Ok(()),
        false => Err(Invalid::new(
            format!("iserd cannot serve the format {}", quote(format)),
            "convert the image with `qemu-img convert -O raw`; the only value is \"raw\"",
        )),
    }
}

fn check_serial(serial: &str) -> Result<String, Invalid> {
    if !(1..=MAX_SERIAL_LENGTH).contains(&serial.len())
        || !serial.bytes().all(|byte| byte.is_ascii_graphic())
    {
        return Err(Invalid::new(
            format!("{} cannot be a serial number", quote(serial)),
            format!("use 1 to {MAX_SERIAL_LENGTH} ASCII characters, without spaces"),
        ));
    }
    Ok(serial.to_owned())
}
