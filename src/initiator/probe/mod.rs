//! Probing: the commands that list a target's LUNs, and that describe a LUN.
//!
//! Like Linux's sd, this tolerates the failure of every command that I/O does not depend on.

mod luns;
mod readiness;
#[cfg(test)]
pub mod tests;

use std::time::Duration;

use tokio::time::sleep;

pub use self::luns::{disks_among, find_lun, list_luns};
pub use self::readiness::{InactiveLun, Readiness};
use super::Failure;
use super::discovery::same_disk::Geometry;
use crate::config::LunAddress;
use crate::engine::{self, Link};
use crate::proto::Violation;
use crate::proto::scsi::{
    AccessState, Ambiguity, BlockLimits, Capacity, Command, Gateway, GatewayPage, Identification,
    Identity, Inquiry, LunId, Mode, Outcome, Parse, PortGroups, Provisioning, Serial,
    SupportedPages,
};

/// A LUN may have several unit attentions queued, and each takes one try.
const MAX_TRIES: u32 = 16;
/// Some targets abort every command that they lack, so those get fewer tries. Linux makes as many.
const MAX_ABORTS: u32 = 6;
const BUSY_PAUSE: Duration = Duration::from_millis(10);

/// What INQUIRY says of a disk. A LUN answers that in any state, whoever has reserved it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LunInfo {
    pub inquiry: Inquiry,
    /// `None` if the LUN has none, or if it is `unreadable`.
    pub identity: Option<Identity>,
    /// How the pages that hold the identity have failed. The LUN may have one all the same.
    pub unreadable: Option<String>,
    pub relative_port: Option<u16>,
    pub port_group: Option<u16>,
    /// Set if the target is iserd, and serves the LUN from Ceph.
    pub gateway: Option<Gateway>,
}

/// A LUN without an identity is known only by where it was found.
pub fn place(address: &LunAddress) -> String {
    format!("none.{}/{}", address.target.lower_case(), address.lun)
}

impl LunInfo {
    pub fn identity_at(&self, address: &LunAddress) -> String {
        let identity = self.identity.as_ref();
        identity.map_or_else(|| place(address), |identity| identity.text.clone())
    }

    pub fn unique_identity(self) -> Result<String, Ambiguity> {
        let identity = self.identity.ok_or(Ambiguity::Absent)?;
        identity.ambiguity.map_or(Ok(identity.text), Err)
    }

    /// Why another disk may have the same identity.
    pub fn ambiguity(&self) -> Option<Ambiguity> {
        let identity = self.identity.as_ref();
        identity.map_or(Some(Ambiguity::Absent), |identity| identity.ambiguity)
    }
}

/// A disk, as one path shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Disk {
    pub info: LunInfo,
    pub capacity: Capacity,
    pub limits: BlockLimits,
    pub provisioning: Option<Provisioning>,
    pub mode: Mode,
    /// Of this path, if the target reports one.
    pub access: Option<AccessState>,
    pub groups: PortGroups,
}

/// Why a command gave no usable answer.
pub enum ProbeError {
    Failed(&'static str, Outcome),
    Malformed(Violation),
    Unanswered(engine::Error),
}

type Answer<T> = Result<T, ProbeError>;

impl ProbeError {
    /// The LUN lacks the command. A reservation conflict counts too, since the LUN may still be readable.
    fn is_refusal(&self) -> bool {
        matches!(self, Self::Failed(_, outcome) if outcome.is_unsupported() || outcome.is_reserved())
    }

