//! From a portal to a connection that the core can take.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;

use super::Failure;
use crate::config::{Keys, Portal, SessionOptions};
use crate::engine::{self, Carrier, Engine, sys};

/// Allows two retransmissions of the SYN. Trying afresh then beats the kernel's longer waits.
const CONNECT_PATIENCE: Duration = Duration::from_secs(4);

pub struct Dialled {
    pub address: SocketAddr,
    pub endpoint: sys::iserd_endpoint,
    /// `None` where the core connects by itself.
    pub socket: Option<OwnedFd>,
}

impl Dialled {
    pub fn connect_args(&self, options: &SessionOptions) -> sys::iserd_connect_args {
        sys::iserd_connect_args {
            endpoint: self.endpoint,
            per_command_keys: (options.keys == Keys::PerCommand).into(),
        }
    }
}

async fn connect(address: SocketAddr) -> Result<OwnedFd, Failure> {
    let advice = "check the address, and that the target is running";
    let stream = timeout(CONNECT_PATIENCE, TcpStream::connect(address))
        .await
        .map_err(|_| Failure::transient(format_args!("no answer from {address}; {advice}")))?;
    let stream = stream.and_then(TcpStream::into_std);
    Ok(stream
        .map_err(|error| Failure::transient(format_args!("cannot connect: {error}; {advice}")))?
        .into())
}

async fn resolve(portal: &Portal) -> io::Result<Vec<SocketAddr>> {
    let mut found = lookup_host((portal.host.clone(), portal.port)).await;
    // A URL may escape the '%' before a zone (RFC 6874), but an interface's name may begin with 25 too.
    if found.is_err() && portal.host.contains("%25") {
        found = lookup_host((portal.host.replacen("%25", "%", 1), portal.port)).await;
    }
    Ok(found?.collect())
}

/// Resolves the portal's name, and tries `open` on each of its addresses until one gets through.
pub async fn each_address<T, Opening>(
    engine: &Engine,
    portal: &Portal,
    crc: bool,
    mut open: impl FnMut(Dialled) -> Opening,
) -> Result<T, Failure>
where
    Opening: Future<Output = Result<T, Failure>>,
{
    let carrier = Carrier::of(portal.transport, engine);
    let unresolved = |cause: &dyn std::fmt::Display| {
        Failure::transient(match portal.host.split_once('%') {
            Some((_, zone)) => format!(
                "cannot use the zone {zone}: {cause}; it must name an interface, as `ip link` lists them"
            ),
            None => format!("cannot resolve {}: {cause}; check the name", portal.host),
        })
    };
    let addresses = resolve(portal).await.map_err(|error| unresolved(&error))?;
    let mut first_failure = None;
    for address in addresses {
        let attempt = async {
            let socket = match carrier.needs_socket() {
                true => Some(connect(address).await?),
                false => None,
            };
            Ok(Dialled {
                address,
                endpoint: engine::endpoint(carrier, address, crc),
                socket,
            })
        };
        let outcome = match attempt.await {
            Ok(dialled) => open(dialled).await,
            Err(failure) => Err(failure),
        };
        match outcome {
            Err(failure) if failure.transient => first_failure.get_or_insert(failure),
            settled => return settled,
        };
    }
    let failure = first_failure.unwrap_or_else(|| unresolved(&"it has no address"));
    Err(match portal.why_unscoped() {
        Some(unscoped) if failure.login.is_none() => Failure::lasting(unscoped),
        _ => failure,
    })
}
