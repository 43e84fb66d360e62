//! `iops_limit` and `bandwidth_limit`, which exports, LUNs and entries of `allow` share.

use super::field::Field;
use super::spec::{Integer, Quantity};
use super::{Invalid, parse_size};
use crate::text::{format_size, quote};

const MAX_IOPS: u64 = 100_000_000;
/// A smaller number has most likely lost its unit.
const MIN_BANDWIDTH: u64 = 64 << 10;
const MAX_BANDWIDTH: u64 = 1 << 40;
const EXAMPLES: &str = "write one such as \"100MiB\", \"100MB/s\" or \"800Mbit/s\"";

/// How much I/O may pass in a second. `None`: no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Throttle {
    pub iops: Option<u64>,
    /// In bytes.
    pub bandwidth: Option<u64>,
}

impl Throttle {
    pub fn is_set(self) -> bool {
        self != Self::default()
    }
}

/// 0 means no limit, as it does in libvirt and Ceph.
pub(super) fn validate(iops: Field<Integer>, bandwidth: Field<Quantity>) -> Throttle {
    let text = bandwidth.text("a bandwidth", EXAMPLES);
    let bytes = text.and_then(|text| bandwidth.check(parse_bandwidth(&text)));
    Throttle {
        iops: iops.within(0..=MAX_IOPS).filter(|&iops| iops > 0),
        bandwidth: bytes.filter(|&bytes| bytes > 0),
    }
}

/// Parses a size, with or without "per second", or a number of bits. Returns bytes a second.
fn parse_bandwidth(text: &str) -> Result<u64, Invalid> {
    let invalid =
        |problem: &str, remedy: &str| Invalid::new(format!("{} {problem}", quote(text)), remedy);
    let compact = text.replace(' ', "");
    let per_second = strip_any(&compact, &["/s", "/sec", "/second", "ps"]);
    let amount = per_second.unwrap_or(&compact);
    // "Gb/s" and "Mbps" count bits. But "mbps" means bytes to tc, and "100Mb" is a size elsewhere.
    let short_bits = (amount.strip_suffix('b')).filter(|rest| !rest.ends_with(['i', 'I']));
    let has_capital = short_bits.is_some_and(|rest| rest.ends_with(['K', 'M', 'G', 'T']));
    if short_bits.is_some() && has_capital != per_second.is_some() {
        let remedy = "write \"MB/s\" for bytes or \"Mbit/s\" for bits, or the same with K or G";
        return Err(invalid("may mean bits or bytes", remedy));
    }
    let bytes = match strip_any(amount, &["bit", "bits"]).or(short_bits.filter(|_| has_capital)) {
        Some(bits) => parse_size(&format!("{bits}B")).map(|bits| bits.div_ceil(8)),
        None => parse_size(amount),
    };
    let bound = |side: &str, bytes| format!("write at {side} \"{}\"", format_size(bytes));
    match bytes.map_err(|_| invalid("is not a bandwidth", EXAMPLES))? {
        1..MIN_BANDWIDTH => Err(invalid("is too small", &bound("least", MIN_BANDWIDTH))),
        bytes if bytes > MAX_BANDWIDTH => {
            Err(invalid("is too large", &bound("most", MAX_BANDWIDTH)))
        }
        bytes => Ok(bytes),
    }
}

/// `text` without one of `suffixes`, in any case.
fn strip_any<'a>(text: &'a str, suffixes: &[&str]) -> Option<&'a str> {
    suffixes.iter().find_map(|suffix| {
        let (rest, end) = text.split_at_checked(text.len().checked_sub(suffix.len())?)?;
        end.eq_ignore_ascii_case(suffix).then_some(rest)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bandwidth_is_read_as_people_write_it() {
        let cases = [
            (100 << 20, &["100MiB", "100M", "100 MiB/s", "100mib/s"][..]),
            (
                100_000_000,
                &["100MB/s", "100 MB / sec", "100MBps", "100mb"],
            ),
            (
                100_000_000,
                &["800Mbit/s", "800mbit", "800 Mbps", "0.8Gb/s"],
            ),
            (1 << 20, &["1048576", "8Mibit/s", "1_048_576 B/s"]),
            (0, &["0"]),
        ];
        for (bytes, texts) in cases {
            for text in texts {
                assert_eq!(parse_bandwidth(text).ok(), Some(bytes), "{text}");
            }
        }
    }

    #[test]
    fn a_doubtful_bandwidth_is_refused() {
        let cases = [
            ("bits or bytes", &["100mbps", "100mb/s", "100Mb"][..]),
            ("not a bandwidth", &["", "fast", "-1", "100MB/min", "1é"]),
            ("too small", &["100", "1bit"]),
            ("too large", &["2TiB"]),
        ];
        for (words, texts) in cases {
            for text in texts {
                let problem = parse_bandwidth(text).unwrap_err().problem;
                assert!(problem.contains(words), "{text}: {problem}");
            }
        }
    }
}
