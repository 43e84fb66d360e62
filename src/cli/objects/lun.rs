//! `iserd lun`.

use clap::{Args, Subcommand};

use super::settings::{LimitFlags, Settings};
use super::{AddFlags, list, remove};
use crate::cli::control::{DaemonFlags, WaitFlag};
use crate::cli::tool::Outcome;
use crate::config::{ObjectName, parse_size};
use crate::control::Change;

#[derive(Subcommand)]
pub enum Command {
    /// Serve a file, a block device, an RBD image or memory, as a [[target.lun]] section would
    Add(Box<Add>),
    /// Enlarge a LUN while it is in use
    Resize {
        #[command(flatten)]
        lun: Lun,
        /// Its new size, such as 20GiB [default: all of its store, which you have enlarged]
        #[arg(value_parser = parse_size)]
        size: Option<u64>,
        #[command(flatten)]
        wait: WaitFlag,
        #[command(flatten)]
        flags: DaemonFlags,
    },
    /// Flush a LUN and stop serving it. Its file, device or image stays as it is
    Remove {
        #[command(flatten)]
        lun: Lun,
        #[command(flatten)]
        flags: DaemonFlags,
    },
    /// Show the LUNs that commands have added, with their settings
    List(DaemonFlags),
}

#[derive(Args)]
pub struct Lun {
    /// The target's name
    target: String,
    /// The LUN's number
    id: u16,
}

impl From<Lun> for ObjectName {
    fn from(Lun { target, id }: Lun) -> Self {
        Self::Lun { target, id }
    }
}

#[derive(Args)]
pub struct Add {
    #[command(flatten)]
    lun: Lun,
    /// The file or block device. Without it or --rbd the LUN is in memory, and blank at each start
    #[arg(long, required_unless_present_any = ["size", "rbd", "set"])]
    path: Option<String>,
    /// An image in Ceph, or a snapshot as POOL/NAME@SNAPSHOT
    #[arg(long, value_name = "POOL/NAME", conflicts_with = "path")]
    rbd: Option<String>,
    /// Ceph's config file [default: /etc/ceph/ceph.conf]
    #[arg(long, value_name = "FILE", requires = "rbd")]
    rbd_conf: Option<String>,
    /// The Ceph user, whose key is in the keyring that Ceph's config names [default: admin]
    #[arg(long, value_name = "USER", requires = "rbd")]
    rbd_user: Option<String>,
    /// A size such as 10GiB. A missing file is created, and a smaller file or image is enlarged
    #[arg(long)]
    size: Option<String>,
    /// 512 or 4096 [default: 512]
    #[arg(long, value_name = "BYTES")]
    block_size: Option<String>,
    /// Refuse writes
    #[arg(long)]
    read_only: bool,
    /// The serial number that hosts see
    #[arg(long)]
    serial: Option<String>,
    /// The WWID that hosts see, as multipath prints it
    #[arg(long)]
    wwid: Option<String>,
    /// The vendor that hosts see
    #[arg(long)]
    vendor: Option<String>,
    /// The product that hosts see
    #[arg(long)]
    product: Option<String>,
    #[command(flatten)]
    limits: LimitFlags,
    #[command(flatten)]
    wait: WaitFlag,
    #[command(flatten)]
    flags: AddFlags,
}

async fn add(add: Add) -> Outcome {
    let mut settings = Settings::default();
    settings.set_path("path", add.path.as_deref())?;
    settings.set("rbd.image", add.rbd)?;
    settings.set_path("rbd.conf", add.rbd_conf.as_deref())?;
    settings.set("rbd.user", add.rbd_user)?;
    settings.set("size", add.size)?;
    settings.set("block_size", add.block_size)?;
    settings.switch("read_only", add.read_only)?;
    settings.set("serial", add.serial)?;
    settings.set("wwid", add.wwid)?;
    settings.set("vendor", add.vendor)?;
    settings.set("product", add.product)?;
    add.limits.add_to(&mut settings)?;
    add.flags.add(add.lun.into(), settings, add.wait).await
}

pub async fn run(command: Command) -> Outcome {
    match command {
        Command::Add(arguments) => add(*arguments).await,
        Command::Resize {
            lun: Lun { target, id },
            size,
            wait,
            flags,
        } => {
            flags
                .change(Change::Resize { target, id, size }, wait)
                .await
        }
        Command::Remove { lun, flags } => remove(lun.into(), flags).await,
        Command::List(flags) => list(flags, |name| matches!(name, ObjectName::Lun { .. })).await,
    }
}
