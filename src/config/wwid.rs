//! A LUN's `wwid`, in the forms in which tools print it.

use std::fmt;

use sha2::{Digest, Sha256};

use super::Invalid;
use crate::text::quote;

/// LIO's designators start with this, and go on with the hex digits of the unit's serial number.
const LIO_PREFIX: &str = "6001405";
/// The start of tgt's default `scsi_id`. The target's number and the LUN's follow, in four hex digits each.
const TGT_PREFIX: &str = "IET     ";
/// The length of tgt's `scsi_id` and `scsi_sn`.
pub const TGT_TEXT_LENGTH: usize = 36;

/// An NAA designator: 16 bytes if its first digit is 6, and otherwise 8.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Naa(Vec<u8>);

impl Naa {
    /// What a LUN has without `wwid`. Hosts name the disk by it, so this rule can never change.
    pub fn of_serial(serial: &str) -> Self {
        let mut bytes = Sha256::digest(serial)[..8].to_vec();
        bytes[0] = 0x30 | bytes[0] & 0x0f;
        Self(bytes)
    }

    /// tgt reads its `scsi_id` as a number, in which what is no hex digit counts as 0.
    fn of_tgt(scsi_id: &str) -> Self {
        let digits = scsi_id.chars().map(|each| each.to_digit(16).unwrap_or(0));
        let number = digits.fold(0, |number: u128, digit| number << 4 | u128::from(digit));
        Self((6 << 124 | number << 4 >> 4).to_be_bytes().into())
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// Whether it is locally assigned, as those of [`Self::of_serial`] are.
    pub fn is_local(&self) -> bool {
        self.0[0] >> 4 == 3
    }

    pub fn is_from_lio(&self) -> bool {
        hex::encode(&self.0).starts_with(LIO_PREFIX)
    }
}

/// As multipath and scsi_id print it.
impl fmt::Display for Naa {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "3{}", hex::encode(&self.0))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wwid {
    pub naa: Naa,
    /// The `scsi_id`, if the LUN stands in for one of tgt's.
    pub tgt_id: Option<String>,
}

/// A WWID, and the serial number that its target gave with it, if that follows from the text.
type Parsed = (Wwid, Option<String>);

pub(super) fn parse(text: &str) -> Result<Parsed, Invalid> {
    if let Some(parsed) = tgt_identity(text) {
        return Ok(parsed);
    }
    // It may follow a variable's name, a label or a folder, and stand between slashes or parentheses.
    let mut words = text.rsplit([' ', '=', '/', '(', ')']);
    let word = words.find(|word| !word.is_empty()).unwrap_or_default();
    let lower = word.to_ascii_lowercase();
    if word.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && let Ok(serial) = hex::decode(word.replace('-', ""))
        && let Ok(naa) = hex::decode(&format!("{LIO_PREFIX}{}", hex::encode(serial))[..32])
    {
        let (naa, tgt_id) = (Naa(naa), None);
        return Ok((Wwid { naa, tgt_id }, Some(word.into())));
    }
    let prefixes = [
        "dm-uuid-", "dm-name-", "mpath-", "scsi-", "wwn-", "naa.", "0x",
    ];
    let strip = |rest, prefix| str::strip_prefix(rest, prefix).unwrap_or(rest);
    let digits = prefixes.into_iter().fold(&*lower, strip).replace(':', "");
    // An odd digit in front is the designator's type.
    let naa = digits.strip_prefix('3').filter(|rest| rest.len() % 2 == 0);
    let naa = hex::decode(naa.unwrap_or(&digits)).unwrap_or_default();
    let problem = match (naa.first().map(|byte| byte >> 4), naa.len()) {
        (Some(6), 16) | (Some(2 | 3 | 5), 8) => return Ok(with_tgt_defaults(Naa(naa))),
        (Some(6), 8) => "is only the first half of a WWID",
        _ if lower.contains("-part") => "names a partition",
        _ => "is not a WWID of the NAA type",
    };
    Err(Invalid::new(
        format!("{} {problem}", quote(text)),
        "copy the 33 or 17 hex digits, starting with 3, that `multipath -ll` or `/lib/udev/scsi_id -g DEVICE` prints",
    ))
}

/// tgt's default identity holds the numbers from which its other defaults follow.
fn with_tgt_defaults(naa: Naa) -> Parsed {
    let numbers = &naa.0[naa.0.len() - 4..];
    let id = format!("{TGT_PREFIX}{}", hex::encode(numbers));
    let tgt_id = (Naa::of_tgt(&id) == naa).then_some(id);
    let [target, lun] = [0, 2].map(|at| u16::from_be_bytes([numbers[at], numbers[at + 1]]));
    let serial = tgt_id.is_some().then(|| format!("beaf{target}{lun}"));
    (Wwid { naa, tgt_id }, serial)
}

/// `t10.SCSI_ID/SCSI_SN`, which is how iserd's initiator names a LUN of tgt.
fn tgt_identity(text: &str) -> Option<Parsed> {
    let (id, serial) = text.strip_prefix("t10.")?.split_once('/')?;
    // One plus sign stands for any number of spaces.
    let id = match id.strip_prefix("IET+") {
        Some(rest) => unescape(&format!("{TGT_PREFIX}{rest}"))?,
        None => unescape(id)?,
    };
    let (naa, tgt_id) = (Naa::of_tgt(&id), Some(id));
    Some((Wwid { naa, tgt_id }, Some(unescape(serial)?)))
}

fn unescape(text: &str) -> Option<String> {
    let spaced = text.replace('+', " ");
    let mut parts = spaced.split('%');
    let mut plain = parts.next()?.to_owned();
    for part in parts {
        let (code, rest) = part.split_at_checked(2)?;
        plain.push(u8::from_str_radix(code, 16).ok()?.into());
        plain += rest;
    }
    is_ascii_field(&plain, TGT_TEXT_LENGTH).then_some(plain)
}

/// Whether SCSI can carry the text in a field of `length` bytes.
pub(super) fn is_ascii_field(text: &str, length: usize) -> bool {
    (1..=length).contains(&text.len()) && text.bytes().all(|byte| matches!(byte, b' '..=b'~'))
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIO: &str = "6001405a1b2c3d4e5f60718293a4b5c6";

    fn read(text: &str) -> (String, Option<String>, Option<String>) {
        let (wwid, serial) = parse(text).unwrap_or_else(|_| panic!("{text}"));
        (wwid.naa.to_string(), wwid.tgt_id, serial)
    }

    #[test]
    fn a_wwid_is_read_as_each_tool_prints_it() {
        let forms = "3#|#|naa.#|NAA.#|0x#|mpatha (3#)|/3#/|/dev/mapper/3#|ID_SERIAL=3#|wwn-0x#|\
            E: ID_WWN_WITH_EXTENSION=0x#|/dev/disk/by-id/scsi-3#|/dev/disk/by-id/dm-uuid-mpath-3#";
        for naa in [LIO, "3123456789abcdef", "5000c500a1b2c3d4"] {
            for form in forms.split('|') {
                for digits in [naa.to_owned(), naa.to_uppercase()] {
                    let expected = (format!("3{naa}"), None, None);
                    assert_eq!(read(&form.replace('#', &digits)), expected, "{form}");
                }
            }
        }
        assert_eq!(read("50:00:c5:00:a1:b2:c3:d4").0, "35000c500a1b2c3d4");
    }

    #[test]
    fn lios_serial_number_gives_its_wwid() {
        let serial = "a1b2c3d4-e5f6-0718-293a-4b5c6d7e8f90";
        for label in ["", "wwn: ", "T10 VPD Unit Serial Number: "] {
            let expected = (format!("3{LIO}"), None, Some(serial.into()));
            assert_eq!(read(&format!("{label}{serial}")), expected);
        }
    }

    #[test]
    fn tgts_names_follow_from_each_other() {
        let wwid = "360000000000000000e0000000002000b";
        let (id, serial) = (Some("IET     0002000b".into()), Some("beaf211".into()));
        assert_eq!(read(wwid), (wwid.into(), id, serial));
        assert_eq!(read("t10.IET+0002000b/beaf211"), read(wwid));
        let (naa, id, serial) = read("t10.a%2Fb+1/s+1");
        assert_eq!(naa, format!("36{:0>31}", "a0b01"));
        assert_eq!((&*id.unwrap(), &*serial.unwrap()), ("a/b 1", "s 1"));
    }

    #[test]
    fn what_is_not_a_whole_wwid_is_refused() {
        let cut = &LIO[..31];
        for (text, problem) in [
            ("0x6001405a1b2c3d4e", "first half"),
            (&format!("scsi-3{LIO}-part1"), "partition"),
            (&format!("3{cut}"), "NAA type"),
            (cut, "NAA type"),
            (&format!("3{LIO}0"), "NAA type"),
            ("eui.2123456789abcdef", "NAA type"),
            ("22123456789abcdef", "NAA type"),
            ("1IET_00010001", "NAA type"),
            ("t10.%é/%", "NAA type"),
            ("mpatha", "NAA type"),
            ("", "NAA type"),
        ] {
            assert!(parse(text).unwrap_err().problem.contains(problem), "{text}");
        }
    }
}