    /// It concerns this command, and not the state of the LUN or the path.
    fn is_about_command(&self) -> bool {
        match self {
            Self::Failed(_, outcome) => outcome.is_about_command(),
            Self::Malformed(_) => true,
            Self::Unanswered(_) => false,
        }
    }
}

impl From<ProbeError> for Failure {
    fn from(error: ProbeError) -> Self {
        match error {
            ProbeError::Failed(name, outcome) if outcome.is_reserved() => {
                Self::lasting(format_args!(
                    "the LUN refuses {name}; check that no other initiator has reserved it"
                ))
            }
            ProbeError::Failed(name, outcome) if outcome.is_unsupported() => {
                Self::lasting(format_args!("the LUN refuses {name}: {outcome}"))
            }
            ProbeError::Failed(name, outcome) => {
                Self::transient(format_args!("{name} failed: {outcome}"))
            }
            ProbeError::Malformed(violation) => violation.into(),
            ProbeError::Unanswered(cause) => cause.into(),
        }
    }
}

/// Turns a `harmless` error into `None`.
fn tolerate<T>(result: Answer<T>, harmless: fn(&ProbeError) -> bool) -> Answer<Option<T>> {
    match result {
        Err(error) if harmless(&error) => Ok(None),
        other => other.map(Some),
    }
}

pub struct Prober<'a> {
    link: &'a Link,
    lun: LunId,
    /// The VPD pages that the LUN listed when its identity was last read.
    pages: SupportedPages,
    /// Whether any command met a unit attention.
    pub met_attention: bool,
    /// The page of designators as it was last read, if no other disk can have the same. Otherwise empty.
    pub identity_page: Vec<u8>,
}

impl<'a> Prober<'a> {
    pub fn new(link: &'a Link, lun: LunId) -> Self {
        Self {
            link,
            lun,
            pages: SupportedPages::default(),
            met_attention: false,
            identity_page: Vec::new(),
        }
    }

    async fn run(&mut self, command: &Command) -> Result<(Outcome, Vec<u8>), engine::Error> {
        let mut tries = 0;
        loop {
            let (outcome, data) = self.link.execute(self.lun, command, &[]).await?;
            tries += 1;
            self.met_attention |= outcome.is_attention();
            let most = match outcome.is_about_command() {
                true => MAX_ABORTS,
                false => MAX_TRIES,
            };
            if !outcome.is_transient() || tries >= most {
                return Ok((outcome, data));
            }
            if !outcome.is_attention() {
                sleep(BUSY_PAUSE * tries).await;
            }
        }
    }

    async fn query<T>(&mut self, command: &Command, parse: Parse<T>) -> Answer<T> {
        match self.run(command).await.map_err(ProbeError::Unanswered)? {
            (outcome, data) if outcome.is_good() => parse(&data).map_err(ProbeError::Malformed),
            (outcome, _) => Err(ProbeError::Failed(command.name, outcome)),
        }
    }

    /// `None` if the LUN lacks the command, fails it, or gives a malformed answer.
    async fn optional<T>(&mut self, command: &Command, parse: Parse<T>) -> Answer<Option<T>> {
        let answer = self.query(command, parse).await;
        tolerate(answer, ProbeError::is_about_command)
    }

    async fn optional_page<T>(&mut self, command: &Command, parse: Parse<T>) -> Answer<Option<T>> {
        match self.pages.has(command) {
            true => self.optional(command, parse).await,
            false => Ok(None),
        }
    }

    /// Only a refusal shows that the LUN lacks the page. A fault must not change its identity.
    async fn identity_page<T: Default>(&mut self, command: &Command, parse: Parse<T>) -> Answer<T> {
        if !self.pages.has(command) {
            return Ok(T::default());
        }
        match tolerate(self.query(command, parse).await, ProbeError::is_refusal) {
            // Before SPC-3 the allocation length had one byte.
            Err(error) if error.is_about_command() => {
                let short = command.short_vpd();
                let data = self.query(&short, |data| Ok(data.to_vec()));
                let whole = data.await.ok().filter(|data| Command::is_whole_vpd(data));
                whole.and_then(|data| parse(&data).ok()).ok_or(error)
            }
            other => other.map(Option::unwrap_or_default),
        }
    }

    /// A failure is transient, unless it concerns only this LUN.
    pub async fn inquiry(&mut self) -> Result<Inquiry, Failure> {
        match self.query(&Inquiry::COMMAND, Inquiry::parse).await {
            Err(ProbeError::Failed(_, outcome)) if outcome.is_missing_lun() => Ok(Inquiry::ABSENT),
            Err(error @ ProbeError::Failed(..)) => Err(Failure::lasting(Failure::from(error))),
            other => Ok(other?),
        }
    }

