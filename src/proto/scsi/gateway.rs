//! The VPD page of iserd's own gateways. `docs/scsi.md` has its format.

use serde::{Deserialize, Serialize};

use super::Command;
use crate::proto::Violation;

/// Any vendor may use the page's number for something else.
const SIGNATURE: &[u8; 16] = b"iserd gateway\0\0\0";

/// One gateway of one image. The state folder stores it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Gateway {
    #[serde(with = "hex")]
    pub image: [u8; 16],
    pub portal_group: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GatewayPage {
    pub gateway: Gateway,
    /// It has the LUN, and Ceph has lately confirmed that.
    pub is_owner: bool,
}

impl GatewayPage {
    pub const COMMAND: Command = Command::vpd("INQUIRY for the gateway", 0xe5, 255);

    pub fn parse(data: &[u8]) -> Result<Self, Violation> {
        let parse = |page: &[u8]| {
            let (image, rest) = page[4..].strip_prefix(SIGNATURE)?.split_first_chunk()?;
            let &[high, low, flags] = rest.first_chunk()?;
            let portal_group = u16::from_be_bytes([high, low]);
            Some(Self {
                gateway: Gateway {
                    image: *image,
                    portal_group,
                },
                is_owner: flags & 1 != 0,
            })
        };
        parse(Self::COMMAND.vpd_page(data)?).ok_or_else(|| Self::COMMAND.malformed())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_page_with_the_signature_counts() {
        let mut page = [&[0, 0xe5, 0, 36], &SIGNATURE[..], &[7; 16], &[1, 2, 1, 0]].concat();
        let found = GatewayPage::parse(&page).unwrap();
        assert_eq!(
            (
                found.gateway.image,
                found.gateway.portal_group,
                found.is_owner
            ),
            ([7; 16], 258, true)
        );
        assert!((0..39).all(|length| GatewayPage::parse(&page[..length]).is_err()));
        page[4] = b'I';
        assert!(GatewayPage::parse(&page).is_err());
    }
}
