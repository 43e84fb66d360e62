//! The label that says which daemon, export and disk a device belongs to. The kernel keeps it as an NBD
//! device's backend identifier. So it comes and goes with the device in one step, survives any daemon,
//! and never survives a reboot. `ublk/label_file.rs` does the same for a ublk device.

use serde::{Deserialize, Serialize};

const PREFIX: &str = "iserd ";
const VERSION: &str = "1";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    /// Tells the daemons of one host apart.
    pub owner: String,
    pub export: String,
    pub identity: String,
    pub block_size: u32,
}

#[derive(Debug, PartialEq, Eq)]
pub enum LabelError {
    NotOurs,
    OtherRelease,
}

impl Label {
    pub fn text(&self) -> String {
        let fields = serde_json::to_string(self).expect("strings and numbers make valid JSON");
        format!("{PREFIX}{VERSION} {fields}")
    }

    pub fn parse(text: &str) -> Result<Self, LabelError> {
        let rest = text.strip_prefix(PREFIX).ok_or(LabelError::NotOurs)?;
        match rest.split_once(' ') {
            Some((VERSION, fields)) => serde_json::from_str(fields).ok(),
            _ => None,
        }
        .ok_or(LabelError::OtherRelease)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The kernel compares the text, so a release that spelled it otherwise could adopt no device.
    #[test]
    fn version_one_keeps_its_spelling() {
        let text =
            r#"iserd 1 {"owner":"0f","export":"a \"b\"/1","identity":"naa.6","block_size":512}"#;
        let label = Label::parse(text).unwrap();
        assert_eq!(label.export, "a \"b\"/1");
        assert_eq!(label.text(), text);
    }

    #[test]
    fn other_labels_are_left_alone() {
        assert_eq!(Label::parse("rbd/image"), Err(LabelError::NotOurs));
        assert_eq!(Label::parse("iserd 2 {}"), Err(LabelError::OtherRelease));
    }
}