    async fn disk_inquiry(&mut self) -> Result<Inquiry, Failure> {
        match self.inquiry().await? {
            inquiry if inquiry.is_disk() => Ok(inquiry),
            inquiry if inquiry.is_disconnected() => Err(Failure::transient(
                "the target has no disk connected to the LUN on this path (peripheral qualifier 1); \
                 check the LUN's store and the port's state on the target",
            )),
            inquiry => Err(Failure::lasting(format_args!(
                "the LUN is {}, not a disk; `iserd discover` lists the disks",
                inquiry.kind()
            ))),
        }
    }

    pub async fn capacity(&mut self) -> Answer<Capacity> {
        let long = match self.query(&Capacity::COMMAND_16, Capacity::parse_16).await {
            Err(error) if error.is_about_command() => error,
            other => return other,
        };
        match self.query(&Capacity::COMMAND_10, Capacity::parse_10).await {
            Err(short) if short.is_about_command() && !long.is_refusal() => Err(long),
            other => other,
        }
    }

    pub async fn geometry(&mut self) -> Result<Geometry, Failure> {
        Ok(Geometry::of(&self.capacity().await?, &self.mode().await?))
    }

    async fn mode(&mut self) -> Answer<Mode> {
        for (command, parse) in Mode::QUESTIONS {
            if let Some(mode) = self.optional(&command, parse).await? {
                return Ok(mode);
            }
        }
        Ok(Mode::default())
    }

    async fn read_identity(&mut self, info: &mut LunInfo) -> Answer<()> {
        self.pages = SupportedPages::default();
        let pages = self.query(&SupportedPages::COMMAND, SupportedPages::parse);
        self.pages = tolerate(pages.await, ProbeError::is_refusal)?.unwrap_or_default();
        self.identity_page.clear();
        let (names, page) =
            (self.identity_page(&Identification::COMMAND, Identification::parse_with_page)).await?;
        (info.relative_port, info.port_group) = (names.relative_port, names.port_group);
        let serial = match self.identity_page(&Serial::COMMAND, Serial::parse).await {
            Err(error) if error.is_about_command() && !names.needs_serial(&info.inquiry) => {
                Serial::default()
            }
            other => other?,
        };
        info.identity = Identity::of(&info.inquiry, &names, &serial);
        if info.ambiguity().is_none() && !names.needs_serial(&info.inquiry) {
            self.identity_page = page;
        }
        if info.inquiry.explicit_alua && self.pages.has(&GatewayPage::COMMAND) {
            info.gateway = self.gateway_page().await?.map(|page| page.gateway);
        }
        Ok(())
    }

    pub async fn gateway_page(&mut self) -> Answer<Option<GatewayPage>> {
        self.optional(&GatewayPage::COMMAND, GatewayPage::parse)
            .await
    }

    /// Unlike [`Self::info`], this succeeds even if the identity cannot be read.
    async fn partial_info(&mut self) -> Result<LunInfo, Failure> {
        let mut info = LunInfo {
            inquiry: self.disk_inquiry().await?,
            identity: None,
            unreadable: None,
            relative_port: None,
            port_group: None,
            gateway: None,
        };
        match self.read_identity(&mut info).await {
            Err(error @ ProbeError::Unanswered(_)) => return Err(error.into()),
            Err(error) => info.unreadable = Some(Failure::from(error).message),
            Ok(()) => {}
        }
        Ok(info)
    }

    pub async fn info(&mut self) -> Result<LunInfo, Failure> {
        let info = self.partial_info().await?;
        match info.unreadable {
            Some(cause) => Err(Failure::transient(cause)),
            None => Ok(info),
        }
    }

    /// `info` must be this prober's latest, since the list of pages came with it.
    async fn describe(&mut self, info: &LunInfo, groups: &PortGroups) -> Answer<Disk> {
        Ok(Disk {
            capacity: self.capacity().await?,
            limits: self
                .optional_page(&BlockLimits::COMMAND, BlockLimits::parse)
                .await?
                .unwrap_or_default(),
            provisioning: self
                .optional_page(&Provisioning::COMMAND, Provisioning::parse)
                .await?,
            mode: self.mode().await?,
            access: info.port_group.and_then(|group| groups.state(group)),
            groups: groups.clone(),
            info: info.clone(),
        })
    }
}
