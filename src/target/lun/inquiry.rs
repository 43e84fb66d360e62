//! How a LUN names itself in INQUIRY data. One that stands in for a LUN of LIO or tgt gives the
//! designators that it had there, since hosts have made links and identities of them.

use super::supervisor::DesiredLun;
use crate::config::{Lun, Naa, TGT_TEXT_LENGTH};
use crate::engine::LunArgs;

const BINARY: u8 = 1;
const ASCII: u8 = 2;
const T10: u8 = 1;
const NAA: u8 = 3;

/// Fills up with NULs.
pub fn padded<const N: usize>(bytes: impl AsRef<[u8]>) -> [u8; N] {
    std::array::from_fn(|index| bytes.as_ref().get(index).copied().unwrap_or(0))
}

/// `serial` is that of the open store.
pub fn naa(config: &Lun, serial: &str) -> Naa {
    (config.wwid.as_ref()).map_or_else(|| Naa::of_serial(serial), |wwid| wwid.naa.clone())
}

fn designator(code_set: u8, kind: u8, value: &[u8]) -> Vec<u8> {
    let length = u8::try_from(value.len()).expect("the config limits each part");
    [&[code_set, kind, 0, length], value].concat()
}

fn is_from_lio(config: &Lun) -> bool {
    (config.wwid.as_ref()).is_some_and(|wwid| wwid.naa.is_from_lio())
}

/// Those that follow the NAA designator. Linux and udev prefer an NAA of 16 bytes to each of them.
fn more_designators(config: &Lun) -> Vec<u8> {
    let tgt_id = config.wwid.as_ref().and_then(|it| it.tgt_id.as_ref());
    match (tgt_id, &config.vendor, &config.product, &config.serial) {
        (Some(id), ..) => {
            // iserd's initiator recognises tgt by its second NAA, and then names the disk by the text.
            let local = designator(BINARY, NAA, Naa::of_serial(id).bytes());
            [
                designator(ASCII, T10, &padded::<TGT_TEXT_LENGTH>(id)),
                local,
            ]
            .concat()
        }
        (_, Some(vendor), Some(product), Some(serial)) if is_from_lio(config) => {
            let text = format!("{vendor:8}{product}:{serial}\0");
            designator(ASCII, T10, text.as_bytes())
        }
        _ => Vec::new(),
    }
}

/// Adds the LUN's names to `args`.
pub fn describe(desired: &DesiredLun, serial: &str, args: LunArgs) -> LunArgs {
    let (config, portal_group) = (&desired.lun, desired.portal_group);
    let stands_in_for_lio = is_from_lio(config) && config.rbd.is_none() && portal_group == 1;
    let more = more_designators(config);
    LunArgs {
        naa: padded(naa(config, serial).bytes()),
        serial: padded(serial),
        vendor: padded(config.vendor.as_deref().unwrap_or_default()),
        product: padded(config.product.as_deref().unwrap_or_default()),
        designators_length: u8::try_from(more.len()).expect("the config limits each part"),
        designators: padded(more),
        // Linux remembers a path's group, and multipath looks for its state. LIO's default group is 0.
        port_group: if stands_in_for_lio { 0 } else { portal_group },
        portal_group,
        ..args
    }
}
