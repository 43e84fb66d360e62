//! Why an initiator's login failed.

use super::Status;
use crate::proto::Violation;
use crate::proto::chap::Algorithms;

/// Each prints as `cause; next step`. The caller adds the portal.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LoginError {
    #[error("login refused: {0}")]
    Refused(Status),
    #[error(
        "login refused: the target requires CHAP authentication; give the user and secret that it expects"
    )]
    ChapRequired,
    #[error(
        "the target skipped mutual CHAP authentication, so it may be an impostor; give it its own user and secret, or remove `target_user` here"
    )]
    MutualChapSkipped,
    #[error(
        "the target failed mutual CHAP authentication; check that `target_user` and its secret are the target's own"
    )]
    MutualChapFailed,
    #[error(
        "the target reflected our own CHAP authentication, so it may be an impostor; check what answers at this address, and that it has a secret of its own"
    )]
    Reflected,
    #[error("mutual CHAP has one secret for both directions; give the target a secret of its own")]
    SameSecret,
    #[error(
        "the target takes none of the CHAP algorithms {offered}, and answered {answer}; enable one of them there, or add one of its own to `algorithms` here"
    )]
    NoSharedAlgorithm { offered: Algorithms, answer: String },
    #[error("{0}")]
    SecretMissing(String),
    #[error("the target declined the {0} digest; enable CRC32C there, or remove `{0}_digest` here")]
    DigestDeclined(&'static str),
    #[error("the target insists on a {0} digest; set `{0}_digest = true`")]
    DigestRequired(&'static str),
    #[error("the target declined iSER; enable it on this portal, or use iscsi://")]
    IserDeclined,
    #[error("the target broke the login protocol: {0}; see its log")]
    Protocol(#[from] Violation),
    #[error("cannot make a CHAP challenge: {0}; allow iserd the getrandom system call")]
    Random(getrandom::Error),
}

impl LoginError {
    /// Whether trying again could help with nobody changing a setting.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Refused(status) => status.is_transient(),
            Self::Protocol(_) | Self::Random(_) => true,
            _ => false,
        }
    }
}
