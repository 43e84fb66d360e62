//! A volume on which every request fails, for a device whose export has not come up within `hold`.
//! The kernel fails a request that it has sent only if a server answers with an error, and resends it
//! only on a new socket.

use std::io;
use std::os::fd::OwnedFd;

use crate::attach::connection::Connection;
use crate::engine::{CACHE_ON, Engine, MAX_REQUEST, MAX_TRANSFER, Peer, Volume, VolumeArgs};

/// Dropping this closes the connection. Requests that it has not answered go to the next connection.
pub struct FailingVolume {
    _volume: Volume,
    _peer: Peer,
}

impl FailingVolume {
    /// Also returns its connection, and the kernel's end of the socket.
    pub async fn start(engine: &Engine, name: &str) -> io::Result<(Self, Connection, OwnedFd)> {
        // Reads and writes lie past the end of this volume, and a flush finds no route.
        let args = VolumeArgs {
            size: 0,
            block_size: 512,
            max_transfer: MAX_TRANSFER,
            write_cache: CACHE_ON,
            hold: u64::MAX,
            refuse_waits: 1,
            ..Default::default()
        };
        let peer = Peer::create(engine.place(), MAX_REQUEST.into()).await;
        let peer = peer.map_err(io::Error::other)?;
        let volume = Volume::create(&peer, name, &args).await;
        let volume = volume.map_err(io::Error::other)?;
        let (connection, socket) = super::serve(&volume)?;
        let failing = Self {
            _volume: volume,
            _peer: peer,
        };
        Ok((failing, connection, socket))
    }
}
