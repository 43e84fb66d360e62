//! The command line.

pub mod check;
mod control;
mod demo;
mod discover;
mod doctor;
mod fence_agent;
mod manuals;
mod objects;
mod path;
mod perf;
mod reservation;
mod run;
mod session;
mod status;
mod table;
pub mod tool;
mod top;
mod usage;
mod wait;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};

use crate::attach::{self, claim, ublk};
use crate::control::Change;

const DEFAULT_CONFIG: &str = "/etc/iserd/iserd.toml";

/// SCSI over RDMA in one userspace daemon: an iSER, SRP and iSCSI initiator and target.
#[derive(Parser)]
#[command(name = "iserd", version)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Args)]
struct ConfigFile {
    /// The config file
    #[arg(long, value_name = "FILE", default_value = DEFAULT_CONFIG)]
    config: PathBuf,
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon in the foreground
    Run(ConfigFile),
    /// Validate a config, and print every error with its line
    Check(ConfigFile),
    /// Run a target and an export in one process, with no root and no RDMA card
    Demo(demo::Arguments),
    /// List the targets and LUNs behind a portal
    Discover(Box<discover::Arguments>),
    /// Check this host and each configured portal, and give a remedy for what is wrong
    Doctor(doctor::Arguments),
    /// Measure a LUN, without NBD
    Perf(Box<perf::Arguments>),
    /// Show the daemon's exports, paths, targets and initiators; exit with 3 if something is down
    Status(status::Arguments),
    /// Watch IOPS, bandwidth, latency and queue depth
    Top(top::Arguments),
    /// Have the daemon read its config again, and apply the difference
    Reload(control::ReloadArguments),
    /// Add or remove an export in the running daemon
    #[command(subcommand)]
    Export(objects::export::Command),
    /// Add, resize or remove a LUN of one of the daemon's targets
    #[command(subcommand)]
    Lun(objects::lun::Command),
    /// Add or remove a target in the running daemon, and say who may log in to it
    #[command(subcommand)]
    Target(objects::target::Command),
    /// Set an export up as a block device, and print its link under /dev/iserd
    Attach(control::ExportArguments),
    /// Remove an export's block device, unless it is in use
    Detach(control::ExportArguments),
    /// Manage the sessions that initiators have with this daemon's targets
    #[command(subcommand)]
    Session(session::Command),
    /// Take paths out of use for maintenance, or bring them back
    #[command(subcommand)]
    Path(path::Command),
    /// Show or change the persistent reservations on an export's LUN
    #[command(subcommand)]
    Reservation(reservation::Command),
    #[command(name = claim::COMMAND, hide = true)]
    HoldDevice {
        device: PathBuf,
        #[arg(long)]
        readable: bool,
    },
    #[command(name = ublk::COMMAND, hide = true, subcommand)]
    UblkStep(ublk::ChildStep),
    #[command(hide = true)]
    DisconnectDevice { device: PathBuf },
    #[command(hide = true)]
    ShortenHold(control::SocketFlags),
    #[command(name = doctor::self_test::COMMAND, hide = true, subcommand)]
    SelfTestStep(doctor::self_test::ChildStep),
    #[command(hide = true)]
    WriteManuals { folder: PathBuf },
}

pub fn main() -> ExitCode {
    if fence_agent::is_invoked() {
        return fence_agent::main();
    }
    let status = run_command(usage::parse::<Cli>().command);
    // The commands that use Ceph have no other statuses.
    crate::engine::ceph::exit_if_in_use(status == ExitCode::SUCCESS);
    status
}

fn run_command(command: Command) -> ExitCode {
    match command {
        Command::Run(file) => run::run(&file.config),
        Command::Check(file) => check::run(&file.config),
        Command::Demo(arguments) => tool::run(demo::run(arguments)),
        Command::Perf(arguments) => tool::run(perf::run(*arguments)),
        Command::Discover(arguments) => tool::run(discover::run(*arguments)),
        Command::Doctor(arguments) => tool::run(doctor::run(arguments)),
        Command::Status(arguments) => tool::run(status::run(arguments)),
        Command::Top(arguments) => tool::run(top::run(arguments)),
        Command::Reload(arguments) => tool::run(arguments.run()),
        Command::Export(command) => tool::run(objects::export::run(command)),
        Command::Lun(command) => tool::run(objects::lun::run(command)),
        Command::Target(command) => tool::run(objects::target::run(command)),
        Command::Attach(named) => tool::run(named.change(Change::Attach)),
        Command::Detach(named) => tool::run(named.change(Change::Detach)),
        Command::Session(command) => tool::run(session::run(command)),
        Command::Path(command) => tool::run(path::run(command)),
        Command::Reservation(command) => tool::run(reservation::run(command)),
        Command::ShortenHold(socket) => tool::run(socket.change(Change::ShortenHold)),
        Command::DisconnectDevice { device } => tool::run(async {
            attach::disconnect(&device)?;
            Ok(ExitCode::SUCCESS)
        }),
        Command::SelfTestStep(step) => tool::run(doctor::self_test::run_step(step)),
        Command::WriteManuals { folder } => tool::run(manuals::write(&folder)),
        Command::UblkStep(step) => ublk::run_step(step),
        Command::HoldDevice { device, readable } => {
            claim::hold(&device, readable).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
        }
    }
}
