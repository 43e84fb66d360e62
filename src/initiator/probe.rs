//! Asking a target which LUNs it has, and a LUN what it is.

use std::time::Duration;

use tokio::time::sleep;

use super::Failure;
use crate::config::LunAddress;
use crate::engine::Link;
use crate::proto::Violation;
use crate::proto::scsi::{
    AccessState, Ambiguity, BlockLimits, Capacity, Command, Identification, Identity, Inquiry,
    LunId, LunList, Mode, Outcome, PortGroups, Provisioning, Serial, SupportedPages,
};

/// A LUN may have several unit attentions queued, and each takes one try.
const MAX_TRIES: u32 = 16;
const BUSY_PAUSE: Duration = Duration::from_millis(10);
const LUNS_SHOWN: usize = 16;

/// What INQUIRY says of a disk. A LUN answers that in any state, whoever has reserved it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Nameplate {
    pub inquiry: Inquiry,
    /// `None` if the LUN has none.
    pub identity: Option<Identity>,
    pub relative_port: Option<u16>,
    port_group: Option<u16>,
    pages: SupportedPages,
}

impl Nameplate {
    /// A LUN without an identity is known only by where it was found.
    pub fn identity_at(&self, address: &LunAddress) -> String {
        let place = || format!("none.{}/{}", address.target.lower_case(), address.lun);
        self.identity
            .as_ref()
            .map_or_else(place, |identity| identity.text.clone())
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
    pub nameplate: Nameplate,
    pub capacity: Capacity,
    pub limits: BlockLimits,
    pub provisioning: Option<Provisioning>,
    pub mode: Mode,
    /// Of this path, if the target reports one. It takes I/O.
    pub access: Option<AccessState>,
}

pub struct Prober<'a> {
    link: &'a Link,
    lun: LunId,
    /// Whether any command met a unit attention.
    pub met_attention: bool,
}

impl<'a> Prober<'a> {
    pub fn new(link: &'a Link, lun: LunId) -> Self {
        Self {
            link,
            lun,
            met_attention: false,
        }
    }

    async fn run(&mut self, command: &Command) -> Result<(Outcome, Vec<u8>), Failure> {
        let mut tries = 0;
        loop {
            let (outcome, data) = self.link.execute(self.lun, command).await?;
            tries += 1;
            if !outcome.is_transient() || tries == MAX_TRIES {
                return Ok((outcome, data));
            }
            if outcome.is_attention() {
                self.met_attention = true;
            } else {
                sleep(BUSY_PAUSE * tries).await;
            }
        }
    }

    /// `None` if the LUN lacks the command.
    async fn optional<T>(
        &mut self,
        command: &Command,
        parse: fn(&[u8]) -> Result<T, Violation>,
    ) -> Result<Option<T>, Failure> {
        match self.run(command).await? {
            (outcome, data) if outcome.is_good() => Ok(Some(parse(&data)?)),
            // Under another's reservation it may still be read, so what can be done without is.
            (outcome, _) if outcome.is_unsupported() || outcome.is_reserved() => Ok(None),
            (outcome, _) => Err(Failure::transient(format_args!(
                "{} failed: {outcome}",
                command.name
            ))),
        }
    }

    async fn required<T>(
        &mut self,
        command: &Command,
        parse: fn(&[u8]) -> Result<T, Violation>,
    ) -> Result<T, Failure> {
        let refused = || {
            Failure::lasting(format_args!(
                "the LUN refuses {}; check that no other initiator has reserved it",
                command.name
            ))
        };
        self.optional(command, parse).await?.ok_or_else(refused)
    }

    async fn page<T: Default>(
        &mut self,
        pages: &SupportedPages,
        command: &Command,
        parse: fn(&[u8]) -> Result<T, Violation>,
    ) -> Result<T, Failure> {
        if !pages.has(command) {
            return Ok(T::default());
        }
        Ok(self.optional(command, parse).await?.unwrap_or_default())
    }

    pub async fn inquiry(&mut self) -> Result<Inquiry, Failure> {
        self.required(&Inquiry::COMMAND, Inquiry::parse).await
    }

    async fn access(&mut self, group: Option<u16>) -> Result<Option<AccessState>, Failure> {
        let groups = self
            .optional(&PortGroups::COMMAND, PortGroups::parse)
            .await?;
        match groups
            .zip(group)
            .and_then(|(groups, group)| groups.state(group))
        {
            Some(state) if !state.takes_io() => Err(Failure::transient(format_args!(
                "its ALUA state is {state}"
            ))),
            state => Ok(state),
        }
    }

