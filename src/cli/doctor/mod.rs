//! `iserd doctor`: whether this host, and the portals that it is to use, are fit for a config.

mod ceph;
mod devices;
mod host;
mod iwpmd;
mod multipath;
mod network;
mod numa;
mod portals;
mod ports;
mod process;
mod rdma;
mod roce;
mod routes;
pub mod self_test;
mod tos;

use std::fmt::Display;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Args;
use futures_util::future::OptionFuture;

use self::devices::RdmaDevice;
use self::network::LocalAddress;
use self::process::Process;
use self::routes::{Routes, uses_verbs};
use super::DEFAULT_CONFIG;
use super::tool::Outcome;
use crate::config::{Config, Diagnostic};
use crate::state::{ConfigReader, load_config};
use crate::text::{count, escape_path};

#[derive(Args)]
pub struct Arguments {
    /// The config file [default: /etc/iserd/iserd.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Instead, run a target and an initiator over each RDMA device, and verify the data; no LUN is touched
    #[arg(long, conflicts_with = "config")]
    self_test: bool,
}

/// Prints each finding as it is made, since a portal may take seconds.
#[derive(Default)]
struct Report {
    problems: usize,
    warnings: usize,
}

impl Report {
    /// A closed stdout does not change the exit status.
    fn line(label: &str, text: impl Display) {
        let _ = writeln!(io::stdout(), "{label:<9}{text}");
    }

    fn ok(&self, finding: impl Display) {
        Self::line("ok", finding);
    }

    /// A problem if it keeps the config from working, and otherwise a warning.
    fn fault(&mut self, is_problem: bool, finding: impl Display, remedy: impl Display) {
        let (label, counter) = match is_problem {
            true => ("problem", &mut self.problems),
            false => ("warning", &mut self.warnings),
        };
        *counter += 1;
        Self::line(label, finding);
        Self::line("", format_args!("remedy: {remedy}"));
    }

    fn problem(&mut self, finding: impl Display, remedy: impl Display) {
        self.fault(true, finding, remedy);
    }

    fn warning(&mut self, finding: impl Display, remedy: impl Display) {
        self.fault(false, finding, remedy);
    }

    fn diagnostics(&mut self, are_problems: bool, all: &[Diagnostic]) {
        for each in all {
            let finding = format!("{}: {}", each.location(), each.problem);
            self.fault(are_problems, finding, &each.remedy);
        }
    }
}

fn load(report: &mut Report, named: Option<&Path>) -> Option<Config> {
    let path = named.unwrap_or(Path::new(DEFAULT_CONFIG));
    if named.is_none() && matches!(path.try_exists(), Ok(false)) {
        let finding = format!("there is no {DEFAULT_CONFIG}, so only the host is checked");
        report.warning(finding, "name a config with --config");
        return None;
    }
    let (config, _) = load_config(path, ConfigReader::Check)
        .inspect_err(|failure| report.diagnostics(true, &failure.errors))
        .ok()?;
    report.ok(format_args!("{} is valid", escape_path(path)));
    report.diagnostics(false, &config.warnings);
    Some(config)
}

pub async fn run(arguments: Arguments) -> Outcome {
    if arguments.self_test {
        return self_test::run().await;
    }
    let report = &mut Report::default();
    let config = load(report, arguments.config.as_deref());
    let config = config.as_ref();
    let process = Process::find(config).await?;
    let needs_rdma = config.is_some_and(uses_verbs);
    let routes = OptionFuture::from(config.map(Routes::find)).await;
    let addresses = LocalAddress::all();
    let devices = RdmaDevice::all(&addresses);
    rdma::check(report, &devices, routes.as_ref(), needs_rdma);
    if let Some(routes) = &routes {
        let (addresses, ports) = (&addresses, rdma::active_ports(&devices));
        let local = multipath::LocalPorts { addresses, ports };
        for export in &routes.config.exports {
            local.check(report, export, routes);
        }
    }
    host::check_nbd(report, config);
    config.inspect(|config| host::check_ublk(report, config));
    host::check_privileges(report, config, &process);

    let mut rdma_paths = 0;
    if let Some(config) = config {
        host::check_targets(report, config, &process);
        ceph::check(report, config).await?;
        rdma_paths = portals::check(report, config).await;
    }
    match config {
        Some(config) if needs_rdma => rdma::check_memlock(report, config, rdma_paths, &process),
        None if !devices.is_empty() => rdma::check_memlock_for_one_path(report, &process),
        _ => {}
    }

    let problems = count(report.problems, "problem");
    let warnings = count(report.warnings, "warning");
    let _ = writeln!(io::stdout(), "{problems}, {warnings}");
    Ok(ExitCode::from(u8::from(report.problems > 0)))
}