    pub async fn capacity(&mut self) -> Result<Capacity, Failure> {
        match self
            .optional(&Capacity::COMMAND_16, Capacity::parse_16)
            .await?
        {
            Some(capacity) => Ok(capacity),
            None => {
                self.required(&Capacity::COMMAND_10, Capacity::parse_10)
                    .await
            }
        }
    }

    async fn mode(&mut self) -> Result<Mode, Failure> {
        match self.optional(&Mode::COMMAND_6, Mode::parse_6).await? {
            Some(mode) => Ok(mode),
            None => Ok(self
                .optional(&Mode::COMMAND_10, Mode::parse_10)
                .await?
                .unwrap_or_default()),
        }
    }

    pub async fn nameplate(&mut self) -> Result<Nameplate, Failure> {
        let inquiry = self.inquiry().await?;
        if !inquiry.is_present() || !inquiry.is_disk() {
            return Err(Failure::lasting(format_args!(
                "the LUN is {}, not a disk; `iserd discover` lists the disks",
                inquiry.kind()
            )));
        }
        let pages = self
            .optional(&SupportedPages::COMMAND, SupportedPages::parse)
            .await?;
        let pages = pages.unwrap_or_default();
        let names = self
            .page(&pages, &Identification::COMMAND, Identification::parse)
            .await?;
        let serial = self.page(&pages, &Serial::COMMAND, Serial::parse).await?;
        Ok(Nameplate {
            identity: Identity::of(&inquiry, &names, &serial),
            inquiry,
            relative_port: names.relative_port,
            port_group: names.port_group,
            pages,
        })
    }

    async fn look_once(&mut self) -> Result<Disk, Failure> {
        let nameplate = self.nameplate().await?;
        let pages = &nameplate.pages;
        let access = match nameplate.inquiry.has_port_groups {
            true => self.access(nameplate.port_group).await?,
            false => None,
        };
        let disk = Disk {
            access,
            capacity: self.capacity().await?,
            limits: self
                .page(pages, &BlockLimits::COMMAND, BlockLimits::parse)
                .await?,
            provisioning: self
                .page(pages, &Provisioning::COMMAND, |data| {
                    Provisioning::parse(data).map(Some)
                })
                .await?,
            mode: self.mode().await?,
            nameplate,
        };
        self.optional(&Command::TEST_UNIT_READY, |_| Ok(())).await?;
        Ok(disk)
    }

    /// INQUIRY reports no unit attention, so only a look that meets none is known to be of one disk.
    pub async fn disk(&mut self) -> Result<Disk, Failure> {
        self.run(&Command::TEST_UNIT_READY).await?;
        for _ in 0..MAX_TRIES {
            let earlier = std::mem::take(&mut self.met_attention);
            let disk = self.look_once().await;
            let changed = self.met_attention;
            self.met_attention |= earlier;
            if !changed {
                return disk;
            }
        }
        Err(Failure::transient(
            "the LUN keeps reporting that it has changed",
        ))
    }
}

/// `None` if the target does not list its LUNs.
pub async fn list_luns(link: &Link) -> Result<Option<LunList>, Failure> {
    let mut prober = Prober::new(link, LunId::ZERO);
    let (mut outcome, mut data) = prober.run(&LunList::COMMAND).await?;
    if outcome.is_good() && LunList::is_cut(&data) {
        (outcome, data) = prober.run(&LunList::LONG_COMMAND).await?;
    }
    Ok(outcome
        .is_good()
        .then(|| LunList::parse(&data))
        .transpose()?)
}

/// `list` is what [`list_luns`] gave.
pub fn find_lun(list: Option<&LunList>, number: u16) -> Result<LunId, Failure> {
    let Some(list) = list else {
        return Ok(LunId::from_number(number));
    };
    list.find(number).ok_or_else(|| {
        let mut numbers: Vec<_> = list.luns.iter().take(LUNS_SHOWN).map(|lun| lun.0.to_string()).collect();
        if list.luns.len() > LUNS_SHOWN {
            numbers.push("and more".into());
        }
        Failure::transient(format_args!(
            "the target shows this initiator no LUN {number} (it shows: {}); check the number and the target's masking",
            if numbers.is_empty() { "none".into() } else { numbers.join(", ") }
        ))
    })
}

/// Those of the LUNs that are disks, and not controllers, tapes or placeholders.
pub async fn disks_among(
    link: &Link,
    list: Option<&LunList>,
) -> Result<Vec<(u16, LunId)>, Failure> {
    let mut disks = Vec::new();
    for &(number, lun) in list.map_or(&[(0, LunId::ZERO)][..], |list| &list.luns) {
        match Prober::new(link, lun).inquiry().await {
            Ok(inquiry) if inquiry.is_present() && inquiry.is_disk() => disks.push((number, lun)),
            Err(failure) if failure.transient => return Err(failure),
            _ => {}
        }
    }
    Ok(disks)
}
